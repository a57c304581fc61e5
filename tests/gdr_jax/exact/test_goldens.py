"""The reference against the kernel's own source run on a CPU, bit for bit."""

import functools

import chex
import jax
import numpy as np
import pytest

from gdr_jax import KERNEL
from gdr_jax.definition import problem_of
from gdr_jax.exact import chunks, reference
from gdr_jax.tiling.host import default_tiling
from npu_model.numerics import Arithmetic
from tests.gdr_jax.exact import transcript
from tests.gdr_jax.exact.measures import arrays_and_lengths, dumped_stages
from tests.gdr_jax.goldens import GOLDEN_CASES, IN_TESTS_DATA, load_golden, slow_unless
from tests.npu_model.numerics.bits import assert_same_bits

OUTPUTS = ("out", "final_state", "state_f32")
QUICK = ("tail_dk96", "strong_dk128")


def expected_outputs(arrays, rule):
    return {name: arrays[f"{name}_serial" if rule == "serial" else name] for name in OUTPUTS}


def assert_equals_golden(results, inputs, arrays, rule="step16"):
    assert_same_bits({name: results[name] for name in OUTPUTS}, expected_outputs(arrays, rule))
    sums = zip(np.asarray(results["G"]), chunks(inputs["actual_seq_lengths"]), strict=True)
    assert_same_bits(np.concatenate([g.T[: chunk.rows] for g, chunk in sums]), arrays["G"])
    if rule == "step16":
        assert_same_bits(*dumped_stages(results, arrays))


@pytest.mark.parametrize("name", slow_unless(QUICK))
def test_outputs_and_stages_equal_the_goldens(name):
    inputs, arrays = load_golden(name)
    assert_equals_golden(KERNEL.run_stages(**inputs), inputs, arrays)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rule"), [*((name, "serial") for name in GOLDEN_CASES), ("stages_dk128", "step16")]
)
def test_jit_of_vmap_equals_the_goldens_with_x64_on(name, rule):
    inputs, arrays = load_golden(name)
    traced, lengths = arrays_and_lengths(inputs)
    run = functools.partial(
        KERNEL.run_stages, actual_seq_lengths=lengths, arithmetic=Arithmetic(mmad=rule)
    )
    with jax.enable_x64(True):
        batch = jax.jit(jax.vmap(run))(**jax.tree.map(lambda x: np.stack([0 * x, x]), traced))
    assert_equals_golden({key: np.asarray(x)[1] for key, x in batch.items()}, inputs, arrays, rule)


@pytest.mark.slow
def test_inputs_closed_over_as_constants_equal_the_goldens():
    inputs, arrays = load_golden("strong_dk128")
    assert_equals_golden(jax.jit(lambda: KERNEL.run_stages(**inputs))(), inputs, arrays)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_reference_equals_the_serial_golden(self):
        inputs, arrays = load_golden("no_g_dk63")
        traced, lengths = arrays_and_lengths(inputs)
        serial = Arithmetic(mmad="serial")
        run = self.variant(lambda x: reference(**x, actual_seq_lengths=lengths, arithmetic=serial))
        assert_same_bits(run(traced), (arrays["out_serial"], arrays["final_state_serial"]))


@pytest.mark.parametrize(
    "name", slow_unless(IN_TESTS_DATA, [n for n in GOLDEN_CASES if n != "strong_dk128"])
)
def test_the_numpy_transcript_equals_the_goldens(name):
    inputs, arrays = load_golden(name)
    tiling = default_tiling(problem_of(inputs))
    results = transcript.kernel(inputs, tiling.align_k, tiling.v_step)
    assert_same_bits(results, {key: arrays[key] for key in results})
