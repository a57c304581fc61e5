"""Runs a kernel on a Hopper GPU, through Mosaic GPU. Each unit is one block of 128 threads.

Tiles travel between main memory and a pool of slots in shared memory. Copies run in the background:
one that fills a slot is waited for when the slot is first used, and those that empty slots are
waited for before any slot is filled again.
"""

# mypy: allow-untyped-calls

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from gdr_jax.fast.pallas.tiles import (
    EXACT_PARTS,
    VECTORS,
    Kernel,
    Ops,
    Pair,
    Stored,
    Tile,
    Tiles,
    Total,
)

SIZE = 64  # the height of a tensor core's product
SHAPE = (SIZE, SIZE)
MOST_SLOTS = 27  # of 8 KiB, in 227 KiB of shared memory
LAYOUT = plgpu.Layout.WGMMA
# For moving a tile to or from a transposed slot. Older releases need a shuffle between threads.
TRANSPOSED_LAYOUT = LAYOUT if jax.__version_info__ >= (0, 11, 2) else plgpu.Layout.WGMMA_TRANSPOSED


@dataclass(frozen=True)
class _Place:
    """One part of a tile in main memory. It is tile `first + offset` of its chunk."""

    array: Any
    chunk: Any
    first: Any
    offset: Any

    @property
    def holds_vectors(self) -> bool:
        return bool(self.array.dtype == jnp.float32)

    def ref(self) -> Any:
        if len(self.array.shape) == 4:
            return self.array.at[self.chunk, self.first + self.offset]
        return self.array.at[self.chunk, :, pl.ds((self.first + self.offset) * SIZE, SIZE)]


class _Pool:
    """A stack of slots, each with a barrier. Slots are given out while the kernel is traced."""

    def __init__(self, slots: Any, barriers: Any) -> None:
        self.slots, self.barriers, self.used, self.most = slots, barriers, 0, 0

    def take(self, shift: Any = 0) -> "_Slot":
        self.used += 1
        self.most = max(self.most, self.used)
        return _Slot(self, self.used - 1 + shift)


@dataclass(frozen=True, eq=False)
class _Slot:
    pool: _Pool
    index: Any

    @property
    def barrier(self) -> Any:
        return self.pool.barriers.at[self.index]


