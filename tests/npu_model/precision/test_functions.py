"""Budgets, sites and sweeps of plain functions and of Flax's layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from npu_model import FLOAT64, change_sites, emulate, error_budget, rounding_sites, sweep
from npu_model.compare import nrmse
from npu_model.diagnosis import diagnose

slow = pytest.mark.slow


def arrays(names, dtype, size=48):
    normal = np.random.default_rng(0).standard_normal
    scale = dict.fromkeys(names.split(), size**-0.5) | {"x": 1}
    return {name: (normal((size, size)) * scale[name]).astype(dtype) for name in names.split()}


def mlp(x, up, down):
    with jax.named_scope("up"):
        hidden = jax.nn.relu(x @ up)
    with jax.named_scope("down"):
        return hidden @ down


def true_mlp(x, up, down):
    return np.maximum(x @ up, 0) @ down


def attention(x, wq, wk, wv):
    q, k, v = jax.named_call(lambda: (x @ wq, x @ wk, x @ wv), name="project")()
    with jax.named_scope("scores"):
        scores = jnp.einsum("td,sd->ts", q, k) / 8
    weights = jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), scores, -jnp.inf))
    with jax.named_scope("mix"):
        return weights @ v


def true_attention(x, wq, wk, wv):
    e = np.tril(np.exp((x @ wq) @ (x @ wk).T / 8))
    return e / e.sum(1, keepdims=True) @ (x @ wv)


MLP = mlp, true_mlp, "x up down", ["up", "down"]
PRODUCTS = ["project/wq", "project/wk", "project/wv", "scores", "mix"]
ATTENTION = attention, true_attention, "x wq wk wv", PRODUCTS


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (MLP, "float16"),
        pytest.param(MLP, "float32", marks=slow),
        pytest.param(ATTENTION, "bfloat16", marks=slow),
    ],
)
def test_the_budget_predicts_the_error_and_names_each_product(model, dtype):
    function, definition, names, products = model
    inputs = arrays(names, dtype)
    truth = definition(**{name: np.float64(x) for name, x in inputs.items()})
    budget = error_budget(function, inputs)
    assert budget.nrmse == pytest.approx(nrmse(emulate(function)(**inputs), truth), rel=0.02)
    rounding = "mmad" if dtype == "float32" else "cast"
    assert all(budget.shares[f"{product}.{rounding}"] > 0.01 for product in products)


@slow
def test_a_budget_takes_the_true_derivative_through_any_loop():
    def stubborn(x, steps):
        hidden = lax.stop_gradient(x * x)
        return lax.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, c[1] * x), (0, hidden))[
            1
        ]

    inputs = {"x": arrays("x", "float16")["x"], "steps": np.array(2)}
    measured = nrmse(emulate(stubborn)(**inputs), np.float64(inputs["x"]) ** 4)
    assert error_budget(stubborn, inputs).nrmse == pytest.approx(measured, rel=0.02)


@slow
def test_a_sweep_tells_the_layers_apart():
    inputs = arrays("x up down", "float16")
    inputs["down"] = np.eye(48, dtype=np.float16)
    over = {"sites": {name: {f"{name}.b": "mxfp4_e2m1"} for name in ("up", "down")}}
    up, down = (row["nrmse"] for row in sweep(mlp, inputs, over))
    assert down < 1e-3 < 0.05 < up


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        normed = nn.LayerNorm(dtype=x.dtype)(x)
        x += nn.MultiHeadDotProductAttention(2, dtype=x.dtype, name="attention")(normed)
        return x + nn.gelu(nn.Dense(x.shape[-1], dtype=x.dtype, name="dense")(x)), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
        x = nn.Embed(50, 32, dtype=jnp.float16)(tokens)
        return nn.scan(nn.remat(Block), **options)(name="layers")(x, None)[0]


def products(sites):
    return [site.removesuffix(".mmad") for site in sites if site.endswith(".mmad")]


@slow
def test_scanned_linen_layers_have_their_paths_and_a_true_budget():
    tokens, normal = np.arange(32).reshape(2, 16), np.random.default_rng(0).standard_normal
    shapes = jax.eval_shape(Model().init, jax.random.key(0), tokens)
    params = jax.tree.map(lambda x: np.float32(normal(x.shape) / 5), shapes)

    def forward(params, tokens):
        return Model().apply(params, tokens)

    budget = error_budget(forward, {"params": params, "tokens": tokens}, casts_only=True)
    truth = emulate(forward, arithmetic=FLOAT64)(params, tokens)
    assert budget.nrmse == pytest.approx(nrmse(emulate(forward)(params, tokens), truth), rel=0.1)
    inner = ("query", "key", "value", "product_1", "product_2", "out")
    assert {f"Model/layers/attention/{name}.cast" for name in inner} < budget.shares.keys()


class Pair(nnx.Module):
    def __init__(self):
        self.up, self.down = (nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in (0, 1))

    def __call__(self, x):
        return self.down(self.up(x))


def test_modules_without_scopes_are_named_after_their_weights():
    model, x = Pair(), np.ones((2, 4), np.float32)
    assert products(rounding_sites(model, {"x": x})) == ["up", "down"]
    assert products(rounding_sites(lambda x: model(x), {"x": x})) == ["model/up", "model/down"]
    passed = rounding_sites(lambda net, x: net(x), {"net": model, "x": x})
    assert products(passed) == ["net/up", "net/down"]
    assert "net/up.add" in passed


@slow
def test_a_module_is_emulated_with_its_present_weights():
    model, x = Pair(), np.ones((2, 4), np.float32)
    emulated = emulate(model)
    before = emulated(x)
    model.down.bias[...] += 1
    np.testing.assert_allclose(emulated(x), before + 1, rtol=1e-6)


def test_a_backward_pass_has_sites_of_its_own():
    def gradient(x, up, down):
        return jax.grad(lambda up: mlp(x, up, down).sum())(up)

    sites = rounding_sites(gradient, arrays("x up down", "float32"))
    assert products(sites) == ["up", "backward/down", "backward/up"]


def test_inputs_reach_a_function_that_takes_them_only_by_position():
    x = np.float16([0.3, 1.7])
    assert diagnose(jnp.arcsinh, {"x": x}, np.float16(np.arcsinh(np.float32(x)))).verdict != "bug"
    assert diagnose(jnp.arcsinh, {"x": x}, x).verdict == "bug"
    assert emulate(lambda a, b, /, c: (a - b) * c)(c=2, b=x, a=2 * x).tolist() == (2 * x).tolist()


def test_a_layers_name_in_place_of_a_site_gets_the_pattern_to_write():
    inputs = arrays("x wq wk wv", "float16")
    for scope, pattern in [("mix", r"'mix\.\*'"), ("project", r"'project/\*'")]:
        with pytest.raises(ValueError, match=f"'{scope}' is a scope.* write {pattern}"):
            emulate(attention, arithmetic=change_sites({scope: "int8"}))(**inputs)


def test_a_product_that_the_chip_lacks_is_named():
    with pytest.raises(TypeError, match="a product in up is in bfloat16, which the 310P3 lacks"):
        emulate(mlp, chip="310P3")(**arrays("x up down", "bfloat16"))


@slow
def test_the_310p_still_saturates_when_another_site_is_changed():
    def scaled(x):
        return (x + 1) * 300 * 300

    inputs, changes = {"x": np.float16([1, 2])}, change_sites({"add": "bfloat16"})
    assert (emulate(scaled, chip="310P3", arithmetic=changes)(**inputs) == 65504).all()
    assert np.isfinite(error_budget(scaled, inputs, chip="310P3", arithmetic=changes).nrmse)
    (row,) = sweep(scaled, inputs, {"arithmetic": {"changed": changes}}, chip="310P3")
    assert row["nrmse"] < 1


def test_a_linen_module_is_told_from_its_apply():
    with pytest.raises(TypeError, match=r"Linen module Dense.*pass its `apply`"):
        emulate(nn.Dense(2))


def test_a_sweep_of_one_point_has_one_row():
    assert str(sweep(lambda x: x, {}, {"x": [np.float32([1])]})).startswith("1 row\n")


def test_slips_are_named():
    with pytest.raises(TypeError, match="a dict with a key for each argument"):
        error_budget(jnp.tanh, np.ones(3))
    inputs = arrays("x up down", "float16")
    with pytest.raises(TypeError, match=r"written with jax\.numpy"):
        error_budget(true_mlp, inputs)
    with pytest.raises(ValueError, match="output must be one of out0, out1"):
        error_budget(lambda x, up, down: (x, up), inputs, output="y")
    with pytest.raises(ValueError, match="a plain function has no tiling"):
        error_budget(mlp, inputs, tiling=4)
    with pytest.raises(ValueError, match="the 310P3 that emulate was given"):
        error_budget(emulate(mlp, chip="310P3"), inputs, chip="950PR")
    with pytest.raises(ValueError, match="'width' is none of the function's arguments"):
        sweep(mlp, inputs, {"width": [1]})


def product(x, w):
    return x @ w


def test_a_budget_of_casts_follows_a_changed_sum_and_refuses_a_misspelt_site():
    inputs, coarse = arrays("x w", "float32", 16), change_sites({"mmad": "bfloat16"})
    budget = error_budget(product, inputs, casts_only=True, arithmetic=coarse)
    measured = nrmse(emulate(product, arithmetic=coarse)(**inputs), product(**inputs))
    assert budget.site_nrmse["mmad"] == pytest.approx(measured, rel=0.01)
    with pytest.raises(ValueError, match="no rounding site is called 'mad'"):
        error_budget(product, inputs, casts_only=True, arithmetic=change_sites({"mad": "bf16"}))


def test_a_sweep_runs_the_function_in_float64_only_when_its_inputs_change():
    runs = []

    def scaled(x, by):
        jax.debug.callback(lambda: runs.append(by))
        return x * by

    over = {"by": [3, 5], "site.mul": ["float16", "float32"]}
    table = sweep(scaled, {"x": np.float32([1 + 2**-12])}, over)
    jax.effects_barrier()
    assert sorted(runs) == [3, 3, 3, 5, 5, 5]
    assert [row["nrmse"] > 0 for row in table] == [True, False, True, False]
