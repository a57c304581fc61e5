"""Each faster form against the guarded operations that it stands for."""

import functools

import jax
import numpy as np
import pytest

from npu_model import EXACT, Arithmetic, change_sites
from npu_model.numerics.sites import with_derivative
from npu_model.numerics.unguarded import summed, unguarded
from tests.npu_model.numerics.bits import assert_same_bits

VALUES = np.random.default_rng(0).standard_normal((4, 256), np.float32)


def in_order(add, rows):
    return functools.reduce(add, rows)


@pytest.mark.parametrize("subnormals", ["flush", "keep"])
def test_a_tree_guarded_at_its_leaves_has_the_bits_of_guarded_additions(subnormals):
    ar = Arithmetic(subnormals=subnormals)
    x = VALUES * np.tile(np.float32([1, 1e-38, 1e-42, -0.0]), 64)
    fast, guarded = jax.jit(lambda x: (summed(ar, in_order, x), in_order(ar.add, x)))(x)
    assert_same_bits(fast, guarded)


def test_the_unguarded_operations_of_a_softmax_keep_their_bits():
    def quotients(ar, x):
        e = ar.exponential(ar.sub(x, x[:1]))
        return ar.divide(e, ar.add(e[:1], e[1:2]))

    assert unguarded(EXACT) != EXACT
    run = jax.jit(quotients, static_argnums=0)
    assert_same_bits(run(unguarded(EXACT), 30 * VALUES), run(EXACT, 30 * VALUES))


def test_other_rules_keep_their_guards():
    for ar in (Arithmetic(exp="ulp_up"), Arithmetic(subnormals="keep"), change_sites({})):
        assert unguarded(ar) is ar


def test_an_analytic_derivative_is_left_off_where_sites_are_named():
    @with_derivative(lambda ar, factor, y, arrays, tangents: 7 * tangents[0])
    def scaled(ar, factor, x):
        return ar.mul(x, factor)

    slopes = [jax.grad(scaled, 2)(ar, 3, np.float32(1)) for ar in (EXACT, change_sites({}))]
    assert slopes == [7, 3]