class _HopperOps(Ops):
    def __init__(self, parts: int, scratch: Sequence[Any]) -> None:
        super().__init__(parts)
        self.tiles, self.vectors = _Pool(*scratch[:2]), _Pool(*scratch[2:])
        self.block, self.uses = _pinned(jax.lax.axis_index("block")), itertools.count()
        self.arriving: list[_Slot] = []  # copies that nobody has waited for

    def round(self, x: Array) -> Array:
        return _pinned(super().round(x))  # LLVM would convert one number at a time, not two.

    def settle(self, x: Array) -> Array:
        x = _pinned(x)
        # ptxas ignores that, but moves no work past a loop, even one that never runs.
        jax.lax.fori_loop(jnp.int32(0), self._zero(), lambda *_: _finish_writes(), None)
        return x

    @contextmanager
    def scope(self) -> Iterator[None]:
        used = self.tiles.used, self.vectors.used
        yield
        self.tiles.used, self.vectors.used = used

    def _zero(self) -> Any:
        """A new 0 that the compilers cannot see through.

        Added to a slot's index, it has the addresses worked out again for each use. Otherwise
        they are all kept in registers for the next use, and the tiles spill.
        """
        return (self.block + next(self.uses)) >> 30

    def _wait(self, slots: list[_Slot]) -> None:
        for slot in slots:
            plgpu.barrier_wait(slot.barrier)
        self.arriving = [slot for slot in self.arriving if slot not in slots]

    def _open(self, slot: _Slot, transposed: bool, zero: Any) -> Any:
        if slot in self.arriving:
            self._wait([slot])
        ref = slot.pool.slots.at[slot.index + zero]
        return ref.transpose((1, 0)) if transposed else ref

    def reserve(self, tiles: Sequence[Tile], half: Any = 0) -> list[Tile]:
        """Slots to copy stored tiles to. With `half` = 1, as many slots are skipped first."""
        pools = [self.vectors if part.holds_vectors else self.tiles for part in _parts(tiles)]
        slots = (pool.take(half * pools.count(pool)) for pool in pools)
        return [Tile(tuple(next(slots) for _ in tile.parts)) for tile in tiles]

    def request(self, tiles: Sequence[Tile], half: Any = 0) -> list[Tile]:
        """Begins to copy stored tiles."""
        reserved = self.reserve(tiles, half)
        plgpu.commit_smem()  # puts the threads' reads of these slots before the copies
        for slot, place in zip(_parts(reserved), _parts(tiles), strict=True):
            plgpu.copy_gmem_to_smem(place.ref(), slot.pool.slots.at[slot.index], slot.barrier)
        return reserved

    def fetch(self, *tiles: Tile) -> list[Tile]:
        _finish_writes()
        fetched = self.request(tiles)
        self.arriving += _parts(fetched)
        return fetched

    def fold(self, add: Callable[[Total, Any], Total], total: Total, items: Sequence[Any]) -> Total:
        # A real loop, since the unrolled code would outgrow the instruction cache.
        def step(index: Any, total: Total) -> Total:
            def moved(first: _Place, second: _Place) -> _Place:
                return replace(first, offset=first.offset + index * (second.offset - first.offset))

            block, self.block = self.block, self.block + index
            with self.scope():
                total = add(total, jax.tree.map(moved, items[0], items[1]))
            self.block = block
            return total

        if len(items) == 1:
            return super().fold(add, total, items)
        self._wait(self.arriving)
        result: Total = jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(items)), step, total)
        return result

    def zeros(self) -> Array:
        zeros: Array = plgpu.layout_cast(jnp.zeros(SHAPE, jnp.float32), LAYOUT)
        return zeros

    def _fill(self, tiles: Sequence[Tile], transposed: bool = False) -> list[_Slot]:
        _finish_writes()
        slots, zero = [self.tiles.take() for _ in _parts(tiles)], self._zero()
        for slot, part in zip(slots, _parts(tiles), strict=True):
            self._open(slot, transposed, zero)[...] = _for_slot(part, transposed)
        plgpu.commit_smem()
        return slots

    def stage(self, tile: Tile) -> Tile:
        return Tile(tuple(self._fill([tile])))

    def write(self, places: Sequence[Tile], tiles: Sequence[Tile]) -> None:
        with self.scope():
            slots = self._fill(tiles, places[0].transposed)
        for slot, place in zip(slots, _parts(places), strict=True):
            plgpu.copy_smem_to_gmem(
                self.tiles.slots.at[slot.index], place.ref(), commit_group=False
            )
        plgpu.commit_smem_to_gmem_group()

    def read(self, tile: Tile) -> Array:
        zero = self._zero()
        refs = (self._open(slot, tile.transposed, zero) for slot in tile.parts)
        parts = (plgpu.layout_cast(_for_slot(ref[...], tile.transposed), LAYOUT) for ref in refs)
        total: Array = reduce(jnp.add, (part.astype(jnp.float32) for part in parts))
        return total

    def dot(self, *pairs: Pair, add: Array | None = None) -> Array:
        if add is not None and self.parts == EXACT_PARTS:
            return add + self.dot(*pairs)  # Tensor cores round toward zero, which would add up.
        zero = self._zero()

        def operand(tile: Tile, part: Any) -> Any:
            return self._open(part, tile.transposed, zero) if isinstance(part, _Slot) else part

        passes = [(operand(a, x), operand(b, y)) for (a, b), x, y in self.passes(pairs)]

        def multiply(total: Any) -> None:
            for a, b in passes:
                plgpu.wgmma(total, a, b)

        result: Array = pl.run_state(multiply)(
            plgpu.WGMMAAccumulatorRef.init(self.zeros() if add is None else add)
        )
        return result

    def indices(self) -> tuple[Array, Array]:
        row, column = (plgpu.broadcasted_iota(jnp.int32, SHAPE, i, layout=LAYOUT) for i in (0, 1))
        zero = self._zero()
        return row + zero, column ^ zero  # A sum would be rearranged, and hoisted out of loops.

    def _vector(self, vectors: Tile, index: int, axis: int) -> Array:
        ref = self._open(vectors.parts[0], False, 0)
        return _broadcast(plgpu.layout_cast(ref[index], LAYOUT.reduce(1 - axis)), axis)

    def across(self, vectors: Tile, index: int) -> Array:
        return self._vector(vectors, index, 1)

    def down(self, vectors: Tile, index: int) -> Array:
        return self._vector(vectors, index, 0)

    def row_sums(self, x: Array) -> Array:
        return x.sum(1)

    def spread(self, sums: Array) -> Array:
        return _broadcast(sums, 0)

    def write_vectors(self, place: Tile, sums: Mapping[int, Array]) -> None:
        for index, x in sums.items():
            place.parts[0].ref()[index] = x


def _parts(tiles: Sequence[Tile]) -> list[Any]:
    return [part for tile in tiles for part in tile.parts]


def _pinned(x: Array) -> Array:
    """`x`, worked out here and as written."""
    same: Array = jax.lax.optimization_barrier(x)
    return same


def _for_slot(x: Array, transposed: bool) -> Any:
    return plgpu.layout_cast(x, TRANSPOSED_LAYOUT if transposed else LAYOUT)


def _broadcast(x: Array, axis: int) -> Array:
    tile: Array = plgpu.layout_cast(jax.lax.broadcast_in_dim(x, SHAPE, (axis,)), LAYOUT)
    return tile


def _finish_writes() -> None:
    """After this, no copy to main memory is still reading a free slot."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _item(kernel: Kernel) -> Any:
    """This block's chunk, or in a scan its sequence."""
    return jax.lax.div(jax.lax.axis_index("block"), jnp.int32(kernel.units))


