"""Documents, padding and what may not cross between them."""

import chex
import jax
import numpy as np
import pytest

from gdr_jax.fast import chunk_gated_delta_rule, recurrent_gated_delta_rule
from tests.gdr_jax import oracle
from tests.gdr_jax.fast.cases import (
    arguments,
    assert_close,
    assert_matches_oracle,
    both_calls,
    compiled,
    random_case,
)
from tests.gdr_jax.settings import unusual_settings

PER_TOKEN = ("q", "k", "v", "g", "beta")


def runs(*pairs):
    """A row of 77 ids from (id, count) pairs, padded on the right."""
    ids = np.repeat(*zip(*pairs, strict=True))
    return np.pad(ids, (0, 77 - len(ids))).astype(np.int32)


LAYOUTS = {
    "one document": runs((1, 77)),
    "all padding": runs((0, 77)),
    "boundaries inside chunks": runs((1, 5), (2, 7), (3, 1), (4, 50), (5, 14)),
    "boundaries between chunks": runs((1, 16), (2, 16), (3, 32), (4, 13)),
    "padding left, middle and right": runs((0, 19), (7, 9), (0, 20), (-3, 11)),
    "an id back after padding": runs((1, 10), (0, 30), (1, 37)),
    "an id back after another": runs((1, 10), (2, 3), (1, 64)),
    "one token each": np.arange(1, 78, dtype=np.int32),
}
OFFSETS = {
    "uneven": [0, 5, 12, 13, 77],
    "whole chunks": [0, 16, 32, 64, 72],
    "most chunks": [0, 17, 34, 51, 76],
    "empty first and last": [0, 0, 40, 77, 77],
    "empty between, then padding": [0, 3, 3, 3, 30],
    "all empty": [0, 0, 0, 0, 0],
}


def with_ids(layout):
    return random_case() | {"segment_ids": np.stack([LAYOUTS[layout], LAYOUTS[layout][::-1]])}


def with_offsets(offsets):
    return random_case(rows=1, states=4) | {"cu_seqlens": np.int32(offsets)}


@both_calls
@pytest.mark.parametrize("layout", LAYOUTS)
def test_documents_run_as_if_alone(rule, layout):
    assert_matches_oracle(rule, with_ids(layout))


@both_calls
@pytest.mark.parametrize("layout", OFFSETS)
def test_each_sequence_has_its_own_state(rule, layout):
    assert_matches_oracle(rule, with_offsets(OFFSETS[layout]))


@pytest.mark.slow
@both_calls
@pytest.mark.parametrize("layout", OFFSETS)
def test_offsets_work_without_states(rule, layout):
    inputs = arguments(with_offsets(OFFSETS[layout])) | {"initial_state": None}
    assert_close({"o": rule(**inputs)[0]}, oracle.gated_delta_rule(**inputs))


@both_calls
def test_traced_offsets_out_of_order_or_range_are_clamped(rule):
    expected = oracle.gated_delta_rule(**with_offsets([4, 30, 30, 77, 77]))
    assert_close(compiled(rule)(with_offsets([4, 30, 20, 500, -1])), expected)


def test_ids_that_differ_only_above_32_bits_are_different_documents():
    inputs = arguments(with_ids("padding left, middle and right"))
    hashed = np.int64(inputs["segment_ids"]) << 32
    out, _ = recurrent_gated_delta_rule(**inputs | {"segment_ids": hashed})
    assert_close({"o": out}, oracle.gated_delta_rule(**inputs))


def test_a_boolean_mask_is_one_document_with_holes():
    inputs = arguments(with_ids("an id back after padding"))
    out, _ = chunk_gated_delta_rule(**inputs | {"segment_ids": inputs["segment_ids"] > 0})
    assert_close({"o": out}, oracle.gated_delta_rule(**inputs))


