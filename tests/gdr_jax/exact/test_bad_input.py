import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gdr_jax import KERNEL
from gdr_jax.definition import Problem, problem_of
from gdr_jax.diagnosis.cases import random_inputs
from gdr_jax.exact.plan import Variant
from gdr_jax.tiling.tiles import Tiling

PROBLEM = Problem((4, 6), 2, 4, 70, 3)
GOOD = random_inputs(PROBLEM)


def zeros(*shape):
    return np.zeros(shape, np.float16)


BAD = {
    "batched": ({"query": zeros(1, 10, 2, 70)}, ValueError, "pack the batch along T"),
    "rank": ({"beta": zeros(10)}, ValueError, r"beta must be \[T, Hv\]; got shape \(10,\)"),
    "key-shape": ({"key": zeros(10, 1, 70)}, ValueError, r"key must be .* = \(10, 2, 70\)"),
    "g-shape": ({"g": np.zeros((4, 10))}, ValueError, r"g must be \[T, Hv\] = \(10, 4\)"),
    "heads": (dict.fromkeys(["query", "key"], zeros(10, 3, 70)), ValueError, "multiple of key_"),
    "integers": ({"value": np.zeros((10, 4, 3), int)}, TypeError, "value must be float16 or wider"),
    "bf16": ({"key": GOOD["key"].astype(jnp.bfloat16)}, TypeError, "310P kernel has no bfloat16"),
    "g-fp16": ({"g": zeros(10, 4)}, TypeError, "g must be float32 or wider"),
    "text": ({"query": "q.npy"}, TypeError, "query must hold real numbers"),
    "no-state": ({"initial_state": None}, ValueError, "pass zeros of shape"),
    "transposed": ({"initial_state": zeros(2, 4, 70, 3)}, ValueError, "looks transposed"),
    "one-state": ({"initial_state": zeros(1, 4, 3, 70)}, ValueError, "one state for each"),
    "sum": ({"actual_seq_lengths": [4, 5]}, ValueError, "10 tokens of query; got a sum of 9$"),
    "offsets": ({"actual_seq_lengths": [0, 4, 10]}, ValueError, "look like offsets"),
    "negative": ({"actual_seq_lengths": [11, -1]}, ValueError, "must not be negative"),
    "fractions": ({"actual_seq_lengths": [4.0, 6.0]}, TypeError, "must hold integers"),
    "one-length": ({"actual_seq_lengths": 10}, ValueError, r"such as \[10\]"),
    "no-scale": ({"scale": None}, TypeError, "scale must be a number"),
    "scales": ({"scale": [1.0, 2.0]}, ValueError, "single number"),
    "too-wide": (random_inputs(Problem((1,), 1, 1, 512, 1)), ValueError, "key_dim of at most"),
    "tiling": ({"tiling": Tiling(64, 64)}, ValueError, "align_k must be at least"),
    "variant": ({"variant": "vector"}, TypeError, "gdr_jax.Variant"),
    "arithmetic": ({"arithmetic": "exact"}, TypeError, "such as EXACT"),
    "names": ({"names": ["U"]}, ValueError, "one of beta, G, Kb"),
    "given-name": ({"given": {"out": zeros(1)}}, ValueError, "each key of given"),
    "given-shape": ({"given": {"T": zeros(6, 6)}}, ValueError, r"= \(2, 4, 64, 64\)"),
    "fault": ({"fault": "typo"}, ValueError, "fault must be one of cast_in_place"),
}


@pytest.mark.parametrize(("change", "error", "message"), BAD.values(), ids=BAD)
def test_bad_input_gets_one_line_that_says_what_to_change(change, error, message):
    with pytest.raises(error, match=message) as raised:
        KERNEL.run_stages(**GOOD | change)
    assert "\n" not in str(raised.value)


def test_traced_lengths_are_refused():
    with pytest.raises(TypeError, match="actual_seq_lengths must be static"):
        jax.jit(KERNEL.run_stages)(**GOOD)


@pytest.mark.parametrize("kind", [list, tuple, np.array, jnp.array])
def test_concrete_lengths_of_any_kind_are_read_under_jit(kind):
    lengths, found = kind([4, 6]), []
    jax.eval_shape(lambda x: found.append(problem_of(x | {"actual_seq_lengths": lengths})), GOOD)
    assert found == [PROBLEM]


def test_bad_variants_and_case_options_are_refused():
    with pytest.raises(ValueError, match="inverse must be one of auto, blocked, rows"):
        Variant(inverse="doubling")
    assert Variant(state_type="bf16") == Variant(state_type="bfloat16")
    with pytest.raises(ValueError, match="format must be one of"):
        Variant(state_type="int16")
    with pytest.raises(TypeError, match="split must be True or False"):
        Variant(split="no")
    with pytest.raises(ValueError, match="key_correlation must be from 0 to 1"):
        random_inputs(PROBLEM, key_correlation=2)
    with pytest.raises(ValueError, match="decay must be a rate of at least 0"):
        random_inputs(PROBLEM, decay=-1)
