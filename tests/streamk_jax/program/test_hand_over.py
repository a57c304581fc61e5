"""What `check` finds in a wrong hand-over, and what the builder refuses."""

import dataclasses

import pytest

from npu_model import check, execute
from streamk_jax import FusedProblem, Problem, Tiling, build_program, random_inputs

TILING = Tiling(1, 32, 32, 32, 32, 32, scheduler="data_parallel")


def errors(m, chip="910B3", n=32, **options):
    problem = FusedProblem(m, n, 32, "float16")
    return check(build_program(problem, chip=chip, tiling=TILING, **options)).errors


@pytest.mark.parametrize("chip", ["910B3", "950PR"])
class TestFaults:
    def test_a_missing_signal_back_is_a_race_on_the_staging_buffer(self, chip):
        race = next(
            e for e in errors(96, chip, bugs="no_signal_back") if e.kind == "write-after-read"
        )
        assert (race.bytes.buffer, race.calls[1].call) == ("staging", "fixpipe")

    def test_without_it_a_long_run_can_also_overflow_the_counter(self, chip):
        assert "counter-overflow" in {e.kind for e in errors(17 * 32, chip, bugs="no_signal_back")}
        assert errors(17 * 32, chip) == []

    def test_unequal_counts_hang(self, chip):
        assert {e.kind for e in errors(64, chip, bugs="unequal_counts")} == {"unmatched-flag"}

    def test_a_vector_core_with_no_rows_must_still_wait(self, chip):
        assert "unmatched-flag" in {e.kind for e in errors(33, chip, bugs="idle_skips_wait")}
        assert errors(33, chip) == errors(34, chip, bugs="idle_skips_wait") == []

    def test_the_wrong_tail_offset_is_right_for_full_tiles_only(self, chip):
        found = errors(52, chip, bugs="tail_offset")
        assert any(e.kind == "out-of-bounds" and e.bytes.buffer == "y" for e in found)
        assert errors(64, chip, bugs="tail_offset") == []


def test_mode_4_is_the_950s_alone():
    assert errors(64, "950PR", hand_over="mode-4") == []
    found = errors(64, "910B3", hand_over="mode-4")
    assert {(e.kind, e.message) for e in found} == {
        ("unsupported", "it uses mode 4 and the 910B3 has modes 0, 1, 2 only")
    }


@pytest.mark.parametrize(("chip", "loads"), [("910B3", 16 + 8), ("950PR", 1 + 1)])
def test_the_vendors_basic_sample_makes_its_calls(chip, loads):
    problem = FusedProblem(512, 128, 128, "float16", cast_first=True)
    tiling = Tiling(2, 256, 128, 128, 128, 128, scheduler="data_parallel")
    counts = build_program(problem, chip=chip, tiling=tiling).counts()
    wanted = {"data_copy_nd2nz": 2, "load_data": loads, "mmad": 1, "fixpipe": 1}
    assert {name: counts[name] / tiling.cores for name in wanted} == wanted


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (Problem, {"chip": "950PR", "hand_over": "kfc"}, "give a FusedProblem"),
        (FusedProblem, {"chip": "310P3", "hand_over": "kfc"}, "has unified ones"),
        (FusedProblem, {"chip": "950PR", "hand_over": "ub"}, "hand_over must be one of"),
        (FusedProblem, {"chip": "950PR", "hand_over": "kfc", "bugs": "tail_offset"}, "by flags"),
        (Problem, {"chip": "910B3", "tiling": Tiling(1, 256, 256, 16, 16, 16)}, "bytes of L0C"),
        (
            Problem,
            {"chip": "310P3", "tiling": dataclasses.replace(TILING, split_k=True)},
            "atomic adds",
        ),
    ],
)
def test_what_cannot_be_built_is_refused(problem, options, message):
    with pytest.raises(ValueError, match=message):
        build_program(problem(64, 64, 4096, "float16"), **options)


def test_inputs_that_the_program_was_not_built_for_are_refused():
    problem = Problem(16, 16, 16, "float16")
    program = build_program(problem, chip="950PR")
    with pytest.raises(ValueError, match="built for trans_b = False"):
        execute(program, random_inputs(problem) | {"trans_b": True})
    with pytest.raises(ValueError, match="built without bias"):
        execute(program, random_inputs(dataclasses.replace(problem, bias=True)))
