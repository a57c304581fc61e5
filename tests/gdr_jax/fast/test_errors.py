"""Bad arguments get one line that names the argument, what was expected and what came."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gdr_jax.fast import chunk_gated_delta_rule, recurrent_gated_delta_rule
from tests.gdr_jax.fast.cases import both_calls


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def inputs(rows=1):
    keys, gates = zeros(rows, 6, 2, 3), zeros(rows, 6, 4)
    return {"q": keys, "k": keys, "v": zeros(rows, 6, 4, 5), "g": gates, "beta": gates}


GATE = {"use_gate_in_kernel": True, "A_log": zeros(4)}
BAD_VALUES = [
    ({"g": zeros(1, 6, 4, 5)}, "g must have shape [B=1, T=6, Hv=4, Dk=3]; got [1, 6, 4, 5]"),
    ({"use_gate_in_kernel": True}, "use_gate_in_kernel=True needs A_log; got None"),
    (GATE | {"g": None}, "use_gate_in_kernel=True needs g; got None"),
    (GATE | {"A_log": zeros(2)}, "A_log must have shape [Hv=4]; got [2]"),
    (GATE | {"dt_bias": zeros(4, 3)}, "dt_bias must have shape [Hv=4]; got [4, 3]"),
    (GATE | {"g": zeros(1, 6, 4, 3), "dt_bias": zeros(4)}, "dt_bias must have shape [Hv*Dk=12]"),
    (GATE | {"g": zeros(1, 6, 4, 3), "dt_bias": zeros(3, 4)}, "shape [Hv=4, Dk=3]; got [3, 4]"),
    ({"A_log": zeros(4)}, "A_log needs use_gate_in_kernel=True"),
    ({"dt_bias": zeros(4)}, "dt_bias needs use_gate_in_kernel=True"),
    ({"allow_neg_eigval": True}, "allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True"),
    ({"q": zeros(6, 2, 3)}, "q must have shape [B, T, H, Dk]; got [6, 2, 3]"),
    ({"k": zeros(1, 6, 2, 4)}, "k must have shape [B=1, T=6, H=2, Dk=3]; got [1, 6, 2, 4]"),
    ({"v": zeros(1, 4, 6, 5)}, "v must have shape [B=1, T=6, Hv, Dv]; got [1, 4, 6, 5]"),
    ({"v": zeros(1, 6, 3, 5)}, "v must have a multiple of q's and k's 2 heads; got 3"),
    ({"v": zeros(1, 6, 0, 5)}, "v must have at least one head"),
    ({"g": zeros(1, 6, 2)}, "g must have shape [B=1, T=6, Hv=4]; got [1, 6, 2]"),
    ({"beta": zeros(1, 6, 4, 1)}, "beta must have shape [B=1, T=6, Hv=4]; got [1, 6, 4, 1]"),
    ({"scale": zeros(2)}, "scale must be a scalar; got shape [2]"),
    ({"initial_state": zeros(1, 4, 5, 3)}, "=False) must have shape [B=1, Hv=4, Dk=3, Dv=5]"),
    ({"initial_state": zeros(1, 4, 3, 5), "state_v_first": True}, "[B=1, Hv=4, Dv=5, Dk=3]"),
    ({"initial_state": zeros(1, 4, 3, 5), "cu_seqlens": [0, 2, 6]}, "shape [N=2, Hv=4, Dk=3"),
    ({"segment_ids": [1] * 6}, "segment_ids must have shape [B=1, T=6]; got [6]"),
    ({"segment_ids": [[1] * 6], "cu_seqlens": [0, 6]}, "cu_seqlens and segment_ids; got both"),
    (inputs(rows=2) | {"cu_seqlens": [0, 6]}, "cu_seqlens needs B=1; got B=2"),
    ({"cu_seqlens": [[0, 6]]}, "cu_seqlens must have shape [N+1], N >= 1; got [1, 2]"),
    ({"cu_seqlens": [6]}, "cu_seqlens must have shape [N+1], N >= 1; got [1]"),
    ({"cu_seqlens": [2, 4]}, "cu_seqlens must start at 0 (it holds offsets, not lengths); got 2"),
    ({"cu_seqlens": np.uint8([0, 4, 2])}, "must not decrease (it holds offsets, not lengths)"),
    ({"cu_seqlens": [0, 4, 7]}, "cu_seqlens must end at T=6 or before; got 7"),
    ({"precision": "exact"}, "precision must be one of default, high, highest"),
]
BAD_TYPES = [
    ({"q": zeros(1, 6, 2, 3, dtype=np.int32)}, "q must have type float32, bfloat16, float16"),
    (
        {"state_dtype": "int8"},
        "state_dtype must be one of float32, bfloat16, float16, float64; got",
    ),
    ({"state_dtype": "half-ish"}, "float64; got 'half-ish'"),
    ({"use_gate_in_kernel": "yes"}, "use_gate_in_kernel must be True or False"),
    (GATE | {"A_log": 0.0}, "A_log must be a JAX or NumPy array; got float"),
    ({"beta": None}, "beta must be a JAX or NumPy array; got NoneType"),
    ({"g": -0.1}, "g must be a JAX or NumPy array; got float"),
    ({"scale": "1"}, "scale must be a real number or None; got str"),
    ({"initial_state": zeros(1, 4, 3, 5, dtype=int)}, "initial_state must have type float32"),
    ({"segment_ids": zeros(1, 6)}, "segment_ids must hold integers; got float32"),
    ({"segment_ids": [[1, 1], [1]]}, "segment_ids must be an array of integers"),
    ({"cu_seqlens": [0.0, 6.0]}, "cu_seqlens must hold integers; got float64"),
    ({"output_final_state": "yes"}, "output_final_state must be True or False"),
]


@both_calls
@pytest.mark.parametrize(
    ("error", "change", "message"),
    [(ValueError, *bad) for bad in BAD_VALUES] + [(TypeError, *bad) for bad in BAD_TYPES],
)
def test_bad_arguments_are_named_in_one_line(rule, error, change, message):
    with pytest.raises(error) as raised:
        rule(**inputs() | change)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("size", "error"), [(0, ValueError), (-8, ValueError), (16.0, TypeError), (True, TypeError)]
)
def test_bad_chunk_sizes_are_refused(size, error):
    with pytest.raises(error, match=f"chunk_size must be .*; got {size}"):
        chunk_gated_delta_rule(**inputs(), chunk_size=size)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [(None, "needs cu_seqlens"), ([0, 3, 6], r"must equal cu_seqlens; got \[0, 2, 6\] and \[0, 3")],
)
def test_the_host_copy_of_the_offsets_must_be_a_copy(offsets, message):
    with pytest.raises(ValueError, match=f"cu_seqlens_cpu {message}"):
        chunk_gated_delta_rule(**inputs(), cu_seqlens=offsets, cu_seqlens_cpu=[0, 2, 6])


@pytest.mark.parametrize("implementation", ["pallas_gpu", "pallas_tpu"])
def test_the_kernels_refuse_per_channel_decay_and_symbolic_sizes(implementation):
    run = jax.jit(lambda x: chunk_gated_delta_rule(**x, implementation=implementation))
    with pytest.raises(ValueError, match=f"{implementation}.*got per-channel decay"):
        run(inputs() | {"g": zeros(1, 6, 4, 3)})
    with pytest.raises(ValueError, match=f"{implementation}.*got a symbolic B or T"):
        jax.export.export(run)(jax.export.symbolic_args_specs(inputs(), "b, ..."))


def test_a_sequence_axis_needs_a_shard_map():
    with pytest.raises(ValueError, match=r"enclosing jax.shard_map \(there is none\); got 't'"):
        chunk_gated_delta_rule(**inputs(), sequence_axis="t")


def test_the_recurrent_call_takes_g_and_beta_only_by_name():
    with pytest.raises(TypeError, match="positional"):
        recurrent_gated_delta_rule(*inputs().values())


@both_calls
def test_offsets_known_when_tracing_are_checked_under_jit(rule):
    offsets = jnp.array([0, 9])
    with pytest.raises(ValueError, match="cu_seqlens must end at T=6"):
        jax.jit(lambda x: rule(**x, cu_seqlens=offsets))(inputs())
