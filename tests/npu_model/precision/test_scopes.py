"""The names of sites, where named scopes and parameters' paths both say where a layer is."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

from npu_model import rounding_sites

X = np.ones((2, 3, 4), np.float32)


def scopes_of(kind, fun, **inputs):
    sites = rounding_sites(fun, {"x": X, **inputs})
    return [site.removesuffix(f".{kind}") for site in sites if site.endswith(f".{kind}")]


class Block(nnx.Module):
    def __init__(self, rngs):
        ones = {"kernel_init": lambda key, shape, dtype: np.ones(shape, dtype), "rngs": rngs}
        self.mlp = nnx.Dict(up=nnx.Linear(4, 4, **ones), down=nnx.Linear(4, 4, **ones))
        self.gate = nnx.Linear(4, 4, **ones)

    def __call__(self, x):
        return self.gate(self.mlp["down"](self.mlp["up"](x)))


@pytest.fixture(scope="module")
def model():
    return nnx.Dict(blocks=nnx.List([Block(nnx.Rngs(0)), Block(nnx.Rngs(0))]))


@pytest.mark.parametrize("scope", ["blocks/{}", "net/blocks/{}/inner", "layer_{}", "{}"])
def test_a_blocks_path_is_not_repeated_inside_its_scope(model, scope):
    def forward(model, x):
        for number, block in enumerate(model["blocks"]):
            with jax.named_scope(scope.format(number)):
                x = block(x)
        return x

    layers = [f"{scope.format(n)}/{x}" for n in (0, 1) for x in ("mlp/up", "mlp/down", "gate")]
    assert scopes_of("mmad", forward, model=model) == layers
    assert scopes_of("add", forward, model=model) == layers  # Each bias is with its product.


def test_a_scope_that_every_block_opens_keeps_the_blocks_apart(model):
    @jax.named_scope("mlp")
    def forward(model, x):
        return sum(block.mlp["up"](x) for block in model["blocks"])

    assert scopes_of("mmad", forward, model=model) == ["mlp/0/up", "mlp/1/up"]


def test_paths_that_would_get_the_same_name_stay_whole():
    @jax.named_scope("mlp")
    def forward(p, x):
        return x @ p["mlp"]["up"] @ p["up"]

    p = {"mlp": {"up": X[0].T @ X[0]}, "up": X[0].T}
    assert scopes_of("mmad", forward, p=p) == ["mlp/p/mlp/up", "mlp/p/up"]


def test_a_linen_scope_that_is_opened_twice_is_named_once():
    class Dense(nn.Dense):
        @nn.compact
        def __call__(self, x):
            return super().__call__(x)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.RNN(nn.SimpleCell(4))(Dense(4)(x))

    shapes = jax.eval_shape(Net().init, jax.random.key(0), X)
    variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    found = scopes_of("mmad", Net().apply, variables=variables)
    assert found == ["Net/Dense_0", "Net/RNN_0/SimpleCell_0/i", "Net/RNN_0/SimpleCell_0/h"]


@pytest.mark.parametrize("scopes", [["a", "a/a"], ["0/0"], ["a.encode/a", "a"]])
def test_scopes_of_the_same_name_that_are_different_layers_stay_apart(scopes):
    def forward(x):
        for scope in scopes:
            with jax.named_scope(scope):
                x = x * x
        return x

    assert scopes_of("mul", forward) == scopes