@both_calls
@pytest.mark.parametrize("garbage", [np.nan, np.inf, 1e38])
@pytest.mark.parametrize("packing", ["segment_ids", "cu_seqlens"])
def test_garbage_in_padding_changes_nothing(rule, packing, garbage):
    if packing == "segment_ids":
        case = with_ids("padding left, middle and right")
        padding = case["segment_ids"] == 0
    else:
        case = with_offsets([0, 3, 3, 20, 30])
        padding = np.arange(77)[None] >= 30
    clean = jax.device_get(compiled(rule)(case))
    for name in (*PER_TOKEN, "d_out"):
        case[name][padding] = garbage
    chex.assert_trees_all_equal(compiled(rule)(case), clean)
    assert not any(clean[name][padding].any() for name in ("o", *PER_TOKEN))


@pytest.mark.slow
@both_calls
def test_nan_in_padding_does_not_pass_through_the_l2_norm(rule):
    case = with_ids("padding left, middle and right")
    expected = oracle.gated_delta_rule(**case, use_qk_l2norm_in_kernel=True)
    for name in PER_TOKEN:
        case[name][case["segment_ids"] == 0] = np.nan
    assert_close(compiled(rule, use_qk_l2norm_in_kernel=True)(case), expected)


@pytest.mark.slow
@both_calls
@pytest.mark.parametrize(
    ("case", "options"),
    [
        (with_ids("padding left, middle and right"), {"use_qk_l2norm_in_kernel": True}),
        (with_offsets(OFFSETS["uneven"]), {}),
    ],
    ids=["segment_ids", "cu_seqlens"],
)
def test_results_do_not_depend_on_global_settings(rule, case, options):
    usual = compiled(rule, **options)(case)
    with unusual_settings():
        chex.assert_trees_all_equal(compiled(rule, **options)(case), usual, strict=True)


@both_calls
@pytest.mark.parametrize("packing", ["segment_ids", "cu_seqlens"])
@pytest.mark.parametrize("name", PER_TOKEN)
@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_nan_in_one_document_shows_there_and_reaches_no_other(rule, packing, name, garbage):
    by_ids = packing == "segment_ids"
    case = with_ids("boundaries inside chunks") if by_ids else with_offsets(OFFSETS["uneven"])
    clean = jax.device_get(compiled(rule)(case))
    case[name][0, 9] = garbage
    spoiled = jax.device_get(compiled(rule)(case))
    others = np.ones(case["g"].shape[:2], bool)
    others[0, 5:12] = False
    for result in ("o", *PER_TOKEN):
        np.testing.assert_array_equal(spoiled[result][others], clean[result][others])
    for result in ("final_state", "initial_state"):
        np.testing.assert_array_equal(spoiled[result][0], clean[result][0])
    assert not np.isfinite(spoiled["o"][0, 9]).any()
    assert not np.isfinite(spoiled["k"][0, 9]).any()


@both_calls
def test_with_segment_ids_a_nan_spares_earlier_tokens_and_other_heads(rule):
    case = with_ids("one document")
    case["v"][0, 43, 1] = np.nan
    result, expected = compiled(rule)(case), oracle.gated_delta_rule(**case)
    for name in ("o", "final_state"):
        np.testing.assert_allclose(result[name], expected[name], atol=1e-5)


@both_calls
def test_a_nan_initial_state_spoils_only_the_first_document(rule):
    case = with_ids("boundaries inside chunks")
    case["initial_state"][0, 2] = np.nan
    result, expected = compiled(rule)(case), oracle.gated_delta_rule(**case)
    for name in ("o", "final_state"):
        np.testing.assert_allclose(result[name], expected[name], atol=1e-5)


@both_calls
def test_no_gradient_flows_to_an_earlier_document(rule):
    case = with_ids("boundaries inside chunks")
    case["d_out"][0, :5] = 0
    gradients = compiled(rule)(case)
    assert not any(gradients[name][0, :5].any() for name in PER_TOKEN)
    assert not gradients["initial_state"][0].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "layouts"), [(with_ids, LAYOUTS), (with_offsets, OFFSETS.values())]
)
def test_new_boundaries_do_not_recompile(make, layouts):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(inputs):
        return chunk_gated_delta_rule(**inputs)[0]

    for layout in layouts:
        inputs = arguments(make(layout))
        assert_close({"o": run(inputs)}, oracle.gated_delta_rule(**inputs))
