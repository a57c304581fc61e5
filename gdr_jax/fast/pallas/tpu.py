"""Runs a kernel on a TPU, through Mosaic. Interpreted, this also runs any kernel on a CPU.

A step of the grid takes one chunk of a few units. Every tile has a leading axis over those units,
so that the compiler has independent work to put between a product and the use of its result.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from gdr_jax.fast.pallas.tiles import EXACT_PARTS, Kernel, Ops, Pair, Stored, Tile

SIZE = 128  # the lanes of a vector register
STEP_TILES = 8  # of the state, in one step of the grid
VMEM_BYTES = 48 * 2**20


class _TpuOps(Ops):
    """A stored part is a list of references, one for each unit."""

    def __init__(self, parts: int, shape: tuple[int, int, int], interpret: bool) -> None:
        super().__init__(parts)
        self.shape, self.interpret = shape, interpret

    def round(self, x: Array) -> Array:
        # XLA, which runs the interpreter, may drop a cast that is later cast back.
        return super().round(jax.lax.reduce_precision(x, 8, 7) if self.interpret else x)

    def zeros(self) -> Array:
        return jnp.zeros(self.shape, jnp.float32)

    def fetch(self, *tiles: Tile) -> list[Tile]:
        def load(part: Any) -> Any:
            return jnp.stack([ref[...] for ref in part]) if isinstance(part, list) else part

        return [Tile(tuple(map(load, tile.parts))) for tile in tiles]

    def read(self, tile: Tile) -> Array:
        parts = (x.mT if tile.transposed else x for x in tile.parts)
        total: Array = reduce(jnp.add, (x.astype(jnp.float32) for x in parts))
        return total

    def write(self, places: Sequence[Tile], tiles: Sequence[Tile]) -> None:
        for place, tile in zip(places, tiles, strict=True):
            for refs, part in zip(place.parts, tile.parts, strict=True):
                for unit, ref in enumerate(refs):
                    ref[...] = part[unit].T if place.transposed else part[unit]

    def dot(self, *pairs: Pair, add: Array | None = None) -> Array:
        # All passes make one long product, which the matrix unit adds up by itself.
        sides = [
            (x.mT if a.transposed else x, y.mT if b.transposed else y)
            for (a, b), x, y in self.passes(pairs)
        ]
        left, right = (jnp.concatenate([x[i] for x in sides], axis=2 - i) for i in (0, 1))
        total = jax.lax.dot_general(
            left, right, (((2,), (1,)), ((0,), (0,))), jax.lax.Precision.DEFAULT, jnp.float32
        )
        return total if add is None else add + total

    def indices(self) -> tuple[Array, Array]:
        row, column = (jax.lax.broadcasted_iota(jnp.int32, self.shape, axis) for axis in (1, 2))
        return row, column

    def across(self, vectors: Tile, index: int) -> Array:
        return jnp.broadcast_to(vectors.parts[0][:, index : index + 1], self.shape)

    def down(self, vectors: Tile, index: int) -> Array:
        return self.across(vectors, index).mT

    def row_sums(self, x: Array) -> Array:
        return x  # Sums across lanes are slow, so they wait until the vector is used.

    def spread(self, sums: Array) -> Array:
        return jnp.broadcast_to(sums.sum(2, keepdims=True), self.shape)

    def write_vectors(self, place: Tile, sums: Mapping[int, Array]) -> None:
        for index, x in sums.items():
            for unit, ref in enumerate(place.parts[0]):
                ref[index : index + 1] = x[unit].T.sum(0, keepdims=True)


def _tiles(refs: Stored, together: int) -> list[Tile]:
    """The tiles of a block that holds the shares of several units."""
    size, stacked = refs[0].shape[0], len(refs[0].shape) == 3
    width = (size if stacked else refs[0].shape[1] // size) // together

    def part(ref: Any, index: int) -> list[Any]:
        places = range(index, width * together, width)
        return [ref.at[i] if stacked else ref.at[:, i * size : (i + 1) * size] for i in places]

    return [Tile(tuple(part(ref, index) for ref in refs)) for index in range(width)]


def _step(
    ops: _TpuOps, kernel: Kernel, tiles: dict[str, list[Tile]], edges: Sequence[Any], carried: Any
) -> None:
    """One chunk of a scan. `edges` says if its sequence starts here, and if it stops."""
    first, last = tiles.pop("first"), tiles.pop("last")

    @pl.when(edges[0])
    def _() -> None:
        for i, tile in enumerate(ops.fetch(*first)):
            carried[i] = ops.read(tile)

    tiles |= {name: ops.fetch(*x) for name, x in tiles.items() if name not in kernel.outputs}
    for i, x in enumerate(kernel.body(ops, tiles, [carried[i] for i in range(len(first))])):
        carried[i] = x

    @pl.when(edges[1])
    def _() -> None:
        ops.write(last, [ops.split(carried[i], EXACT_PARTS) for i in range(len(last))])


def launch(
    kernel: Kernel, inputs: Mapping[str, Stored], counts: Array, *, interpret: bool = False
) -> dict[str, Stored]:
    """The kernel's outputs. `counts` gives the number of chunks in each sequence."""
    chunks, size, _ = inputs["k"][0].shape
    state_tiles = kernel.share("first", inputs["first"], 0)[1] if "first" in inputs else 0
    most = 1 if interpret else max(1, STEP_TILES // state_tiles)
    together = max(n for n in range(1, most + 1) if kernel.units % n == 0)
    grouped = kernel._replace(units=kernel.units // together)
    # The sequence of each step, between two that belong to none.
    order = jnp.repeat(jnp.arange(len(counts), dtype=jnp.int32), counts, total_repeat_length=chunks)
    order = jnp.pad(order[::-1] if kernel.reverse else order, 1, constant_values=-1)

    def spec(name: str, array: Stored) -> tuple[pl.BlockSpec, ...]:
        shape, width = array[0].shape, grouped.share(name, array, 0)[1]

        def index(unit: Any, step: Any, order: Any) -> tuple[Any, ...]:
            chunk = chunks - 1 - step if kernel.reverse else step
            item = order[step + 1] if name in ("first", "last") else chunk
            block, zero = grouped.share(name, array, unit)[0], jnp.int32(0)
            return (item, block, zero, zero) if len(shape) == 4 else (item, zero, block)

        block = (width, *shape[2:]) if len(shape) == 4 else (size, width * size)
        return (pl.BlockSpec((None, *block), index),) * len(array)

    def body(order: Any, sources: Any, places: Any, carried: Any) -> None:
        ops = _TpuOps(kernel.parts, (together, size, size), interpret)
        tiles = {name: _tiles(refs, together) for name, refs in (sources | places).items()}
        if state_tiles:
            before, now, after = (order[pl.program_id(1) + i] for i in range(3))
            _step(ops, kernel, tiles, (now != before, now != after), carried)
        else:
            kernel.body(ops, tiles)

    (outputs,) = pl.pallas_call(
        body,
        out_shape=[kernel.outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(grouped.units, chunks),
            in_specs=[{name: spec(name, x) for name, x in inputs.items()}],
            out_specs=[{name: spec(name, x) for name, x in kernel.outputs.items()}],
            scratch_shapes=[pltpu.VMEM((state_tiles or 1, together, size, size), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=VMEM_BYTES
        ),
        interpret=interpret,
        name=kernel.name,
    )(order, inputs)
    return dict(outputs)
