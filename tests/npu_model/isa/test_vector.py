"""Lane-wise arithmetic, logic and fills against NumPy, and their limits from both sides."""

import numpy as np
import pytest

from npu_model import estimate
from npu_model.sim.support import unsupported
from npu_model.tile import Builder
from tests.npu_model.isa.lanewise import (
    CHIPS,
    assert_same,
    findings,
    places,
    program_of,
    run,
    sample,
    words,
)

NAMES = {"h": "float16", "b": "bfloat16", "f": "float32"}
NAMES |= {f"{s[0]}{n}": f"{s}{n}" for s in ("int", "uint") for n in (8, 16, 32, 64)}
INTEGERS = "i8 u8 i16 u16 i32 u32 i64 u64"
EVERY = f"h b f {INTEGERS}"


def wide(a):
    return a if a.dtype.kind in "iu" else a.astype(np.float64)


def divide(a, b):
    if a.dtype.kind not in "iu":
        return wide(a) / wide(b)
    quotients = [
        abs(p) // abs(q) * (1 if (p < 0) == (q < 0) else -1) for p, q in np.c_[a, b].tolist()
    ]
    return np.array(quotients, object)


def multiply_add(a, b, c, family):
    product = wide(a) * wide(b)
    return (product if family == "950" else wide(product.astype(c.dtype))) + wide(c)


def shift_left(a, shift):
    sign = np.iinfo(a.dtype).min
    return (a << shift) & ~a.dtype.type(sign) | a & sign


def invert(a):
    return (~a.view(f"uint{8 * a.itemsize}")).view(a.dtype)


# name: its sources (t for a tensor, s for a scalar), its result from the old dst and those, and
# its types on the 310P, A2 and the 950.
ALL4, FLOATS = "h f i16 i32", "h f"
CALLS = {
    "add": ("tt", lambda d, a, b: wide(a) + wide(b), ALL4, ALL4, EVERY),
    "sub": ("tt", lambda d, a, b: wide(a) - wide(b), ALL4, ALL4, EVERY),
    "mul": ("tt", lambda d, a, b: wide(a) * wide(b), ALL4, ALL4, f"{ALL4} b u16 u32 i64 u64"),
    "div": ("tt", lambda d, a, b: divide(a, b), FLOATS, FLOATS, f"{ALL4} u16 u32 i64 u64"),
    "max": ("tt", lambda d, a, b: np.maximum(a, b), ALL4, ALL4, EVERY),
    "min": ("tt", lambda d, a, b: np.minimum(a, b), ALL4, ALL4, EVERY),
    "adds": ("ts", lambda d, a, s: wide(a) + wide(s), ALL4, ALL4, f"{ALL4} b i8 u8 i64 u64"),
    "muls": ("ts", lambda d, a, s: wide(a) * wide(s), ALL4, ALL4, f"{ALL4} b i64 u64"),
    "maxs": ("ts", lambda d, a, s: np.maximum(a, s), ALL4, ALL4, f"{ALL4} b i8 u8 i64 u64"),
    "mins": ("ts", lambda d, a, s: np.minimum(a, s), ALL4, ALL4, f"{ALL4} b i8 u8 i64 u64"),
    "divs": ("ts", lambda d, a, s: divide(a, s), "", "", "h f i64 u64"),
    "abs": ("t", lambda d, a: np.abs(a), FLOATS, FLOATS, f"{ALL4} i8 i64"),
    "relu": ("t", lambda d, a: np.where(a > 0, a, 0), "h f i32", "h f i32", "h f i32 i64"),
    "leaky_relu": ("ts", lambda d, a, s: np.where(a < 0, wide(a) * s, a), *[FLOATS] * 3),
    "exp": ("t", lambda d, a: np.exp(wide(a)).astype(np.float32), *[FLOATS] * 3),
    "ln": ("t", lambda d, a: np.log(wide(a)).astype(np.float32), *[FLOATS] * 3),
    "sqrt": ("t", lambda d, a: np.sqrt(wide(a)), *[FLOATS] * 3),
    "rsqrt": ("t", None, *[FLOATS] * 3),
    "reciprocal": ("t", None, FLOATS, FLOATS, "h f i64 u64"),
    "axpy": ("ts", None, FLOATS, FLOATS, "h b f i64 u64"),
    "mul_add_dst": ("tt", None, FLOATS, FLOATS, "h f i64 u64"),
    "fused_mul_add": ("tt", None, FLOATS, FLOATS, "h b f i64 u64"),
    "and_": ("tt", lambda d, a, b: a & b, "i16 u16", "i16 u16", INTEGERS),
    "or_": ("tt", lambda d, a, b: a | b, "i16 u16", "i16 u16", INTEGERS),
    "not_": ("t", lambda d, a: invert(a), "i16 u16", "i16 u16", f"h f {INTEGERS}"),
    "shift_left": ("ts", lambda d, a, s: shift_left(a, s), "", "i16 u16 i32 u32", INTEGERS),
    "shift_right": ("ts", lambda d, a, s: a >> s, "", "i16 u16 i32 u32", INTEGERS),
    "duplicate": ("s", lambda d, s: s, *[f"{ALL4} b u16 u32"] * 2, EVERY),
    "copy": ("t", lambda d, a: a, "", f"{ALL4} b u16 u32", EVERY),
    "create_vec_index": ("s", None, ALL4, ALL4, f"{ALL4} i8 i64"),
}


