"""Every token's state, narrow caches, the results that are the same bits, and export."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gdr_jax.fast import chunk_gated_delta_rule, recurrent_gated_delta_rule
from tests.gdr_jax import oracle
from tests.gdr_jax.fast.cases import (
    arguments,
    assert_close,
    both_calls,
    by_channel,
    compiled,
    random_case,
)

slow = pytest.mark.slow
PER_TOKEN = ("q", "k", "v", "g", "beta")
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the manual's claim")
both_decays = pytest.mark.parametrize(
    "decay", [pytest.param(dict, id="scalar"), pytest.param(by_channel, id="channel", marks=slow)]
)


def tokens_of(inputs, part):
    return {
        name: x[:, part] if name in (*PER_TOKEN, "segment_ids") else x for name, x in inputs.items()
    }


def in_pieces(rule, inputs, cuts, **options):
    """The joined outputs, and the state after each piece."""
    outputs, states = [], [inputs["initial_state"]]
    run = jax.jit(functools.partial(rule, **options, output_final_state=True))
    for part in map(slice, [0, *cuts], [*cuts, None]):
        piece = tokens_of(inputs, part) | {"initial_state": states[-1]}
        out, state = run(**piece)
        outputs.append(out)
        states.append(state)
    return np.concatenate(outputs, 1), np.stack(states[1:], 1)


def test_every_tokens_state_restarts_with_a_document_and_waits_through_padding():
    inputs = arguments(random_case(length=6))
    inputs["segment_ids"] = np.int32([[0, 1, 1, 0, 2, 2], [1, 2, 3, 3, 0, 0]])
    turned = inputs | {"initial_state": inputs["initial_state"].mT}
    _, states = recurrent_gated_delta_rule(**turned, output_all_states=True, state_v_first=True)
    for t in range(6):
        expected = oracle.gated_delta_rule(**tokens_of(inputs, slice(t + 1)))
        assert_close({"final_state": np.asarray(states)[:, t].mT}, expected)


def test_every_tokens_state_is_its_own_sequences():
    inputs = arguments(by_channel(random_case(rows=1, length=6, states=3)))
    offsets = np.int32([0, 2, 2, 5])
    _, states = recurrent_gated_delta_rule(**inputs, cu_seqlens=offsets, output_all_states=True)
    for t, sequence in enumerate([0, 0, 2, 2, 2, 2]):
        expected = oracle.gated_delta_rule(**inputs, cu_seqlens=np.minimum(offsets, t + 1))
        assert_close({"state": states[0, t]}, {"state": expected["final_state"][sequence]})


def test_without_tokens_there_are_no_states():
    inputs = arguments(random_case(length=0))
    assert recurrent_gated_delta_rule(**inputs, output_all_states=True)[1].shape == (
        2,
        0,
        4,
        24,
        20,
    )


@pytest.mark.parametrize(
    ("rule", "which"),
    [
        (chunk_gated_delta_rule, "output_final_state"),
        (recurrent_gated_delta_rule, "output_final_state"),
        pytest.param(recurrent_gated_delta_rule, "output_all_states", marks=slow),
    ],
)
def test_a_narrow_state_is_rounded_once_on_its_way_out(rule, which):
    inputs = arguments(random_case()) | {which: True}
    inputs["initial_state"] = inputs["initial_state"].astype(jnp.bfloat16)
    (out, state), wide = rule(**inputs, state_dtype=jnp.bfloat16), rule(**inputs)
    assert (state.dtype, wide[1].dtype) == (jnp.bfloat16, np.float32)
    np.testing.assert_array_equal(out, wide[0])
    np.testing.assert_array_equal(state, wide[1].astype(jnp.bfloat16))


@on_a_cpu
@both_decays
def test_checking_a_draft_gives_the_bits_of_decoding_it(decay):
    # With 15 heads in all, a norm taken over the whole call would sum in another order.
    inputs = arguments(decay(random_case(rows=5, length=8, heads=3, value_heads=3)))
    flags = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    flags |= {"use_gate_in_kernel": True, "A_log": np.float32([-2, 0, 1])}
    at_once = jax.jit(lambda x: recurrent_gated_delta_rule(**x, **flags, output_all_states=True))(
        inputs
    )
    one_by_one = in_pieces(recurrent_gated_delta_rule, inputs, range(1, 8), **flags)
    jax.tree.map(np.testing.assert_array_equal, at_once, one_by_one)


@slow
@on_a_cpu
@both_decays
def test_a_prefill_cut_at_whole_chunks_gives_the_bits_of_one_call(decay):
    inputs, flags = arguments(decay(random_case())), {"use_qk_l2norm_in_kernel": True}
    out, state = chunk_gated_delta_rule(**inputs, **flags, output_final_state=True)
    joined, states = in_pieces(chunk_gated_delta_rule, inputs, [24, 48], **flags)
    np.testing.assert_array_equal(joined, out)
    np.testing.assert_array_equal(states[:, -1], state)


@both_calls
def test_what_the_other_rows_hold_changes_no_bit(rule):
    case, other = random_case(), random_case(seed=1, decay="strong")
    mixed = {name: np.stack([x[0], other[name][1]]) if x.ndim else x for name, x in case.items()}
    before, after = (compiled(rule)(x) for x in (case, mixed))
    for name in ("o", "final_state", *PER_TOKEN):
        np.testing.assert_array_equal(before[name][0], after[name][0])


@slow
@on_a_cpu
@both_decays
@pytest.mark.parametrize(
    ("rule", "length", "heads"),
    [(chunk_gated_delta_rule, 20, 16), (recurrent_gated_delta_rule, 1, 32)],
)
def test_at_model_sizes_the_batch_size_changes_no_bit(rule, length, heads, decay):
    sizes = {"heads": 16, "value_heads": heads, "key_dim": 128, "value_dim": 128}
    inputs = arguments(decay(random_case(rows=5, length=length, **sizes))) | {"scale": None}
    run = functools.partial(rule, use_qk_l2norm_in_kernel=True, output_final_state=True)
    alone = run(**jax.tree.map(lambda x: x[4:], inputs))
    for one, five in zip(alone, run(**inputs), strict=True):
        np.testing.assert_array_equal(one, five[4:])


def exported(function, case, rows="b", states="b"):
    """For any batch and length, on any platform."""
    axes = dict.fromkeys(case, f"{rows}, t, ...") | {"scale": "", "cu_seqlens": "n + 1"}
    axes |= dict.fromkeys(("initial_state", "d_state"), f"{states}, ...")
    specs = jax.export.symbolic_args_specs(case, {name: axes[name] for name in case})
    return jax.export.export(jax.jit(function), platforms=["cpu", "cuda", "tpu"])(specs).call


@pytest.mark.parametrize(
    "rule", [pytest.param(chunk_gated_delta_rule, marks=slow), recurrent_gated_delta_rule]
)
def test_one_exported_program_takes_any_batch_and_length(rule):
    cases = [arguments(random_case(rows=rows, length=n)) for rows, n in ((1, 3), (3, 150))]
    run = exported(lambda x: rule(**x, output_final_state=True), cases[0])
    for case in cases:
        out, state = run(case)
        assert_close({"o": out, "final_state": state}, oracle.gated_delta_rule(**case))


@slow
@pytest.mark.parametrize("packing", ["segment_ids", "cu_seqlens"])
def test_gradients_export_with_symbolic_sizes_and_packing(packing):
    if packing == "segment_ids":
        ids = np.int32([[1] * 50 + [0] * 3 + [2] * 24, [1] * 77])
        case, axes = by_channel(random_case()) | {packing: ids}, {}
    else:
        case = random_case(rows=1, states=3) | {packing: np.int32([0, 5, 5, 70])}
        axes = {"rows": "1", "states": "n"}
    run = exported(compiled(chunk_gated_delta_rule), case, **axes)
    assert_close(run(case), oracle.gated_delta_rule(**case))
