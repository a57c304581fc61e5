"""Compare and Select against NumPy."""

import operator

import jax
import numpy as np
import pytest

from npu_model import check, execute
from npu_model.isa.types import DTYPES
from tests.npu_model.isa.lanewise import (
    assert_same,
    findings,
    places,
    program_of,
    run,
    sample,
    words,
)

MODES = ("lt", "gt", "eq", "le", "ge", "ne")


def packed(bits):
    return np.packbits(bits, bitorder="little")


def assert_compares(family, dtype, mode, fast=False):
    a, b = sample(dtype, 512), sample(dtype, 512, 1)
    b[::3] = a[::3]
    if family == "A2" and dtype == "float32":
        a[:5], b[:5] = [np.nan, 0.0, 1e-40, 1e-40, -1e-40], [np.nan, -0.0, 0, 2e-40, -1e-40]

    def record(r, d, x, y):
        r.compare(d, x, y, mode, 512)

    bits = run(family, record, fast=fast, d=np.zeros(64, np.uint8), x=a, y=b)
    assert_same(bits, packed(getattr(operator, mode)(a, b)))


def assert_selects(family, dtype, fast=False):
    d, a, bits = sample(dtype, 600), sample(dtype, 600, 1), sample("uint32", 19)
    take = np.unpackbits(bits.view(np.uint8), bitorder="little")[:600] == 1
    take[595:] = False
    result = run(family, lambda b, d, m, a: b.select(d, m, a, d, 595), fast=fast, d=d, m=bits, a=a)
    assert_same(result, np.where(take, a, d))