def types_of(name, family):
    return [NAMES[each] for each in CALLS[name][2 + list(CHIPS).index(family)].split()]


def table_lookup(name, a):
    """In integers, as a table would be built: the entry for the middle of each step."""
    fraction, exponent = np.frexp(wide(a))
    if name == "reciprocal":
        step = (abs(fraction) * 512).astype(int)
        return np.sign(a) * np.ldexp((2**19 // (2 * step + 1) + 1) // 2 / 256, -exponent)
    odd = exponent % 2
    middle = (np.floor(fraction * 256) + 0.5) / 256 / 2**odd
    return np.ldexp(np.round(256 / np.sqrt(middle)) / 256, -(exponent + odd) // 2)


def expected(name, family, index, dst, *sources):
    if meaning := CALLS[name][1]:
        return meaning(dst, *sources)
    a = sources[0]
    if name == "create_vec_index":
        return wide(a) + index
    if name in ("axpy", "mul_add_dst"):
        return multiply_add(*sources, dst, family)
    if name == "fused_mul_add":
        return multiply_add(a, dst, sources[1], family)
    if family != "950":
        return table_lookup(name, a)
    return divide(np.ones_like(a), a) if name == "reciprocal" else 1 / np.sqrt(np.float32(a))


def assert_agrees(name, family, dtype, form, fast=False):
    kinds, dtype = CALLS[name][0], np.dtype(dtype)
    full = 256 // dtype.itemsize
    arrays = {f"t{n}": sample(dtype, 12 * full, n) for n in range(1 + kinds.count("t"))}
    if name in ("ln", "sqrt", "rsqrt"):
        arrays["t1"] = abs(arrays["t1"])
    if name in ("div", "reciprocal"):
        arrays[f"t{len(kinds)}"][arrays[f"t{len(kinds)}"] == 0] = 7
    if form == "count":
        count, options = 9 * full + 3, {}
        at = [index := np.arange(count)] * len(arrays)
    else:
        lanes = np.flatnonzero(np.random.default_rng(1).random(min(full, 128)) < 0.6)
        lanes, count = (lanes, words(lanes)) if form == "bits" else (np.arange(29), 29)
        blocks, steps = [2, 3, 0][: len(arrays)], [17, 5, 8][: len(arrays)]
        options = {"repeats": 3, "block_strides": blocks, "repeat_strides": steps}
        at = [places(dtype, lanes, 3, *strides) for strides in zip(blocks, steps, strict=True)]
        index = places(dtype, lanes, 3, 1, 8)
    scalar = [3] * ("s" in kinds)

    def record(b, *tensors):
        getattr(b, name)(*tensors, *scalar, count, **options)

    sources = [array[where] for array, where in zip(arrays.values(), at, strict=True)]
    sources += [np.full(len(index), value, dtype) for value in scalar]
    result = arrays["t0"].copy()
    with np.errstate(over="ignore"):
        values = expected(name, family, index, *sources)
        if family == "310P" and dtype == np.float16:
            values = np.clip(values, -65504, 65504)
        result[at[0]] = values.astype(dtype)
    assert_same(run(family, record, fast=fast, **arrays), result)


# These differ from a call in the default run only in the operation.
ALIKE = ("sub", "mul", "min", "adds", "muls", "mins", "abs", "exp", "sqrt", "leaky_relu", "or_")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ALIKE)) for name in CALLS]
)
def test_each_call_under_a_bit_mask_and_strides(name):
    family = "A2" if types_of(name, "A2") else "950"
    assert_agrees(name, family, types_of(name, family)[0], "bits")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "dtype", "form", "fast"),
    [
        ("sub", "310P", "int32", "count", False),
        ("copy", "950", "int64", "mask", False),
        ("sub", "950", "int8", "count", True),
        ("mul", "950", "int64", "count", True),
        ("div", "950", "uint64", "count", False),
        ("fused_mul_add", "950", "bfloat16", "mask", False),
        ("rsqrt", "950", "float32", "count", True),
        ("create_vec_index", "310P", "int16", "mask", False),
        ("create_vec_index", "A2", "float32", "count", True),
    ],
)
def test_other_widths_and_forms(name, family, dtype, form, fast):
    assert_agrees(name, family, dtype, form, fast)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_each_call_on_every_type(name):
    """The forms take turns. A type that two chips share is run on the older."""
    older = "310P" if types_of(name, "310P") else "A2"
    cases = [(older, dtype) for dtype in types_of(name, older)]
    cases += [("950", t) for t in types_of(name, "950") if t not in types_of(name, older)]
    for turn, (family, dtype) in enumerate(cases, len(name)):
        counted = np.dtype(dtype).itemsize in (1, 8) and name != "copy"
        form = "count" if counted else ("bits", "mask")[turn % 2]
        assert_agrees(name, family, dtype, form, fast=counted and turn % 2)


