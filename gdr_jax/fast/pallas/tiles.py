"""What the kernels are written in: square tiles, and a few operations that each device provides.

A tile is C x C, for chunks of C tokens. Matrix units multiply bfloat16, so a tile that is stored
or multiplied is a sum of up to three bfloat16 parts, each holding 8 more bits of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

# An array in main memory, as its parts. Each is [chunks, C, tiles * C] if it is laid out as the
# caller's tokens are, and otherwise [chunks, tiles, C, C]. States have sequences for chunks.
Stored = tuple[Any, ...]
VECTORS = 8  # Per-token numbers are stored in float32, as [chunks, heads, VECTORS, C].
EXACT_PARTS = 3  # hold any float32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tile:
    """The parts of a tile, or a place for them. Only the device's `Ops` looks inside."""

    parts: tuple[Any, ...]
    transposed: bool = field(default=False, metadata={"static": True})

    @property
    def T(self) -> "Tile":
        return replace(self, transposed=not self.transposed)


Total = TypeVar("Total")
Pair = tuple[Tile, Tile]
Tiles = Mapping[str, Sequence[Tile]]


class Ops(ABC):
    """The operations of one device. An `Array` is a float32 tile in registers."""

    def __init__(self, parts: int) -> None:
        self.parts = parts

    def split(self, x: Array, parts: int | None = None) -> Tile:
        """`x` in parts, fit to be the left side of a product."""
        found = [self.round(x)]
        for _ in range(1, parts or self.parts):
            x = x - found[-1].astype(jnp.float32)
            found.append(self.round(x))
        return Tile(tuple(found))

    def round(self, x: Array) -> Array:
        return x.astype(jnp.bfloat16)

    def passes(self, pairs: Sequence[Pair]) -> Iterator[tuple[Pair, Any, Any]]:
        """The products of parts that are large enough to matter, smallest first."""
        for order in reversed(range(self.parts)):
            for a, b in pairs:
                for i, part in enumerate(a.parts):
                    if 0 <= order - i < len(b.parts):
                        yield (a, b), part, b.parts[order - i]

    def settle(self, x: Array) -> Array:
        """`x`, worked out here and not later, which frees the registers of its terms."""
        return x

    def stage(self, tile: Tile) -> Tile:
        """A split tile, made fit to be transposed or to be the right side of a product."""
        return tile

    def scope(self) -> AbstractContextManager[None]:
        """What is fetched or staged inside is gone at its end."""
        return nullcontext()

    def fold(self, add: Callable[[Total, Any], Total], total: Total, items: Sequence[Any]) -> Total:
        """`functools.reduce` over evenly spaced groups of stored tiles, with a scope for each."""
        for item in items:
            with self.scope():
                total = add(total, item)
        return total

    @abstractmethod
    def zeros(self) -> Array: ...

    @abstractmethod
    def fetch(self, *tiles: Tile) -> list[Tile]:
        """Brings stored tiles on to the chip."""

    @abstractmethod
    def read(self, tile: Tile) -> Array:
        """The sum of a fetched tile's parts."""

    @abstractmethod
    def write(self, places: Sequence[Tile], tiles: Sequence[Tile]) -> None:
        """Stores split tiles."""

    @abstractmethod
    def dot(self, *pairs: Pair, add: Array | None = None) -> Array:
        """The sum of the pairs' matrix products and `add`."""

    @abstractmethod
    def indices(self) -> tuple[Array, Array]:
        """Each entry's row and column."""

    @abstractmethod
    def across(self, vectors: Tile, index: int) -> Array:
        """A fetched vector x as the tile whose entry (i, j) is x_j."""

    @abstractmethod
    def down(self, vectors: Tile, index: int) -> Array:
        """A fetched vector x as the tile whose entry (i, j) is x_i."""

    @abstractmethod
    def row_sums(self, x: Array) -> Array:
        """A vector, in the form that `spread` and `write_vectors` take."""

    @abstractmethod
    def spread(self, sums: Array) -> Array:
        """Row sums as the tile whose entry (i, j) is sum i."""

    @abstractmethod
    def write_vectors(self, place: Tile, sums: Mapping[int, Array]) -> None:
        """Stores row sums, each under its index."""


class Kernel(NamedTuple):
    """A body, and how the work of a chunk is divided into units that each run it.

    A unit gets its equal share of each array's tiles. Where there are too few to share, as with
    grouped heads, neighbouring units get the same ones.
    """

    name: str
    # `body(ops, tiles)`. With a state, `body(ops, tiles, state)` returns the next state, and its
    # inputs come fetched. The state enters as the array "first" and leaves as "last".
    body: Callable[..., Any]
    units: int
    outputs: Mapping[str, Stored]  # their shapes and types
    parts: int
    key_tiles: int
    reverse: bool = False

    def share(self, name: str, array: Stored, unit: Any) -> tuple[Any, int]:
        """Which block of an array's tiles a unit gets, and how many are in a block."""
        shape = array[0].shape
        count = shape[1] if len(shape) == 4 else shape[2] // shape[1]
        width = max(count // self.units, self.key_tiles if name in ("q", "k") else 1)
        return jax.lax.div(unit, jnp.int32(self.units * width // count)), width
