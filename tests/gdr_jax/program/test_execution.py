"""The executed program against the goldens and the reference, and its real bugs put back."""

import numpy as np
import pytest

from gdr_jax import KERNEL, Problem, Tiling, build_program, default_tiling, reference
from gdr_jax.diagnosis.cases import random_inputs
from gdr_jax.exact.plan import VECTOR_ONLY
from npu_model import Arithmetic, check, estimate, execute, get_chip
from npu_model.compare.metrics import differing_values, nrmse
from tests.gdr_jax.exact import transcript
from tests.gdr_jax.goldens import IN_TESTS_DATA, load_golden, slow_unless

FAMILIES = ("310P3", "910B3", "950PR")


def executed(inputs, *, chip="310P3", arithmetic=None, **options):
    program = build_program(KERNEL.problem_of(inputs), chip=chip, **options)
    return program, execute(program, inputs, arithmetic=arithmetic or Arithmetic())


@pytest.mark.parametrize("rule", ["step16", pytest.param("serial", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", slow_unless(IN_TESTS_DATA[:2]))
def test_goldens_bit_for_bit(name, rule):
    inputs, golden = load_golden(name)
    _, outputs = executed(inputs, arithmetic=Arithmetic(mmad=rule))
    for output, values in outputs.items():
        assert differing_values(values, golden[output + ("_serial" * (rule == "serial"))]) == 0


def assert_sound(problem, chip, *, seed=0):
    inputs, arithmetic = random_inputs(problem, seed=seed), get_chip(chip).arithmetic
    tiling = default_tiling(problem, chip)
    program, outputs = executed(inputs, chip=chip, tiling=tiling, arithmetic=arithmetic)
    expected = reference(**inputs, tiling=tiling, arithmetic=arithmetic)
    for actual, wanted in zip(outputs.values(), expected, strict=True):
        assert differing_values(actual, wanted) == 0
    assert check(program).errors == []


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["910B3", "950PR"])
def test_a_port_equals_the_reference_and_has_no_error(chip):
    assert_sound(Problem((131, 0, 2), 1, 2, 80, 88), chip)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["310P3", "910B3"])
@pytest.mark.parametrize("sizes", [(20, 69), (7, 5)], ids=str)
def test_narrow_tiles_and_ragged_states_on_several_cores(sizes, chip):
    assert_sound(Problem((8, 0, 3), 1, 2, *sizes), chip)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(9))
def test_seeded_shapes_on_every_family(seed):
    rng = np.random.default_rng(seed)
    key_heads, key_dim = rng.integers(1, 3), rng.choice([7, 48, 63, 64, 72, 96, 100, 128, 144])
    lengths = rng.choice([0, 1, 9, 40, 64, 65, 130], rng.integers(1, 3))
    sizes = key_heads, key_heads * rng.integers(1, 3), key_dim, rng.choice([5, 16, 24, 72, 136])
    assert_sound(Problem(lengths, *sizes, has_g=seed % 4 > 0), FAMILIES[seed % 3], seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "tiling"),
    [
        (Problem((66,), 16, 16, 60, 16), None),
        (Problem((128,), 1, 1, 144, 96), None),
        (Problem((65,), 1, 1, 64, 96), Tiling(64, 96, 1)),
        (Problem((65,), 1, 2, 128, 40), Tiling(128, 16, 3)),
        (Problem((64,), 1, 1, 32, 32), Tiling(128, 128, 1)),
    ],
)
def test_rare_paths_and_overridden_tilings(problem, tiling):
    # The transcript has the reference's bits, and needs no compiling.
    inputs, tiling = random_inputs(problem), tiling or default_tiling(problem)
    program, outputs = executed(inputs, tiling=tiling)
    expected = transcript.kernel(inputs, tiling.align_k, tiling.v_step)
    assert differing_values(outputs["out"], expected["out"]) == 0
    assert differing_values(outputs["final_state"], np.float16(expected["state_f32"])) == 0
    assert check(program).errors == []


@pytest.mark.slow
def test_the_first_revision_equals_the_vector_only_reference():
    inputs = random_inputs(Problem((70,), 1, 2, 48, 32))
    program, outputs = executed(inputs, revision="vector-only")
    assert differing_values(outputs["out"], reference(**inputs, variant=VECTOR_ONLY)[0]) == 0
    assert check(program).errors == []


@pytest.mark.parametrize("chip", FAMILIES)
def test_the_repaired_program_has_unaligned_operands_on_the_310p_alone(chip):
    problem = Problem((130,), 1, 2, 96, 96)
    found = check(build_program(problem, chip=chip, tiling=Tiling(96, 96, cores=1)))
    expected = {("misaligned", "warning")} if chip == "310P3" else set()
    assert {(hazard.kind, hazard.severity) for hazard in found} == expected