@pytest.mark.parametrize("family", CHIPS)
def test_a_chip_takes_the_listed_types_and_no_others(family):

    for name, (kinds, *_) in CALLS.items():
        taken = []
        for dtype in NAMES.values():
            b = Builder(CHIPS[family])
            tensor = b.buffer("x", 256, dtype)
            sources = [tensor if kind == "t" else 1 for kind in kinds]
            try:
                getattr(b, name)(tensor, *sources, 8, **({"repeats": 1} if name == "copy" else {}))
            except TypeError:
                continue
            taken += [dtype] * (not list(unsupported(b.finish().recording, b.chip)))
        assert sorted(taken) == sorted(types_of(name, family)), name


@pytest.mark.parametrize(
    ("name", "values", "printed"),
    [
        (
            "reciprocal",
            [-7.152, -7.24, 1.771, -1.339, 4.473],
            [-0.1396, -0.1382, 0.5645, -0.748, 0.2231],
        ),
        ("rsqrt", [0.8335, 2.2, 2.672, 2.312, 5.36], [1.094, 0.676, 0.6113, 0.6562, 0.4316]),
        ("reciprocal", [0.0, -0.0, np.inf, np.nan], [np.inf, -np.inf, 0.0, np.nan]),
        ("rsqrt", [0.0, np.inf, -1.0, np.nan], [np.inf, 0.0, np.nan, np.nan]),
    ],
)
def test_the_coarse_calls_give_the_manuals_examples_and_special_values(name, values, printed):
    def record(b, x):
        getattr(b, name)(x, x, words(range(len(values))), repeats=1)

    assert_same(run("A2", record, x=np.float16(values)), np.float16(printed))


