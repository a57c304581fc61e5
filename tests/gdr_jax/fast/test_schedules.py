"""Every way in which a CPU walks over a call gives the same answer, in little memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gdr_jax.fast import chunk_gated_delta_rule, chunked
from gdr_jax.fast.schedule import choose_span_length, plan_windows
from tests.gdr_jax import oracle
from tests.gdr_jax.fast.cases import (
    assert_close,
    compiled,
    long_case,
    outputs_and_gradients,
)

slow = pytest.mark.slow


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["cu_seqlens", None, "segment_ids"])
def test_many_tiles_and_spans_match_the_recurrence(packing, monkeypatch):
    monkeypatch.setattr(chunked, "CPU_TILE_STATE_BYTES", (2**13, 1))
    case = long_case(packing)
    # Not `compiled`, and at a size of its own: nothing else may see this program.
    results = jax.jit(functools.partial(outputs_and_gradients, chunk_gated_delta_rule))(case)
    assert_close(results, oracle.gated_delta_rule(**case))


@pytest.mark.parametrize("chunk_size", [1, 7, 16, 64, 500])
def test_spans_are_whole_chunks_and_waste_few(chunk_size):
    for length in range(321, 5000, 37):
        span = choose_span_length(length, chunk_size)
        assert span % chunk_size == 0
        assert -length % span < max(0.1 * length, 2 * chunk_size)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.integers(0, 30), min_size=4, max_size=4).map(sorted))
def test_windows_own_each_token_once_and_in_order(ends):
    offsets = np.int32([0, *ends])
    start, owned, sequence, opens = map(
        np.asarray, jax.jit(plan_windows, static_argnums=(0, 1))(30, 4, offsets)
    )
    assert ((start >= 0) & (start + 4 <= 30)).all()
    assert (start[:, None] + np.arange(4))[owned].tolist() == list(range(ends[-1]))
    np.testing.assert_array_equal(
        sequence.repeat(owned.sum(1)), np.arange(4).repeat(np.diff(offsets))
    )
    used = owned.any(1)
    assert opens[used].tolist() == (np.diff(sequence[used], prepend=-1) > 0).tolist()


@pytest.mark.parametrize(
    ("length", "packing"),
    [
        (2048, None),
        pytest.param(2043, "segment_ids", marks=pytest.mark.slow),
        pytest.param(2048, "cu_seqlens", marks=pytest.mark.slow),
    ],
)
def test_training_at_model_size_needs_at_most_32_mib_of_temporaries(length, packing):
    if jax.default_backend() != "cpu":
        pytest.skip("the limit is the CPU schedule's")
    wide, narrow = (1, length, 16, 128), (1, length, 16)
    state = (3 if packing == "cu_seqlens" else 1, 16, 128, 128)
    shapes = dict.fromkeys(("q", "k", "v", "d_out"), wide) | dict.fromkeys(("g", "beta"), narrow)
    shapes |= {"initial_state": state, "d_state": state, "scale": ()}
    case = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    if packing:
        case[packing] = jax.ShapeDtypeStruct((4,) if state[0] == 3 else (1, length), jnp.int32)
    memory = compiled(chunk_gated_delta_rule).lower(case).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 32 * 2**20