def test_the_vendors_synchronisation_lacks_three_flags():
    problem = Problem((64,), 1, 2, 128, 128)
    program = build_program(problem, chip="310P3", tiling=Tiling(128, 128, 1), revision="batched")
    missing = {(h.bytes.memory, h.calls[0].pipe, h.calls[1].pipe) for h in check(program).errors}
    assert missing == {("L0C", "M", "V"), ("L1", "MTE1", "MTE2"), ("UB", "MTE3", "V")}


@pytest.mark.parametrize(
    ("chip", "kinds"),
    [("310P3", {"shared-cache-line"}), ("910B3", {"shared-cache-line", "misaligned"})],
)
def test_the_vendors_scalar_stores_and_unaligned_operands_are_reported(chip, kinds):
    # Two tiles of 16 x 7 values meet in the middle of a cache line.
    problem = Problem((8,), 1, 2, 7, 16)
    batched = check(build_program(problem, chip=chip, revision="batched"))
    assert {error.kind for error in batched.errors} == kinds
    assert check(build_program(problem, chip=chip)).errors == []


def with_bug(problem, bug):
    inputs = random_inputs(problem)
    program, wrong = executed(inputs, bugs=[bug])
    first = check(program).errors[0]
    found = first.kind, first.calls[0].call, first.calls[0].stage
    return np.asarray(wrong["out"]), np.asarray(executed(inputs)[1]["out"]), found


@pytest.mark.slow
def test_the_cast_in_place_spoils_beta_from_its_second_repeat_on():
    wrong, right, found = with_bug(Problem((32,), 1, 8, 16, 16), "cast_in_place")
    assert found == ("overlap", "cast", "coefficients")
    spoiled = (wrong != right).any(axis=(1, 2))
    assert spoiled.tolist() == [False] * 8 + [True] * 24


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "bug", "finding"),
    [
        (
            Problem((64,), 1, 1, 63, 32),
            "scratch_overflow",
            ("out-of-bounds", "data_copy", "inverse"),
        ),
        (
            Problem((9,), 1, 2, 64, 24),
            "row_overrun",
            ("out-of-bounds", "data_copy", "store_output"),
        ),
        pytest.param(
            *(Problem((64,), 1, 1, 144, 96), "stale_upper", ("unwritten", "muls", "inverse")),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_bug_changes_the_result_and_is_named(problem, bug, finding):
    wrong, right, found = with_bug(problem, bug)
    assert found == finding
    assert not nrmse(wrong, right) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dump", "bug"), [("bug_scratch", "scratch_overflow"), ("bug_row_overrun", "row_overrun")]
)
def test_a_bug_gives_the_real_kernels_wrong_bits(dump, bug):
    inputs, wrong = load_golden(dump)
    assert differing_values(executed(inputs, bugs=[bug])[1]["out"], wrong["out"]) == 0


@pytest.mark.parametrize("lengths", [(), (0,), (0, 0)])
def test_no_tokens(lengths):
    program, outputs = executed(random_inputs(Problem(lengths, 1, 1, 16, 16)))
    assert outputs["out"].shape == (0, 1, 16)
    assert check(program).errors == []
    assert estimate(program).time_us == estimate(program).launch_us


def test_inputs_for_another_program_are_refused():
    program = build_program(Problem((3, 2), 1, 1, 16, 16, has_g=False), chip="310P3")
    with pytest.raises(ValueError, match=r"built for actual_seq_lengths = \(3, 2\)"):
        execute(program, random_inputs(Problem((2, 3), 1, 1, 16, 16, has_g=False)))
    with pytest.raises(ValueError, match="built without g"):
        execute(program, random_inputs(Problem((3, 2), 1, 1, 16, 16)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "chip", "revision"),
    [
        (Problem((600, 70), 1, 8, 128, 128), "310P3", "repaired"),
        (Problem((200,), 1, 1, 64, 64), "310P3", "vector-only"),
        (Problem((500,), 2, 2, 96, 96), "910B3", "repaired"),
    ],
)
def test_extended_loops_match_the_full_scan(problem, chip, revision):
    program = build_program(problem, chip=chip, revision=revision)
    quick, full = estimate(program), estimate(program, extend_loops=False)
    assert quick.core_time_us == pytest.approx(full.core_time_us, rel=0.01)
    assert quick.stage_us == pytest.approx(full.stage_us, abs=0.01 * full.time_us)
    assert quick.pipe_load == pytest.approx(full.pipe_load, abs=0.01)


def test_the_software_loads_are_212_tiles_a_chunk():
    program = build_program(Problem((64,), 1, 1, 128, 128), chip="310P3")
    small_tiles = 24  # the 16x16 operands of the inverse
    moved = (212 - small_tiles) * 32 * 32 * 2 + small_tiles * 16 * 16 * 2
    assert estimate(program).bytes_per_path["UB->L1"] == moved
