"""The program against the calls that the vendor's kernel makes."""

import collections
import csv
import io
import json

import pytest

from gdr_jax.definition import Problem
from gdr_jax.program import build_program
from gdr_jax.tiling.host import default_tiling
from gdr_jax.tiling.tiles import Tiling
from tests.datasets import read_text
from tests.gdr_jax.program.vendor_form import vendor_rows

OP_COUNTS = json.loads(read_text("gdr/op_counts.json"))
QUEUE_CALLS = ("AllocTensor", "EnQueDeQue", "FreeTensor")


@pytest.mark.parametrize(
    ("trace", "problem"),
    [
        ("trace_fast_dk128.csv", Problem((128,), 1, 1, 128, 128)),
        ("trace_tail_dk64.csv", Problem((4,), 1, 1, 64, 64)),
    ],
)
def test_batched_revision_matches_the_trace_row_for_row(trace, problem):
    expected = list(csv.DictReader(io.StringIO(read_text(f"gdr/{trace}"))))
    rows = list(vendor_rows(build_program(problem, chip="310P3", revision="batched")))
    for number, (row, wanted) in enumerate(zip(rows, expected, strict=False)):
        assert {key: str(value) for key, value in row.items()} == wanted, f"row {number}"
    assert len(rows) == len(expected)


def chunk_counts(case):
    problem = Problem((case["length"],), case["Hk"], case["Hv"], case["Dk"], case["Dv"])
    program = build_program(problem, chip="310P3", revision="batched")
    phases = collections.defaultdict(lambda: collections.defaultdict(lambda: [0, 0, 0]))
    for row in vendor_rows(program):
        if row["chunk"] == case["chunk"]:
            op = f"{row['op']}_{row['pipe']}" if row["op"] in ("Flag", "Barrier") else row["op"]
            totals = phases[str(row["phase"])][op]
            totals[:] = totals[0] + 1, totals[1] + row["repeats"], totals[2] + row["size"]
    return phases


@pytest.mark.slow
@pytest.mark.parametrize("name", OP_COUNTS)
def test_calls_repeats_and_sizes_match_in_every_phase(name):
    assert chunk_counts(OP_COUNTS[name]) == OP_COUNTS[name]["phases"]


def test_a_middle_chunk_is_3999_calls():
    phases = chunk_counts(OP_COUNTS["dk128_middle"]).values()
    assert sum(n for ops in phases for op, (n, *_) in ops.items() if op not in QUEUE_CALLS) == 3999


def one_chunk(revision):
    return build_program(Problem((64,), 1, 1, 128, 128), chip="310P3", revision=revision)


def scalar_gm_reads(program, stages):
    reads = (call for call in program.listing() if call.call == "get_value")
    return sum(call.stage in stages and call.src0.memory == "GM" for call in reads)


def issued(counts):
    """Vector calls and copies: no flags, barriers or scalar work."""
    other = ("set_", "wait_", "pipe_", "get_", "scalar_")
    return {call: count for call, count in counts.items() if not call.startswith(other)}


@pytest.mark.slow
def test_batching_removes_the_scalar_reads_of_the_coefficients():
    stages = ("coefficients", "k_beta")
    assert scalar_gm_reads(one_chunk("vector-only"), stages) == 128
    assert scalar_gm_reads(one_chunk("batched"), stages) == 0
    assert sum(issued(one_chunk("batched").counts("coefficients")).values()) == 19


def test_the_scan_is_twelve_instructions():
    calls = [call for call in one_chunk("batched").listing() if call.stage == "coefficients"]
    last_gather = max(i for i, call in enumerate(calls) if call.call == "gather")
    scan = collections.Counter(call.call for call in calls[last_gather + 1 :])
    assert issued(scan) == {"muls": 6, "add": 6}


def test_decay_is_six_instructions_and_63_clears_against_192_and_two():
    batched = {"muls": 2, "exp": 2, "brcb": 1, "add": 1, "duplicate": 63}
    assert issued(one_chunk("batched").counts("decay")) == batched
    # The Muls and the Exp that make E are among the six, but not among the 192.
    by_rows = {"duplicate": 64, "sub": 64, "exp": 64 + 1, "muls": 1}
    assert issued(one_chunk("vector-only").counts("decay")) == by_rows


def test_four_mmads_replace_4096_dot_products():
    before, after = (one_chunk(name).counts("scores") for name in ("vector-only", "batched"))
    assert (before["whole_reduce_sum"], before["mmad"]) == (4096, 0)
    assert (after["whole_reduce_sum"], after["mmad"]) == (0, 4)


@pytest.mark.parametrize(
    ("problem", "added"),
    [
        (Problem((64,), 1, 1, 128, 128), {"set_flag", "wait_flag"}),
        (Problem((64,), 1, 1, 144, 96), {"set_flag", "wait_flag", "duplicate", "pipe_barrier"}),
        (Problem((5,), 1, 1, 64, 24), {"set_flag", "wait_flag", "cast", "data_copy"}),
    ],
)
def test_the_repair_adds_only_flags_clears_and_exact_stores(problem, added):
    batched, repaired = (
        build_program(problem, chip="310P3", revision=name).counts()
        for name in ("batched", "repaired")
    )
    assert set(repaired - batched) == added


def test_program_size_does_not_grow_with_the_tokens():
    short, long = (
        build_program(Problem((tokens,), 16, 16, 128, 128), chip="310P3") for tokens in (256, 2**24)
    )
    assert len(long.recording.calls) == len(short.recording.calls)
    assert long.counts()["mmad"] == 42 * 16 * 2**24 // 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"revision": "latest"}, "revision must be one of vector-only, batched, repaired"),
        ({"bugs": ["typo"]}, "bug must be one of cast_in_place"),
        ({"tiling": Tiling(128, 256)}, "lower v_step"),
        ({"tiling": Tiling(64, 64)}, "align_k must be at least key_dim 128"),
        ({"tiling": Tiling(128, 128, cores=9)}, "cores must be at most the 310P3's 8"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build_program(Problem((64,), 1, 1, 128, 128), chip="310P3", **options)


def test_a_port_is_marked_as_a_what_if():
    problem = Problem((64,), 1, 1, 128, 128)
    assert not build_program(problem, chip="310P3").what_if
    assert build_program(problem, chip="910B3").what_if
    assert default_tiling(problem, "910B3").v_step == 80
