"""Shapes and data that no golden has, against the NumPy transcript, bit for bit."""

import jax
import numpy as np
import pytest

from gdr_jax import KERNEL
from gdr_jax.definition import Problem
from gdr_jax.diagnosis.cases import random_inputs
from gdr_jax.exact.plan import VECTOR_ONLY, Variant
from gdr_jax.tiling.host import default_tiling
from gdr_jax.tiling.tiles import Tiling
from tests.gdr_jax.exact import transcript
from tests.gdr_jax.exact.measures import arrays_and_lengths
from tests.npu_model.numerics.bits import assert_same_bits

NAMES = ("out", "state_f32")


def with_signed_zeros(inputs):
    """Zeros of both signs, scattered and in whole rows and columns."""
    rng, changed = np.random.default_rng(0), dict(inputs)
    for name in inputs.keys() - {"scale", "actual_seq_lengths"}:
        x = inputs[name]
        keep = (rng.random(x.shape) > 0.2) & (rng.random(x.shape[-1]) > 0.2)
        keep &= rng.random((*x.shape[:-1], 1)) > 0.2
        changed[name] = x * keep
    return changed


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("problem", "tiling", "variant"),
    [
        pytest.param(Problem((65, 0, 72, 2), 1, 1, 136, 100), None, Variant(), id="wide-blocked"),
        slow(Problem((1, 64, 63, 8, 130), 1, 3, 100, 20), None, Variant(), id="many-tails"),
        slow(Problem((72,), 9, 72, 16, 8), None, Variant(), id="too-many-heads-to-scan"),
        slow(Problem((70,), 1, 2, 128, 40), Tiling(128, 32), Variant(), id="narrow-tiles"),
        slow(Problem((128,), 1, 2, 40, 40), Tiling(96, 96), Variant(), id="wider-bucket"),
        slow(Problem((136,), 1, 1, 80, 80), None, VECTOR_ONLY, id="first-revision"),
        slow(Problem((67,), 1, 1, 1, 1, has_g=False), None, Variant(), id="scalar"),
    ],
)
def test_reference_equals_the_transcript(problem, tiling, variant):
    plain, used = random_inputs(problem, decay=0.1), tiling or default_tiling(problem)
    for inputs in (plain, with_signed_zeros(plain)):
        expected = transcript.kernel(
            inputs, used.align_k, used.v_step, vector_only=variant == VECTOR_ONLY
        )
        assert_same_bits(
            KERNEL.run_stages(**inputs, tiling=tiling, variant=variant, names=NAMES), expected
        )


def test_vmap_keeps_the_bits():
    cases = [random_inputs(Problem((128,), 1, 1, 16, 16), seed=seed) for seed in (0, 1)]
    batch = jax.tree.map(lambda *xs: np.stack(xs), *(arrays_and_lengths(x)[0] for x in cases))
    results = jax.vmap(lambda x: KERNEL.run_stages(**x, actual_seq_lengths=[128], names=NAMES))(
        batch
    )
    expected = [transcript.kernel(inputs, 64, 64) for inputs in cases]
    assert_same_bits(results, jax.tree.map(lambda *xs: np.stack(xs), *expected))


def test_the_program_does_not_grow_with_tokens_sequences_or_tail_lengths():
    def equations(lengths):
        inputs = random_inputs(Problem(lengths, 1, 1, 16, 16))
        return str(jax.make_jaxpr(lambda: KERNEL.run_stages(**inputs))()).count(" = ")

    assert equations((*range(1, 64), 4096)) == equations((130, 7))
