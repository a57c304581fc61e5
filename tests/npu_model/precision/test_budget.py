"""Budgets against measured errors, and against what making a site exact really removes."""

import dataclasses
import json
import math

import jax
import numpy as np
import pytest

import gdr_jax
import softmax_jax
import streamk_jax
from npu_model import (
    EXACT,
    FLOAT64,
    Arithmetic,
    ErrorBudget,
    Rounding,
    change_sites,
    error_budget,
    replay,
    rounding_sites,
)
from npu_model.compare.metrics import nrmse
from npu_model.kernel import named_outputs
from tests.datasets import load_arrays

GDR, SOFTMAX = gdr_jax.KERNEL, softmax_jax.KERNEL
MATMUL, FUSED = streamk_jax.KERNEL, streamk_jax.FUSED_KERNEL
RIGHT_HAND_OPERANDS = {"Kg", "Vb", "S", "Vn"}
slow = pytest.mark.slow


def measured(kernel, inputs, arithmetic=EXACT):
    results = kernel.reference(**inputs, arithmetic=arithmetic), kernel.definition(**inputs)
    return nrmse(*(named_outputs(kernel, x)[kernel.outputs[0]] for x in results))


def assert_budget_holds(kernel, inputs):
    budget, error = error_budget(kernel, inputs), measured(kernel, inputs)
    assert budget.nrmse == pytest.approx(error, rel=0.05)
    assert sum(budget.shares.values()) == pytest.approx(1)
    top, share = next(iter(budget.shares.items()))
    left = measured(kernel, inputs, change_sites({top: "exact"}))
    assert 1 - (left / error) ** 2 == pytest.approx(share, abs=0.1)
    return budget


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        pytest.param(SOFTMAX, "few_classes", marks=slow),
        pytest.param(MATMUL, "float32", marks=slow),
        (FUSED, "one_row"),
        pytest.param(SOFTMAX, "left_padded", marks=slow),
        pytest.param(MATMUL, "hf32", marks=slow),
        pytest.param(FUSED, "advanced", marks=slow),
    ],
    ids=str,
)
def test_seeded_cases(kernel, case):
    assert_budget_holds(kernel, kernel.cases[case]())


@slow
@pytest.mark.parametrize("kernel", [GDR, SOFTMAX, MATMUL, FUSED], ids=str)
def test_a_trained_models_activations(kernel):
    arrays = load_arrays(f"real/{kernel.name.split('-')[0]}.npz")
    budget = assert_budget_holds(kernel, kernel.complete_inputs(arrays)[0])
    if kernel is GDR:
        assert set(list(budget.shares)[:5]) == {*RIGHT_HAND_OPERANDS, "out"}


@slow
def test_the_cube_path_owes_its_error_to_four_right_hand_operands():
    inputs = GDR.cases["full_chunks"]()
    budget = error_budget(GDR, inputs, casts_only=True, cotangents=1)
    assert set(list(budget.shares)[:5]) == {*RIGHT_HAND_OPERANDS, "out"}
    assert budget.without(*RIGHT_HAND_OPERANDS, "out") < 0.05 * budget.nrmse
    assert budget.nrmse == pytest.approx(measured(GDR, inputs), rel=0.05)


@slow
def test_cotangents_agree_with_tangents_where_one_value_is_rounded_twice():
    inputs = GDR.cases["full_chunks"](key_correlation=0.9)
    forward, reverse = (
        error_budget(GDR, inputs, casts_only=True, method=method).site_nrmse
        for method in ("forward", "reverse")
    )
    for site in RIGHT_HAND_OPERANDS:
        assert reverse[site] == pytest.approx(forward[site], rel=0.1)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"template": "ara_online"}, marks=slow),
        {"where": np.arange(300)[:, None] % 3 > 0},
    ],
    ids=["online", "masked"],
)
def test_softmaxs_options(options):
    inputs = SOFTMAX.cases["far_below_zero"]() | options
    truth = SOFTMAX.definition(x=inputs["x"], axis=1, where=options.get("where"))
    error = nrmse(SOFTMAX.reference(**inputs), truth)
    assert error_budget(SOFTMAX, inputs).nrmse == pytest.approx(error, rel=0.05)


def toy(reference):
    """A kernel of one's own whose true answer is `x * x`."""
    return dataclasses.replace(SOFTMAX, name="toy", reference=reference, definition=lambda x: x * x)


def square(x, *, tiling=None, arithmetic=EXACT):
    x = arithmetic.round_to(x, "float16", site="x")
    return arithmetic.narrow(arithmetic.mul(x, x), "float16")


TOY, X = toy(square), np.random.default_rng(0).uniform(1, 2, 20_000).astype(np.float32)


@pytest.mark.parametrize("method", ["forward", "reverse"])
def test_each_site_equals_its_error_times_the_derivative(method):
    x, half = X.astype(np.float64), X.astype(np.float16).astype(np.float64)
    errors = {"x": 2 * x * (half - x), "narrow": (half**2).astype(np.float16) - half**2, "mul": 0}
    expected = {site: nrmse(x * x + error, x * x) for site, error in errors.items()}
    budget = error_budget(TOY, {"x": X}, method=method)
    assert budget.site_nrmse == pytest.approx(expected, rel=0.03)
    assert budget.formats == {"x": "float16", "mul": "float32", "narrow": "float16"}
    assert budget.without("x") == pytest.approx(expected["narrow"], rel=0.03)
    assert json.loads(json.dumps(budget.to_dict()))["sites"][0]["site"] == "x"