def test_max_keeps_subnormals_where_the_chip_does():
    a, b = np.float32([1e-40, -1e-40, 1e-40, -0.0, np.nan]), np.float32([2e-40, 0, -1, 0, 1])
    larger = run("A2", lambda r, a, b: r.max(a, a, b, 5), a=a, b=b)
    assert_same(larger, np.float32([2e-40, 0, 1e-40, 0, np.nan]))


def test_shifts_follow_the_manuals_examples():
    x = np.array([0b1010101010101010, 17, 15], np.uint16).view(np.int16)
    left = run("A2", lambda b, x: b.shift_left(x, x, 3, 3), x=x)
    assert left.view(np.uint16).tolist() == [0b1101010101010000, 136, 120]
    rounded = run("A2", lambda b, x: b.shift_right(x, x, 5, 3, round_en=True, repeats=1), x=x)
    assert rounded.tolist() == [-683, 1, 0]
    assert run("950", lambda b, x: b.shift_left(x, x, 17, 3), x=x).tolist() == [0, 0, 0]
    assert run("950", lambda b, x: b.shift_right(x, x, 17, 3), x=x).tolist() == [-1, 0, 0]


def test_products_of_float16_add_into_float32():
    d, a = sample("float32", 200), sample("float16", 200, 1)
    squares = run("A2", lambda b, d, a: b.mul_add_dst(d, a, a, 200), d=d, a=a)
    assert_same(squares, d + np.float32(a) ** 2)
    assert_same(run("A2", lambda b, d, a: b.axpy(d, a, 3.0, 200), d=d, a=a), d + np.float32(a) * 3)
    shared = findings(
        "A2", lambda b, d: b.axpy(d, d.reinterpret_cast("float16"), 1.0, 1), "float32"
    )
    assert "may not overlap" in shared


def test_the_950_divides_a_scalar_and_spreads_an_element():
    x = sample("float32", 100)
    assert_same(run("950", lambda b, x: b.divs(x, 2.0, x, 100), x=x), 2 / x)
    spread = run("950", lambda b, d, x: b.duplicate(d, x[8], 100), d=x, x=x)
    assert_same(spread, np.full(100, x[8]))


def test_a_float16_index_rounds_at_each_addition():
    block = np.float16(4000 + np.arange(16))
    repeat = np.concatenate(
        [block := np.float16(block + np.float16(16 * (n > 0))) for n in range(8)]
    )
    wanted = np.concatenate([repeat, repeat + np.float16(128)])
    assert_same(run("A2", lambda b, x: b.create_vec_index(x, 4000, 256), x=0 * wanted), wanted)


def strided(name, sources, **form):
    def record(b, *tensors):
        getattr(b, name)(*tensors[: 1 + sources], *[1] * (name == "muls"), 16, **form)

    return record


@pytest.mark.parametrize(
    ("make", "most", "named"),
    [
        (lambda n: strided("muls", 1, repeats=2, repeat_strides=[n, 8]), 255, "repeat_strides"),
        (lambda n: strided("add", 2, repeats=2, repeat_strides=[8, 8, n]), 255, "repeat_strides"),
        (lambda n: strided("copy", 1, repeats=1, repeat_strides=[8, n]), 4095, "repeat_strides"),
        (lambda n: strided("add", 2, repeats=1, block_strides=[1, n, 1]), 255, "block_strides"),
        (lambda n: strided("abs", 1, repeats=1, block_strides=[1, n]), 65535, "block_strides"),
        (lambda n: strided("abs", 1, repeats=n, repeat_strides=[1, 1]), 255, "repeats"),
        (lambda n: lambda b, d, a, _: b.abs(d, a, n, repeats=1), 128, "mask"),
    ],
)
def test_a_field_ends_where_its_bits_do(make, most, named):
    assert findings("A2", make(most), *["float16"] * 3) == ""
    assert f"the {named} must be" in findings("A2", make(most + 1), *["float16"] * 3)


