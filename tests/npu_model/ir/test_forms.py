"""Looped, flat and refolded forms of one program have the same values, hazards and time."""

import dataclasses

import numpy as np
import pytest

import gdr_jax
from npu_model import Program, check, estimate, execute
from npu_model.ir.folding import flattened, fold
from npu_model.ir.sampling import Sampler
from npu_model.tile import Builder
from tests.npu_model.sim.programs import all_cores_meet, double_buffered, hand_over

SIZE = 2**16


class Unrolling(Builder):
    """Records the same calls as `Builder`, with no loops or blocks."""

    def _loop(self, count, table, alike=False):
        yield from ((i,) for i in range(count)) if table is None else map(tuple, table.tolist())

    def repeat(self, count, *, unroll=1):
        return iter(range(count))

    def call(self, block, *static, **offsets):
        block(*static, **offsets)


def refolded(program):
    streams = fold(flattened(program.recording))
    return Program(dataclasses.replace(program.recording, streams=streams))


def random_body(rng, depth):
    """A list of calls and loops. Each number is a constant plus factors for the loops around."""
    kinds = ["load", "store", "add", "exp", "scalars", "index", "flag", "queue", "barrier"]
    body = []
    for _ in range(rng.integers(2, 5)):
        if depth < 3 and rng.random() < 0.45:
            count = int(rng.integers(1, (40, 7, 4)[depth]))
            loop = rng.choice(["repeat", "each", "triangle", "call"], p=[0.5, 0.2, 0.15, 0.15])
            body.append((loop, rng.permutation(count)[:, None], random_body(rng, depth + 1)))
        else:
            factors = rng.choice([0, 0, 1, 3, 8, 16], (4, depth + 1))
            body.append((rng.choice(kinds), factors, None))
    return body


def record(builder, seed):
    rng = np.random.default_rng(seed)
    b, body = builder(("310P3", "910B3", "950PR")[seed % 3]), random_body(rng, 0)
    x, y = b.input("x", SIZE, "float32"), b.output("y", SIZE, "float32")
    u, v = (b.buffer(name, 12288, "float32") for name in "uv")
    queue = b.queue("q", 64, "float32", producer="MTE2", consumer="V", depth=2)

    def write(kind, first, second, third, size):
        match kind:
            case "load":
                b.data_copy(u[8 * first], x[second], 8 + 8 * size)
            case "store":
                b.data_copy(y[8 * first], v[8 * second], block_count=2, block_len=1 + size)
            case "add":
                b.add(v[8 * first], u[8 * second], u[8 * third], 64 + size)
            case "exp":
                b.exp(v[8 * first], u[8 * second], 64, repeats=3)
            case "scalars":
                b.set_value(y, first, b.get_value(x, second) * 2.0)
            case "index":
                b.duplicate(u.reinterpret_cast("int32")[8 * first], second, 8)
            case "flag":
                b.flag("MTE2", "V")
                b.flag("V", "MTE3")
            case "barrier":
                b.pipe_barrier("ALL")
            case "queue":
                b.data_copy(slot := queue.alloc_tensor(), x[first], 64)
                queue.en_que(slot)
                b.muls(v[8 * second], queue.de_que(), 2.0, 64)
                queue.free_tensor(slot)

    def run(body, indices, offset):
        for kind, numbers, inner in body:
            if inner is None:
                values = (sum(map(lambda f, i: int(f) * i, row, (1, *indices))) for row in numbers)
                first, second, third, size = values
                write(kind, first + offset, second, third, size if kind == "add" else numbers[3, 0])
            elif kind == "call":
                names = {f"i{n}": index for n, index in enumerate(indices)}
                b.call(
                    lambda inner=inner, **given: run(inner, (*given.values(), 1), offset), **names
                )
            elif kind == "triangle" and indices and not uses_queue(inner):
                for i in b.repeat(indices[-1]):
                    run(inner, (*indices, i), offset)
            else:
                for (i,) in b.each(numbers if kind == "each" else []):
                    run(inner, (*indices, i), offset)
                for i in b.repeat(len(numbers) * (kind != "each")):
                    run(inner, (*indices, i), offset)

    for core in range(rng.integers(1, 4)):
        with b.vector_core(core):
            run(body, (), core * (seed % 2) * 24)
    return b.finish()


def uses_queue(body):
    return any(kind == "queue" or (inner and uses_queue(inner)) for kind, _, inner in body)


def assert_same_results(programs, inputs):
    looped, *others = programs
    values, time_us = execute(looped, inputs), estimate(looped, extend_loops=False).time_us
    for other in others:
        for name, array in execute(other, inputs).items():
            assert np.asarray(array).tobytes() == np.asarray(values[name]).tobytes()
        assert sorted(map(str, check(other))) == sorted(map(str, check(looped)))
        assert estimate(other, extend_loops=False).time_us == pytest.approx(time_us, rel=1e-9)
    for program in programs:
        assert estimate(program).time_us == pytest.approx(time_us, rel=0.01)


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 60))]
)
def test_random_programs(seed):
    looped, flat = (record(builder, seed) for builder in (Builder, Unrolling))
    x = np.random.default_rng(seed).standard_normal(SIZE).astype(np.float32)
    assert_same_results([looped, flat, refolded(flat), refolded(looped)], {"x": x})


def test_a_scalar_read_costs_the_same_in_a_loop_and_out_of_one():
    def copying(builder):
        b = builder("310P3")
        x, u = b.input("x", 1024, "float32"), b.buffer("u", 1024, "float32")
        for i in b.repeat(1024):
            b.set_value(u, i, b.get_value(x, i))
        return estimate(b.finish()).time_us

    assert copying(Unrolling) == pytest.approx(copying(Builder), rel=1e-3)


@pytest.mark.slow
def test_the_delta_rule_takes_the_same_time_unrolled(monkeypatch):
    problem = gdr_jax.Problem((100,), 1, 1, 128, 128)
    looped = gdr_jax.build_program(problem, chip="310P3")
    for name in ("_loop", "repeat", "call"):
        monkeypatch.setattr(Builder, name, getattr(Unrolling, name))
    flat = gdr_jax.build_program(problem, chip="310P3")
    assert len(flat.recording.calls) > 5 * len(looped.recording.calls)
    assert estimate(flat).time_us == pytest.approx(estimate(looped).time_us, rel=0.004)


@pytest.mark.parametrize("program", [hand_over(20), all_cores_meet(3), double_buffered(30)[0]])
def test_folding_loses_no_call(program):
    assert list(refolded(program).listing()) == list(program.listing())


def test_folding_finds_the_loops_again():
    flat, looped = (double_buffered(400, work=12, recorded=each)[0] for each in (False, True))
    assert len(refolded(flat).recording.calls) <= len(looped.recording.calls)


@pytest.mark.parametrize("seed", range(6))
def test_the_sampler_finds_each_run_where_the_unrolled_program_has_it(seed):
    recording = record(Builder, seed).recording
    calls, series = flattened(recording), np.arange(len(recording.ops)) % 3
    rows = np.random.default_rng(seed).integers(len(calls.op), size=50)
    group, own = calls.group[rows], series[calls.op[rows]]
    alike = (calls.group == group[:, None]) & (series[calls.op] == own[:, None])
    position = (alike & (np.arange(len(calls.op)) < rows[:, None])).sum(axis=1)
    table = Sampler(recording, series).table(group, own, position)
    np.testing.assert_array_equal(table.op, calls.op[rows])
    np.testing.assert_array_equal(table.column((0, "at")), calls.columns[0, "at"][rows])
