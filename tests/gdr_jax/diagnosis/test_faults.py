import jax
import numpy as np
import pytest

from gdr_jax import KERNEL
from gdr_jax.definition import Problem
from gdr_jax.diagnosis.cases import random_inputs
from gdr_jax.diagnosis.faults import FAULTS
from gdr_jax.exact import STAGES, reference
from gdr_jax.exact.plan import VECTOR_ONLY
from gdr_jax.tiling.tiles import Tiling
from npu_model.numerics import FLOAT32
from tests.gdr_jax.exact.measures import dumped_stages
from tests.gdr_jax.goldens import load_golden
from tests.npu_model.numerics.bits import assert_same_bits

DUMPS = {
    "cast_in_place": "bug_cast",
    "scratch_overflow": "bug_scratch",
    "row_overrun": "bug_row_overrun",
    "stale_upper": "bug_stale_upper",
}
OF_CALLS = [name for name in FAULTS if name not in DUMPS]
INPUTS = random_inputs(Problem((70, 3), 2, 4, 4, 4)) | {"scale": 0.3}
QUICK = {"variant": VECTOR_ONLY, "arithmetic": FLOAT32}


def first_difference(wrong, right):
    return next(name for name in STAGES if not np.array_equal(wrong[name], right[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", DUMPS)
def test_a_kernel_fault_equals_the_dump_of_the_faulty_kernel(name):
    inputs, arrays = load_golden(DUMPS[name])
    wrong = KERNEL.run_stages(**inputs, fault=name)
    assert_same_bits([wrong["out"], wrong["final_state"]], [arrays["out"], arrays["final_state"]])
    assert_same_bits(*dumped_stages(wrong, arrays))


@pytest.mark.slow
@pytest.mark.parametrize("name", DUMPS)
def test_a_kernel_fault_starts_at_its_stage(name):
    inputs, _ = load_golden(DUMPS[name])
    wrong, right = KERNEL.run_stages(**inputs, fault=name), KERNEL.run_stages(**inputs)
    assert first_difference(wrong, right) == FAULTS[name].stage


@pytest.mark.slow
@pytest.mark.parametrize("name", DUMPS)
def test_a_kernel_fault_leaves_other_shapes_alone(name):
    inputs = random_inputs(Problem((128,), 1, 2, 80, 32))
    wrong = FAULTS[name].outputs(inputs)
    assert_same_bits((wrong["out"], wrong["final_state"]), reference(**inputs))


@pytest.mark.slow
def test_stale_data_comes_from_the_same_core_and_v_tile():
    inputs = random_inputs(Problem((64,), 1, 1, 144, 120))
    right = np.asarray(reference(**inputs)[0])
    own, shared = (
        np.asarray(FAULTS["stale_upper"].outputs(inputs, tiling=Tiling(144, 96, cores))["out"])
        for cores in (2, 1)
    )
    assert_same_bits([own, shared[..., :96]], [right, right[..., :96]])
    assert (shared[32:, :, 96:] != right[32:, :, 96:]).mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_CALLS)
def test_a_calling_fault_starts_at_its_stage(name):
    wrong = KERNEL.run_stages(**INPUTS, **QUICK, fault=FAULTS[name])
    assert first_difference(wrong, KERNEL.run_stages(**INPUTS, **QUICK)) == FAULTS[name].stage


def wrong_arguments(x):
    pieces = np.split(x["g"], [64, 70])
    return {
        "initial_state_transposed": {"initial_state": x["initial_state"].swapaxes(2, 3)},
        "initial_state_ignored": {"initial_state": np.zeros_like(x["initial_state"])},
        "scale_omitted": {"scale": 1.0},
        "scale_assumed": {"scale": 0.5},
        "scale_twice": {"query": np.float16(x["query"] * np.float32(0.3))},
        "heads_tiled": {name: x[name][:, [0, 1, 0, 1]] for name in ("query", "key")},
        "g_summed": {"g": np.concatenate([np.add.accumulate(piece) for piece in pieces])},
        "g_negated": {"g": -x["g"]},
        "g_ignored": {"g": None},
        "g_and_beta_swapped": {"g": np.float32(x["beta"]), "beta": np.float16(x["g"])},
    }


@pytest.mark.parametrize("name", wrong_arguments(INPUTS))
def test_a_calling_fault_equals_the_wrong_call(name):
    direct = KERNEL.run_stages(**INPUTS | wrong_arguments(INPUTS)[name], **QUICK)
    assert_same_bits(KERNEL.run_stages(**INPUTS, **QUICK, fault=name), direct)


def test_other_libraries_defaults_are_their_scale_and_their_states():
    both = KERNEL.run_stages(**INPUTS, **QUICK, fault="other_libraries_defaults")
    assert_same_bits(
        both, KERNEL.run_stages(**INPUTS | {"scale": 0.5}, **QUICK, fault="state_transposed")
    )


def test_offsets_taken_as_lengths_take_the_paths_of_those_lengths():
    # No true chunk is scanned, but the 16 tokens that the offset 16 makes of the third are.
    inputs = random_inputs(Problem((7, 9, 7), 1, 1, 4, 4))
    wrong = KERNEL.run_stages(
        **inputs, names="out", fault="offsets_for_lengths", arithmetic=FLOAT32
    )
    states = np.concatenate([inputs["initial_state"], inputs["initial_state"][:1]])
    direct = inputs | {"actual_seq_lengths": [0, 7, 16, 0], "initial_state": states}
    assert_same_bits(wrong, KERNEL.run_stages(**direct, names="out", arithmetic=FLOAT32))


def test_a_fault_gives_its_outputs_by_name():
    inputs = random_inputs(Problem((9,), 1, 1, 4, 4))
    out, state = jax.device_get(reference(**inputs))
    wrong = FAULTS["final_state_transposed"].outputs(inputs)
    assert_same_bits(wrong, {"out": out, "final_state": state.swapaxes(2, 3)})


@pytest.mark.parametrize("name", FAULTS)
def test_every_fault_takes_a_problem_without_tokens(name):
    wrong = FAULTS[name].outputs(random_inputs(Problem((0,), 1, 2, 4, 3)))
    assert_same_bits(wrong["final_state"], np.zeros((1, 2, 3, 4), np.float16))
