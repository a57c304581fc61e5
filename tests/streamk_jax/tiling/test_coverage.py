"""What holds for every schedule, whichever scheduler made it."""

import collections
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import pallas as pl

from streamk_jax import SCHEDULERS, Tiling, schedule
from streamk_jax.program.cores import items_before_signal
from streamk_jax.tiling.schedulers import chunks_of, mmads_of
from tests.streamk_jax.marks import slow_except

TILINGS = st.builds(
    Tiling,
    st.integers(1, 24),
    *[st.integers(1, 40)] * 3,
    st.integers(1, 200),
    st.integers(1, 64),
    pad32=st.booleans(),
    shuffle_k=st.booleans(),
)
SIDES = st.integers(0, 13)


def accepted(m, n, k, tiling, batch):
    """The schedule, with the slice that an error asks for if the first try is refused."""
    try:
        return schedule(m, n, k, tiling=tiling, batch=batch)
    except ValueError as error:
        least = int(str(error).removeprefix("tiling.single_core_k must be at least ").split(";")[0])
    return schedule(m, n, k, tiling=dataclasses.replace(tiling, single_core_k=least), batch=batch)


def assert_end_to_end(ranges, size):
    edges = list(itertools.accumulate((length for _, length in ranges), initial=0))
    assert [start for start, _ in ranges] == edges[:-1]
    assert edges[-1] == size


def assert_covers_once(plan):
    by_tile = collections.defaultdict(list)
    for item in plan.items:
        by_tile[item.batch_index, item.row_start, item.col_start].append(item)
    rows, cols = range(0, plan.m, plan.tiling.base_m), range(0, plan.n, plan.tiling.base_n)
    assert sorted(by_tile) == list(itertools.product(range(plan.batches), rows, cols))
    for (_, row, col), items in by_tile.items():
        shape = min(plan.tiling.base_m, plan.m - row), min(plan.tiling.base_n, plan.n - col)
        assert {(item.rows, item.cols) for item in items} == {shape}
        assert [item.k_index for item in items] == list(range(len(items)))
        assert len(items) == 1 or all(item.is_sk and item.k_len for item in items)
        steps = [
            s
            for item in items
            for c in chunks_of(item, plan.tiling)
            for s in mmads_of(c, item.core, plan.tiling)
        ]
        assert_end_to_end(sorted(steps), plan.k)
    assert sorted(item for own in plan.by_core for item in own) == sorted(plan.items)


def assert_workspace_is_shared_safely(plan):
    partials = [item for item in plan.items if item.is_sk]
    assert len({item.slot for item in partials}) == len(partials)
    for item in partials:
        assert item.cols <= item.pitch <= plan.slot_floats // item.rows
        assert 0 <= item.slot < plan.workspace_floats // plan.slot_floats
        assert plan.by_core[item.core].index(item) < items_before_signal(plan.by_core[item.core])
    pieces = collections.defaultdict(list)
    for piece in plan.reductions():
        pieces[piece.partials].append((piece.first_row, piece.rows))
    assert [item for tile in pieces for item in tile] == partials
    for tile, own in pieces.items():
        assert_end_to_end(own, tile[0].rows)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(TILINGS, SIDES, SIDES, st.integers(0, 39), st.integers(0, 200), st.integers(1, 3))