@pytest.mark.parametrize("mode", MODES)
def test_floats_compare_by_ieee_with_their_subnormals(mode):
    assert_compares("A2", "float32", mode)


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_the_narrowest_and_widest_types(dtype):
    assert_compares("950", dtype, "lt", fast=True)
    assert_selects("950", dtype, fast=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type(dtype):
    assert_compares("950", dtype, "ge")
    assert_selects("950", dtype)


@pytest.mark.parametrize(("family", "call"), [("310P", "compare_scalar"), ("950", "compares")])
def test_only_the_950_heeds_a_comparisons_mask(family, call):
    a, lanes = sample("float16", 1024), [0, 3, 64, 99]

    def record(b, d, a):
        form = {"repeats": 2, "block_strides": [2], "repeat_strides": [20]}
        getattr(b, call)(d, a, 0.5, "gt", words(lanes), **form)

    holds = a[places("float16", range(128), 2, 2, 20)] > 0.5
    if family == "950":
        holds &= np.isin(np.arange(256) % 128, lanes)
    assert_same(run(family, record, d=np.ones(32, np.uint8), a=a), packed(holds))


@pytest.mark.parametrize("mode", ["cmpmask_spr", "tensor_scalar", "tensor_tensor"])
def test_each_mode_of_select_under_a_bit_mask(mode):
    d, a, c = (sample("float32", 512, seed) for seed in range(3))
    bits, lanes, scalar = sample("uint8", 32), np.array([1, 2, 9, 30, 50]), mode == "tensor_scalar"

    def record(b, d, m, a, c):
        form = {"repeats": 3, "repeat_strides": [9, 8, 4][: 3 - scalar]}
        b.select(d, m, a, 7.0 if scalar else c, words(lanes), mode=mode, **form)

    at = [places("float32", lanes, 3, 1, stride) for stride in (9, 8, 4, 0)]
    take = np.unpackbits(bits, bitorder="little")[at[3 if mode == "cmpmask_spr" else 1]]
    result = d.copy()
    result[at[0]] = np.where(take, a[at[1]], 7 if scalar else c[at[2]])
    assert_same(run("A2", record, d=d, m=bits, a=a, c=c), result)


def test_the_compare_mask_register_carries_one_repeats_bits():
    a, c = sample("float16", 256), sample("float16", 256, 1)

    def smaller(b, d, a, c):
        b.compare(None, a, c, "lt", 128)
        b.pipe_barrier("V")
        b.select(d, None, a, c, 128, repeats=2)

    def through(b, d, m):
        b.set_cmp_mask(m[16])
        b.pipe_barrier("V")
        b.get_cmp_mask(d)

    first = np.tile((a < c)[:128], 2)
    assert_same(run("A2", smaller, d=0 * a, a=a, c=c), np.where(first, a, c))
    bits = sample("uint8", 32)
    assert_same(run("A2", through, d=bits, m=bits), np.tile(bits[16:], 2))


@pytest.mark.parametrize(
    ("family", "dtype", "record", "said"),
    [
        ("A2", "int32", lambda b, m, x: b.compare(m, x, x, "eq", 64), ""),
        ("A2", "int32", lambda b, m, x: b.compare(m, x, x, "lt", 64), "has no mode 'lt'"),
        ("310P", "int32", lambda b, m, x: b.compare(m, x, x, "eq", 64), "takes no int32"),
        ("A2", "float32", lambda b, m, x: b.compare(m, x, x, "eq", 72), "a multiple of 64"),
        ("A2", "float32", lambda b, m, x: b.compare(m, x, x, "<", 64), "mode must be"),
        ("A2", "float32", lambda b, m, x: b.compare(x, x, x, "eq", 64), "dst must be uint8"),
        ("A2", "float32", lambda b, m, x: b.compare(None, x, x, "eq", 8, repeats=2), "one repeat"),
        ("A2", "int32", lambda b, m, x: b.select(x, m, x, 0, 64), "takes no int32"),
        ("A2", "float32", lambda b, m, x: b.select(x, x, x, x, 64), "unsigned"),
        ("A2", "float32", lambda b, m, x: b.select(x, m, x, x, 8, mode="tensor_scalar"), "mode"),
        ("A2", "float32", lambda b, m, x: b.select(x, None, x, x, 64), "nothing has set"),
        ("A2", "float32", lambda b, m, x: b.select(x, None, x, 1.0, 64), "only in mode"),
    ],
)
def test_limits(family, dtype, record, said):
    found = findings(family, record, "uint8", dtype)
    assert said in found
    assert bool(said) == bool(found)


@pytest.mark.parametrize("mode", ["cmpmask_spr", "tensor_tensor"])
@pytest.mark.parametrize("free_bytes", [8192, 8160])
def test_select_needs_the_last_8_kib_of_ub_unless_its_bits_stay(mode, free_bytes):
    def record(b, m, x):
        b.buffer("last", 32, "uint8", at=b.chip.ub_bytes - free_bytes - 32)
        b.select(x, m, x, x, 64, mode=mode)

    clashes = mode == "tensor_tensor" and free_bytes < 8192
    assert ("last 8192 bytes" in findings("A2", record, "uint8", "float32")) == clashes


def test_counts_that_depend_on_a_loop_under_jit():
    def record(b, x, m, wide):
        for i in b.repeat(2):
            row, count = x[128 * i], 64 * (i + 1)
            b.compares(m, row, 0.0, "gt", count)
            b.select(row, m, row, -1.0, count - 3)
            b.cast(wide, row, count, round_mode="floor")
            b.cast(row, wide, count)

    x, arrays = (
        sample("float32", 256),
        {"m": np.zeros(32, np.uint8), "wide": np.zeros(128, "int64")},
    )
    program = program_of("A2", record, x=x, **arrays)
    inputs = {f"{name}_in": array.view(np.float16) for name, array in {"x": x, **arrays}.items()}
    outputs = jax.jit(lambda inputs: execute(program, inputs))(inputs)
    lane, result = np.arange(256), x.copy()
    result[((lane < 61) | ((lane >= 128) & (lane < 253))) & (x <= 0)] = -1
    result = np.where((lane < 64) | (lane >= 128), np.floor(result), result)
    assert_same(np.asarray(outputs["x_out"]).view(np.float32), result)
    assert check(program) == []


def test_the_compare_mask_is_not_read_into_64_bit_types():
    def record(b, d, x):
        b.compare(None, x, x, "eq", 128)
        b.get_cmp_mask(d)

    assert findings("950", record, "uint32", "float16") == ""
    assert "8 to 32 bits" in findings("950", record, "uint64", "float16")
