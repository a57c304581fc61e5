"""The timing model against hand-worked cases, and loop extension against the full scan."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from npu_model import estimate, get_chip
from npu_model.chips.catalog import documented
from npu_model.sim.timing import clocks
from npu_model.tile import Builder
from tests.npu_model.sim.programs import all_cores_meet, double_buffered, hand_over


def cycles(program, **options):
    result = estimate(program, **options)
    return (result.time_us - result.launch_us) * result.chip.clock_mhz


def adds(count, *, barrier):
    b = Builder("910B1")
    x = b.buffer("x", 4096, "float32")
    with b.vector_core(0):
        for _ in b.repeat(count):
            b.add(x, x, x, 64, repeats=64)
            if barrier:
                b.pipe_barrier("V")
    return b.finish()


def test_latency_is_paid_at_barriers_and_hidden_without_them():
    issue, work, latency = 8, 2 * 64, 24
    assert cycles(adds(1000, barrier=False)) == pytest.approx(issue + 1000 * work + latency)
    assert cycles(adds(1000, barrier=True)) == pytest.approx(issue + 1000 * (work + latency))


def test_an_mmad_takes_a_cycle_for_each_step():
    b = Builder("910B1")
    a, w = (b.buffer(name, 128 * 256, "float16", memory=name) for name in ("L0A", "L0B"))
    c = b.buffer("c", 128 * 256, "float32", memory="L0C")
    with b.cube_core(0):
        for _ in b.repeat(10**5):
            b.mmad(c, a, w, 128, 256, 64, init=False)
    assert cycles(b.finish()) / 10**5 == pytest.approx(8 * 16 * 4 + 2, rel=1e-4)


def test_the_scan_equals_a_plain_loop():
    rng, rows = np.random.default_rng(0), 20_000
    earlier = np.maximum(np.arange(rows)[:, None] - rng.integers(1, 40, (rows, 4)), -1)
    edges, weights = clocks.node(earlier, np.array([0, 1, 1, 2])), rng.uniform(0, 9, (rows, 7))
    times = [0.0] * 3
    for edge, (*delays, issue, busy, latency) in zip(edges.tolist(), weights.tolist(), strict=True):
        core, queue, pipe, signal = (times[e] + d for e, d in zip(edge, delays, strict=True))
        left = max(max(core, queue) + issue, pipe, signal) + busy
        times += max(core, queue) + issue, left, max(left + latency, times[edge[2] + 1] + delays[2])
    np.testing.assert_allclose(clocks.scan(edges.astype(np.int32), weights), times, rtol=1e-12)


@pytest.mark.parametrize(("work", "pipe"), [(1, "MTE2"), (40, "V")])
def test_double_buffering_leaves_only_the_slowest_pipe(work, pipe):
    result = estimate(double_buffered(200, size=8192, work=work, recorded=True)[0])
    assert result.limiting_pipe == pipe
    assert 0.95 < result.pipe_load[pipe] <= 1
    assert result.bytes_per_path == dict.fromkeys(["GM->UB", "UB->GM"], 200 * 8192 * 4)
    for parts in (result.critical_pipe_us.values(), result.stage_us.values()):
        assert sum(parts) + result.launch_us == pytest.approx(result.time_us)
    assert (result.critical_path[0].pipe, result.l2_hit_rate) == (pipe, 0)


def test_a_second_read_hits_l2_and_cores_share_the_memory():
    def reads(passes, cores):
        b = Builder(documented("910B1"))
        x, ub = b.input("x", (cores, 100, 8192), "float32"), b.buffer("ub", 8192, "float32")
        for core in range(cores):
            with b.vector_core(core):
                for _ in b.repeat(passes):
                    for i in b.repeat(100):
                        b.data_copy(ub, x[(core * 100 + i) * 8192], 8192)
        return b.finish()

    size = 100 * 8192 * 4
    assert estimate(reads(4, 1)).l2_hit_rate == pytest.approx(0.75)
    assert cycles(reads(2, 1)) == pytest.approx(size / 38 + size / 126, rel=0.01)
    assert cycles(reads(1, 48)) / 1850 == pytest.approx(48 * size / (0.85 * 1.8e6), rel=0.01)


def test_a_full_queue_stalls_the_scalar_unit():
    def late_load(depth):
        b = Builder(get_chip(documented("310P3"), queue_depth=depth))
        x, ub = b.input("x", 2**15, "float32"), b.buffer("ub", 2**15, "float32")
        for _ in b.repeat(64):
            b.exp(ub, ub, 64, repeats=255)
        b.data_copy(ub, x, 2**15)
        return cycles(b.finish())

    assert late_load(64) == pytest.approx(64 * 510, rel=0.01)
    assert late_load(2) == pytest.approx(62 * 510 + 2**17 / 17 + 192 + 200, rel=0.01)


def test_cross_core_flags_cost_their_latency_each_way():
    quick = get_chip("910B3", cross_core_us=0)
    program = hand_over(50)
    assert estimate(program).time_us - estimate(program, chip=quick).time_us == pytest.approx(
        100, abs=1.5
    )
    assert len(estimate(all_cores_meet(6)).core_time_us) == 3


STEP = st.tuples(st.sampled_from(["load", "exp", "store", "scalar", "flag"]), st.integers(1, 128))
NEST = st.recursive(
    STEP, lambda inner: st.tuples(st.lists(inner, min_size=1, max_size=4), st.integers(1, 300))
)
LOAD, STORE = ("load", 1), ("store", 1)
DOUBT_THAT_THE_OUTER_LOOP_REPEATS = (
    [LOAD, ([LOAD, LOAD, LOAD, STORE], 1), ([LOAD, LOAD, ("load", 13), STORE], 2)],
    76,
)


def write_nest(b, ub, gm, nest, budget):
    what, size = nest
    if isinstance(what, list):
        count = max(1, min(size, budget))
        for _ in b.repeat(count):
            for inner in what:
                write_nest(b, ub, gm, inner, budget // count)
    elif what == "flag":
        pipes = ["S", "V", "MTE2", "MTE3"]
        b.flag(pipes.pop(size % 4), pipes[size % 3])
    elif what == "scalar":
        b.get_value(ub)
    elif what == "exp":
        b.exp(ub, ub, 64, repeats=size)
    else:
        b.data_copy(*((ub, gm) if what == "load" else (gm, ub)), 64 * size)


@pytest.mark.slow
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(nests=st.lists(NEST, min_size=1, max_size=4), count=st.integers(1, 200))
@example(nests=[DOUBT_THAT_THE_OUTER_LOOP_REPEATS], count=14)
def test_extended_loops_are_within_one_percent_of_the_full_scan(nests, count):
    b = Builder("310P3")
    ub, gm = b.buffer("ub", 8192, "float32"), b.workspace("gm", 8192, "float32")
    for nest in (*nests, (nests, count)):
        write_nest(b, ub, gm, nest, 2000)
    program = b.finish()
    assert cycles(program) == pytest.approx(cycles(program, extend_loops=False), rel=0.01)


def test_a_slowly_draining_backlog_is_not_taken_for_a_settled_loop():
    b = Builder(get_chip("310P3", queue_depth=4000))
    ub = b.buffer("ub", 16384, "float32")
    for _ in b.repeat(400):
        b.exp(ub, ub, 64, repeats=255)
    for _ in b.repeat(20_000):
        b.muls(ub, ub, 1.0, 64 * 70)
    program = b.finish()
    assert cycles(program) == pytest.approx(cycles(program, extend_loops=False), rel=0.01)


def test_a_billion_tiles_are_timed_without_being_expanded():
    few, many = (double_buffered(n, size=2048, recorded=True)[0] for n in (10**4, 10**9))
    assert cycles(many) / 10**9 == pytest.approx(cycles(few, extend_loops=False) / 10**4, rel=0.01)
    with pytest.raises(ValueError, match=r"too large to time.*limit is 8,000,000"):
        estimate(many, extend_loops=False)


def test_another_chip_must_suit_the_program():
    program = adds(10, barrier=False)
    assert cycles(program, chip="910B4") == pytest.approx(cycles(program))
    with pytest.raises(ValueError, match="chip must be of the A2 family"):
        estimate(program, chip="310P3")
    with pytest.raises(ValueError, match="needs 16384 bytes of UB"):
        estimate(program, chip=get_chip("910B1", ub_bytes=1024))


def test_an_empty_program_costs_only_its_launch():
    result = estimate(Builder("310P3").finish())
    assert result.time_us == result.launch_us > 0
    assert "Limiting pipe: none" in str(result)