def test_each_tile_and_k_is_covered_once(scheduler, tiling, down, across, short, k, batch):
    tiling = dataclasses.replace(tiling, scheduler=scheduler, base_k=max(tiling.base_k, 8))
    m, n = max(down * tiling.base_m - short, 0), max(across // 2 * tiling.base_n - short // 2, 0)
    if scheduler == "fixed_split_k":
        tiling = dataclasses.replace(tiling, single_core_k=max(tiling.single_core_k, k // 6))
    plan = accepted(m, n, k, tiling, batch)
    assert_covers_once(plan)
    assert_workspace_is_shared_safely(plan)


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_every_small_grid_is_covered_once(scheduler):
    for cores, m, n, k in itertools.product(range(1, 13), range(1, 14), range(1, 5), range(1, 14)):
        plan = accepted(m, n, k, Tiling(cores, 1, 1, 16, 1 + k // 5, 2, scheduler=scheduler), None)
        assert_covers_once(plan)
        assert_workspace_is_shared_safely(plan)


@pytest.mark.parametrize(
    ("scheduler", "panels"),
    [
        ("data_parallel", 3 * 12),
        ("fixed_split_k", 7 * 4),
        ("stream_k", 2 * 12 + 4),
        ("catlass", 2 * 12 + 3),
        ("two_tile", 12 + 15),
    ],
)
def test_the_busiest_core_has_the_published_span(scheduler, panels):
    """Nine tiles of 12 panels on four cores, in three slices where the tiling chooses."""
    plan = schedule(48, 48, 192, tiling=Tiling(4, 16, 16, 16, 64, 16, scheduler=scheduler))
    assert max(sum(item.k_len for item in own) for own in plan.by_core) == 16 * panels


def test_catlass_runs_its_tail_before_the_last_whole_tile_and_shuffles_panels():
    tiling = Tiling(4, 16, 16, 16, 1, 32, scheduler="catlass", shuffle_k=True)
    plan = schedule(48, 48, 128, tiling=tiling)
    assert [item.is_sk for item in plan.by_core[3]] == [False, True, False]
    (chunk,) = chunks_of(plan.by_core[3][0], plan.tiling)
    assert [step.start for step in mmads_of(chunk, 3, plan.tiling)] == [
        96,
        112,
        0,
        16,
        32,
        48,
        64,
        80,
    ]


@pytest.mark.parametrize(
    ("k", "lengths"), [(994, [994]), (2047, [2047]), (2048, [1024] * 2), (3100, [1024, 1024, 1052])]
)
def test_the_last_chunk_of_a_long_item_takes_the_remainder(k, lengths):
    plan = schedule(1, 1, k, tiling=Tiling(1, 16, 16, 32, k, 64, split_k=True))
    assert [chunk.length for chunk in chunks_of(plan.items[0], plan.tiling)] == lengths


def test_the_summation_order_shows_shuffled_panels_and_each_accumulator():
    shuffled = Tiling(4, 16, 16, 16, 1, 32, scheduler="data_parallel", shuffle_k=True)
    plan = schedule(32, 16, 128, tiling=shuffled, batch=2)
    assert plan.summation_order(16, 15, batch_index=1) == "core 3: [96:128, 0:96]"
    long = schedule(1, 1, 4200, tiling=Tiling(2, 16, 16, 32, 2100, 64, split_k=True))
    assert long.summation_order(0, 0).splitlines() == [
        "core 0: [0:1024] + [1024:2100]",
        "core 1: [2100:3124] + [3124:4200]",
    ]
    with pytest.raises(ValueError, match="row must be from 0 to 31; got 32"):
        plan.summation_order(32, 0)


def test_a_tile_that_overruns_its_slot_is_refused():
    with pytest.raises(ValueError, match=r"slot of 65536 floats; .* needs 69632"):
        schedule(272, 240, 64, tiling=Tiling(2, 272, 240, 16, 32, 16, pad32=True))


@pytest.mark.parametrize("scheduler", slow_except(SCHEDULERS, "stream_k", "catlass"))
def test_the_traced_item_map_equals_the_list(scheduler):
    tiling = Tiling(8, 16, 32, 16, 30, 16, pad32=True, scheduler=scheduler)
    plan = schedule(140, 70, 100, tiling=tiling, batch=(2 if scheduler == "two_tile" else 6))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = jax.jit(jax.vmap(plan.item_at))(np.arange(-1, len(plan.items) + 1))
    before, *items, after = map(tuple, np.stack(found, axis=1).tolist())
    assert items == list(plan.items)
    assert before == after == (0,) * 12 + (-1, 0)


@pytest.mark.slow
def test_a_pallas_kernel_can_read_the_item_map():
    plan = schedule(48, 16, 32, tiling=Tiling(2, 16, 16, 16, 16, 16))

    def kernel(out):
        out[pl.program_id(0)] = plan.item_at(pl.program_id(0)).k_start

    shape = jax.ShapeDtypeStruct((len(plan.items),), jnp.int32)
    starts = pl.pallas_call(kernel, shape, grid=shape.shape, interpret=True)()
    assert starts.tolist() == [0, 0, 0, 16]