@pytest.mark.parametrize(("dtype", "most"), [("int16", 16), ("uint32", 32)])
def test_a2_shifts_by_at_most_the_width(dtype, most):
    def by(shift):
        return lambda b, x: b.shift_left(x, x, shift, 8)

    assert findings("A2", by(most), dtype) == findings("950", by(most + 1), dtype) == ""
    assert f"from 0 to {most}" in findings("A2", by(most + 1), dtype)
    assert "got -1" in findings("950", by(-1), dtype)


@pytest.mark.parametrize(
    ("family", "dtype", "record", "said"),
    [
        ("950", "int64", lambda b, x: b.abs(x, x, 8, repeats=1), "only with a count"),
        ("A2", "float16", lambda b, x: b.copy(x, x[128], 8), "no copy in this form"),
        ("950", "int16", lambda b, x: b.shift_right(x, x, 1, 8, round_en=True, repeats=1), "form"),
        ("A2", "float32", lambda b, x: b.abs(x, x, [1, 1], repeats=1), "from 0 to 64"),
        ("A2", "float32", lambda b, x: b.abs(x, x, [1, 0]), "only with repeats"),
        ("A2", "float32", lambda b, x: b.abs(x, x, 9, repeats=1, block_strides=[0, 1]), "of dst"),
        ("950", "float32", lambda b, x: b.exp(x, x, 8, config="ftz"), "no argument 'config'"),
    ],
)
def test_a_form_that_the_chip_lacks_is_named(family, dtype, record, said):
    assert said in findings(family, record, dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "cycles"),
    [
        ("ln", "float16", 4),
        ("ln", "float32", 2),
        ("reciprocal", "float32", 1),
        ("rsqrt", "float16", 1),
    ],
)
def test_a_repeat_takes_the_published_cycles(name, dtype, cycles):
    def time_of(repeats):
        record = strided(name, 1, repeats=repeats, repeat_strides=[0, 0])
        program = program_of("A2", record, d=np.zeros(128, dtype), a=np.zeros(128, dtype))
        return estimate(program).time_us * program.chip["clock_mhz"]

    assert time_of(200) - time_of(100) == pytest.approx(100 * cycles)


@pytest.mark.parametrize("fast", [False, True])
def test_the_second_source_may_stay_on_what_the_first_repeat_wrote(fast):
    a = np.arange(192, dtype=np.int32)
    found = run(
        "A2",
        lambda b, d, x: b.add(d, x, d, 64, repeats=3, repeat_strides=(8, 8, 0)),
        fast=fast,
        d=np.ones_like(a),
        x=a,
    )
    first = a[:64] + 1
    assert_same(found, np.concatenate([first, a[64:128] + first, a[128:] + first]))


@pytest.mark.parametrize(
    ("dtype", "dst_at", "strides", "allowed"),
    [
        ("float16", 0, (0, 8, 0), True),
        ("float32", 64, (0, 8, 8), True),
        ("float32", 72, (0, 8, 8), False),
        ("float32", 64, (8, 8, 8), False),
        ("int16", 0, (0, 8, 0), False),
    ],
)
def test_only_some_types_and_strides_accumulate_across_repeats(dtype, dst_at, strides, allowed):
    def record(b, d, x):
        b.max(d[dst_at], x, d, 64, repeats=3, repeat_strides=strides)

    assert ("overlap" not in findings("A2", record, dtype, dtype)) == allowed


def test_a_count_that_a_loop_takes_below_zero_is_reported():
    def from_count(first):
        def record(b, x):
            for i in b.repeat(3):
                b.abs(x, x, first - 8 * i)

        return findings("A2", record, "float32")

    assert from_count(16) == ""
    assert "its count is -1" in from_count(15)