def _locate(kernel: Kernel, arrays: Mapping[str, Stored], chunk: Any) -> Tiles:
    """This unit's tiles of one chunk, in main memory."""

    def share(name: str, array: Stored) -> list[Tile]:
        unit = jax.lax.rem(jax.lax.axis_index("block"), jnp.int32(kernel.units))
        block, width = kernel.share(name, array, unit)
        return [
            Tile(tuple(_Place(x, chunk, block * width, i) for x in array)) for i in range(width)
        ]

    return {name: share(name, array) for name, array in arrays.items()}


def _scan(
    ops: _HopperOps, kernel: Kernel, arrays: dict[str, Stored], ends: Any, counts: Any
) -> None:
    """One sequence, with the state in registers. If they fit, the next inputs come meanwhile."""
    sequence = _item(kernel)
    end, count = ends[sequence], counts[sequence]
    states = _locate(kernel, {name: arrays.pop(name) for name in ("first", "last")}, sequence)
    inputs = {name: x for name, x in arrays.items() if name not in kernel.outputs}

    def located(arrays: Mapping[str, Stored], step: Any) -> Tiles:
        return _locate(kernel, arrays, end - 1 - step if kernel.reverse else end - count + step)

    def flat(step: Any) -> list[Tile]:
        return [tile for tiles in located(inputs, step).values() for tile in tiles]

    def request(step: Any) -> None:
        with ops.scope():
            ops.request(flat(step), step & ahead)

    def advance(step: Any, state: list[Array]) -> list[Array]:
        _finish_writes()
        pl.when(step + ahead < count)(lambda: request(step + ahead))
        with ops.scope():
            wanted = flat(step)
            reserved = ops.reserve(wanted, step & ahead)
            ops.arriving, arriving = _parts(reserved), iter(reserved)
            if ahead:
                ops.reserve(wanted)  # keeps the body out of the second half
            tiles = dict(located(arrays, step))
            tiles |= {name: [next(arriving) for _ in tiles[name]] for name in inputs}
            after: list[Array] = kernel.body(ops, tiles, state)
        return after

    with ops.scope():
        state = [ops.read(tile) for tile in ops.fetch(*states["first"])]
    slots = sum(not part.holds_vectors for part in _parts(flat(0)))
    ahead = int(2 * slots + kernel.key_tiles * kernel.parts <= MOST_SLOTS)
    if ahead:
        request(jnp.int32(0))
    state = jax.lax.fori_loop(jnp.int32(0), count, advance, state)
    ops.write(states["last"], [ops.split(x, EXACT_PARTS) for x in state])


def launch(kernel: Kernel, inputs: Mapping[str, Stored], counts: Array) -> dict[str, Stored]:
    """The kernel's outputs. `counts` gives the number of chunks in each sequence."""
    scans = "first" in inputs
    bounds = (jnp.cumsum(counts, dtype=jnp.int32), counts) if scans else ()
    flat_inputs, input_tree = jax.tree.flatten((inputs, bounds))
    flat_outputs, output_tree = jax.tree.flatten(kernel.outputs)
    needed = [MOST_SLOTS, 2]

    def body(*refs: Any) -> None:
        arrays, bounds = jax.tree.unflatten(input_tree, refs[: len(flat_inputs)])
        arrays |= jax.tree.unflatten(output_tree, refs[len(flat_inputs) : -4])
        ops = _HopperOps(kernel.parts, refs[-4:])
        if scans:
            _scan(ops, kernel, arrays, *bounds)
        else:
            kernel.body(ops, _locate(kernel, arrays, _item(kernel)))
        plgpu.wait_smem_to_gmem(0)
        needed[:] = ops.tiles.most, ops.vectors.most

    def call(*arrays: Array) -> Any:
        swizzled = (plgpu.TilingTransform((8, SIZE)), plgpu.SwizzleTransform(128))
        return plgpu.kernel(
            body,
            out_type=flat_outputs,
            scratch_types=[
                plgpu.SMEM((needed[0], *SHAPE), jnp.bfloat16, transforms=swizzled),
                plgpu.Barrier(num_barriers=needed[0]),
                plgpu.SMEM((needed[1], VECTORS, SIZE), jnp.float32),
                plgpu.Barrier(num_barriers=needed[1]),
            ],
            grid=(len(counts if scans else inputs["k"][0]) * kernel.units,),
            grid_names=("block",),
            kernel_name=kernel.name,
            compiler_params=plgpu.CompilerParams(
                approx_math=True,
                lowering_semantics=plgpu.LoweringSemantics.Lane,
            ),
        )(*arrays)

    # A first trace counts the slots. With no more than it needs, more blocks share a core.
    jax.eval_shape(lambda *arrays: call(*arrays), *flat_inputs)
    outputs: dict[str, Stored] = jax.tree.unflatten(output_tree, call(*flat_inputs))
    return outputs
