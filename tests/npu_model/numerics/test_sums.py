import functools
import math

import jax
import numpy as np
import pytest

from npu_model.numerics import EXACT, FLOAT64, Arithmetic
from tests.npu_model.numerics.bits import assert_same_bits, every_mode


def tree(terms):
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    return tree(terms[:half]) + tree(terms[half:])


def exact_step(c, products):
    return np.apply_along_axis(math.fsum, 0, np.stack([c, *products])).astype(np.float32)


STEPS = {
    "step16": exact_step,
    "serial": lambda c, products: functools.reduce(np.add, products, c),
    "tree16": lambda c, products: c + tree(products),
}


def oracle(rule, c, a, b, depth=16):
    wide = np.float64 if rule == "step16" else np.float32
    products = [np.outer(x, y) for x, y in zip(wide(a.T), wide(b), strict=True)]
    for k in range(0, len(products), depth):
        c = STEPS[rule](c, products[k : k + depth])
    return c


def operands(m, k, n):
    normal = np.random.default_rng(k).standard_normal
    return np.float32(normal((m, n))), np.float16(normal((m, k))), np.float16(normal((k, n)))


@every_mode
@pytest.mark.parametrize("rule", STEPS)
def test_mmad_rules_equal_numpy(run, rule):
    c, a, b = operands(16, 75, 24)
    assert_same_bits(run(Arithmetic(mmad=rule).matmul_add, c, a, b), oracle(rule, c, a, b))


@pytest.mark.parametrize("rule", STEPS)
@pytest.mark.parametrize("subnormals", ["flush", "keep"])
def test_a_chain_of_fractals_equals_one_product(rule, subnormals):
    ar = Arithmetic(mmad=rule, subnormals=subnormals)
    c, a, b = operands(16, 48, 16)
    expected = oracle(rule, c, a, b)
    for k in range(0, 48, 16):
        c = ar.matmul_add(c, a[:, k : k + 16], b[k : k + 16])
    assert_same_bits(c, expected)


@pytest.mark.parametrize("rule", STEPS)
def test_float32_operands_take_eight_values_a_step(rule):
    ar, (c, a, b) = (
        Arithmetic(mmad=rule),
        np.random.default_rng(0).standard_normal((3, 20, 20), "f4"),
    )
    expected = oracle(rule, c, a, b, depth=8)
    assert_same_bits(ar.matmul_add(c, a, b, operands="float32"), expected)
    for k in range(0, 20, 8):
        left, right = (
            np.pad(x, [(0, 16 - len(x)), (0, 0)]) for x in (a.T[k : k + 8], b[k : k + 8])
        )
        c = ar.matmul_add(c, left.T, right)
    assert_same_bits(c, expected)


def test_hf32_operands_are_rounded_and_the_accumulator_is_not():
    product = EXACT.matmul_add(2049, np.float32([[2049]]), np.float32([[4098]]), operands="hf32")
    assert product.item() == 2049 + 2050 * 4100


@pytest.mark.parametrize("rule", ["step16", "serial"])
def test_a_subnormal_accumulator_stays_until_a_float16_product_is_added(rule):
    c = np.float32([[-(2.0**-140)] * 3 + [2.0**-120]])
    a, b = np.full((1, 32), 2.0**-24, np.float16), np.zeros((32, 4), np.float16)
    b[0, 1:3], b[16, 2] = 2.0**-24, -(2.0**-24)
    product = Arithmetic(mmad=rule, subnormals="keep").matmul_add(c, a, b)
    assert_same_bits(product, np.float32([[-(2.0**-140), 2.0**-48, 0, 2.0**-120]]))


@every_mode
@pytest.mark.parametrize("rule", ["step16", "serial"])
def test_a_fresh_accumulator_is_positive_zero(run, rule):
    a, b = np.full((16, 16), -0.0, np.float32), np.ones((16, 16), np.float32)
    product = run(lambda a, b: Arithmetic(mmad=rule).matmul_add(0, a, b), a, b)
    assert_same_bits(product, np.zeros((16, 16), np.float32))


@pytest.mark.parametrize(("subnormals", "expected"), [("flush", 0), ("keep", 2.0**-136)])
def test_mmad_treats_subnormals_as_addition_does(subnormals, expected):
    a = np.full((16, 16), 2.0**-70, np.float32)
    product = Arithmetic(subnormals=subnormals).matmul_add(0, a, a)
    assert_same_bits(product, np.full((16, 16), expected, np.float32))


def test_mmad_broadcasts_leading_axes_and_takes_an_empty_k():
    c, a, b = operands(4, 20, 3)
    expected = np.stack([oracle("step16", c, x, b) for x in (a, -a)])
    assert_same_bits(EXACT.matmul_add(c, np.stack([a, -a]), b), expected)
    assert_same_bits(EXACT.matmul_add(c, a[:, :0], b[:0]), c)


def test_float64_mmad_is_a_plain_product():
    c, a, b = np.random.default_rng(0).standard_normal((3, 20, 20))
    np.testing.assert_allclose(FLOAT64.matmul_add(c, a, b), c + a @ b, atol=1e-13, rtol=0)


def test_mmad_refuses_operands_that_do_not_meet():
    with pytest.raises(ValueError, match=r"got \(4, 5\) and \(4, 5\)"):
        EXACT.matmul_add(0, np.ones((4, 5)), np.ones((4, 5)))
    with pytest.raises(ValueError, match=r"c must broadcast to .* \(4, 3\); got \(3, 4\)"):
        EXACT.matmul_add(np.ones((3, 4)), np.ones((4, 5)), np.ones((5, 3)))


@every_mode
def test_tree_sum_adds_neighbours(run):
    x = np.random.default_rng(0).standard_normal((64, 37), np.float32)
    sums = run(lambda x: [EXACT.tree_sum(x, 0), EXACT.tree_sum(x), EXACT.tree_sum(x[:, :0])], x)
    assert_same_bits(sums, [tree(x), tree(x.T), np.zeros(64, np.float32)])


def test_a_large_product_keeps_subnormals_whichever_sum_it_takes():
    a, b, c = np.random.default_rng(0).standard_normal((3, 128, 128), np.float32)
    sizes = [
        (1, 1, 1),
        (2**-70, 2**-65, 0),
        (2**-140, 2**100, 0),
        (0, 1, 2**-140),
        (2**63, 2**63, 0),
    ]
    a, b, c = (x * np.float32(sizes)[:, at, None, None] for at, x in enumerate((a, b, c)))
    expected = c
    with np.errstate(over="ignore"):
        for k in range(0, 128, 8):
            products = np.float64(a[..., k : k + 8]) @ np.float64(b[:, k : k + 8])
            expected = np.float32(expected + products) + np.float32(0)
    product = functools.partial(Arithmetic(subnormals="keep").matmul_add, operands="float32")
    assert_same_bits(jax.vmap(product)(c, a, b), expected)
