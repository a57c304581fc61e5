"""Every way of walking over a call gives the same answer, and the CPU's stays small."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gdr_jax.fast import chunk_gated_delta_rule
from gdr_jax.fast.chunked import ACCELERATOR
from gdr_jax.fast.passes import Method, Operands, backward_pass, forward_pass
from gdr_jax.fast.schedule import Schedule, plan_windows
from gdr_jax.fast.tokens import Tokens
from tests.gdr_jax import oracle
from tests.gdr_jax.fast.cases import assert_close, compiled, random_case

ONE_KEY_HEAD = Schedule(chunk_size=16, tile_state_bytes=1)


@functools.partial(jax.jit, static_argnames="schedule")
def run_passes(case, schedule):
    tokens = Tokens(*(case[name] for name in Tokens._fields))
    operands = Operands(tokens, case["scale"], case["initial_state"], None, case.get("cu_seqlens"))
    method = Method(l2_norm=False, precision=jax.lax.Precision.HIGHEST)
    out, state = forward_pass(operands, method, schedule)
    d = backward_pass(operands, case["d_out"], case["d_state"], method, schedule)
    return {"o": out, "final_state": state, "initial_state": d.states, **d.tokens._asdict()}


@pytest.mark.parametrize("schedule", [ACCELERATOR, ONE_KEY_HEAD], ids=["accelerator", "tiles"])
@pytest.mark.parametrize("offsets", [None, pytest.param([0, 70, 70, 75], marks=pytest.mark.slow)])
def test_schedules_match_the_recurrence(schedule, offsets):
    case = random_case(correlation=0.9, decay="none")
    if offsets:
        case = random_case(rows=1, states=3) | {"cu_seqlens": np.int32(offsets)}
    assert_close(run_passes(case, schedule), oracle.gated_delta_rule(**case))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_get_their_own_schedule(platform):
    exported = jax.export.export(compiled(chunk_gated_delta_rule), platforms=[platform])
    program = exported(random_case()).mlir_module()
    assert "2x4x64x64xf32" in program  # all rows and heads of a 64-token chunk at once
    assert "x8x8xf32" not in program


@settings(deadline=None, max_examples=100)
@given(st.lists(st.integers(0, 30), min_size=4, max_size=4).map(sorted))
def test_windows_own_each_token_once_and_in_order(ends):
    offsets = np.int32([0, *ends])
    start, owned, sequence = map(
        np.asarray, jax.jit(plan_windows, static_argnums=(0, 1))(30, 4, offsets)
    )
    assert ((start >= 0) & (start + 4 <= 30)).all()
    assert (start[:, None] + np.arange(4))[owned].tolist() == list(range(ends[-1]))
    np.testing.assert_array_equal(
        sequence.repeat(owned.sum(1)), np.arange(4).repeat(np.diff(offsets))
    )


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