def test_biased_roundings_add_up_in_step():
    chopping = change_sites({"*": Rounding(mode="towards_zero")})
    budget = error_budget(TOY, {"x": X}, arithmetic=chopping)
    assert budget.nrmse == pytest.approx(measured(TOY, {"x": X}, chopping), rel=0.01)
    assert budget.nrmse > 1.2 * math.hypot(*budget.site_nrmse.values())


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_float64_inputs_and_extreme_sizes(size):
    kernel = toy(lambda x, *, tiling=None, arithmetic: arithmetic.mul(x, x))
    inputs = {"x": np.random.default_rng(0).uniform(size, 2 * size, 1000) * 100}
    budget = error_budget(kernel, inputs)
    assert budget.nrmse == pytest.approx(measured(kernel, inputs), rel=0.05)
    assert next(iter(budget.shares)) == "inputs"


def test_no_error_and_no_finite_output():
    for inputs, arithmetic in [({"x": X}, FLOAT64), ({"x": X[:0]}, EXACT), ({"x": 0 * X}, EXACT)]:
        kernel = toy(lambda x, *, tiling, arithmetic: arithmetic.round_to(x, "float16"))
        assert "No rounding reaches it" in str(error_budget(kernel, inputs, arithmetic=arithmetic))
    overflowed = error_budget(TOY, {"x": 1000 * X})
    assert math.isnan(overflowed.nrmse)
    assert "not finite" in str(overflowed)


def test_global_flags_change_nothing():
    expected = error_budget(TOY, {"x": X}, method="reverse")
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        for method in ("reverse", "forward"):
            budget = error_budget(toy(square), {"x": X}, method=method)
            assert budget.nrmse == pytest.approx(expected.nrmse, rel=0.03)


def test_a_custom_derivative_may_not_hide_a_site():
    def hiding(x, *, tiling, arithmetic):
        rule = jax.custom_jvp(lambda x: arithmetic.mul(x, x))
        rule.defjvps(lambda dx, y, x: 2 * x * dx)
        return rule(x)

    with pytest.raises(ValueError, match="rounds inside a custom derivative"):
        error_budget(toy(hiding), {"x": X})


def test_slips_are_named():
    with pytest.raises(
        ValueError, match="no rounding site is called 'y'; this call has mul, narrow"
    ):
        rounding_sites(TOY, {"x": X}, arithmetic=change_sites({"y": "bf16"}))
    with pytest.raises(ValueError, match="output must be one of y"):
        error_budget(TOY, {"x": X}, output="c")
    with pytest.raises(TypeError, match="is traced"):
        jax.jit(lambda x: error_budget(TOY, {"x": x}).nrmse)(X)


@slow
def test_replay_shows_the_largest_shares_or_says_why_not():
    inputs = SOFTMAX.cases["few_classes"]()
    result = replay(SOFTMAX, inputs, chip="950PR")
    assert result.budget.nrmse == pytest.approx(result.nrmse, rel=0.05)
    assert f"{max(result.budget.shares.values()):.1%}" in str(result)
    assert result.to_dict()["error_budget"]["sites"][0]["share"] > 0.2

    in_numpy = dataclasses.replace(
        SOFTMAX, run_stages=None, reference=lambda x, **_: SOFTMAX.definition(x=x)
    )
    result = replay(in_numpy, inputs, chip="950PR")
    assert result.budget is None
    assert "No error budget: the reference cannot be differentiated" in str(result)
    with pytest.raises(ValueError, match="takes no changed sites"):
        replay(
            SOFTMAX, inputs, chip="950PR", arithmetic=change_sites({"y.div": "fp16"}), execute=True
        )


def test_a_budget_follows_a_subclass_of_arithmetic():
    class CoarseExp(Arithmetic):
        def exponential(self, x):
            return self.round_to(super().exponential(x), "bfloat16")

    x = np.random.default_rng(0).standard_normal((4, 8), np.float32)
    budget = error_budget(SOFTMAX, {"x": x}, arithmetic=CoarseExp())
    assert budget.shares["exponentials.exp"] > 0.99


def test_shares_add_up_by_scope():
    errors = {"a/x.cast": 1.0, "a/y.mmad": 2.0, "b/x/z.cast": 3.0, "b/x.add": 1.0, "add": 1.0}
    budget = ErrorBudget(
        output="out", nrmse=4.0, site_nrmse=errors, formats={}, method="forward", casts_only=False
    )
    assert list(budget.by_scope().items()) == [("b", 10 / 16), ("a", 5 / 16), ("", 1 / 16)]
    assert budget.by_scope(2) == {"b/x": 10 / 16, "a/y": 4 / 16, "a/x": 1 / 16, "": 1 / 16}
    with pytest.raises(ValueError, match="depth"):
        budget.by_scope(0)
