"""Cast's pairs, modes and values, against rounding done by searching among a type's values."""

import functools

import jax
import numpy as np
import pytest

from npu_model import EXACT, Arithmetic
from npu_model.isa import cast
from npu_model.isa.instruction import Context
from tests.npu_model.isa.lanewise import assert_same, findings, places, run, sample, words

PAIRS = {
    (*map(np.dtype, pair.split("/")), "rint" if mode == "none" else mode)
    for (_, pair), options in cast.CAST.options_by_type.items()
    for mode in options["round_mode"]
}
QUICK = ("float16 int8", "int16 float16", "float32 float16")
EXACTLY = object  # Python's integers and floats compare without rounding


def chosen(x, below, above, below_is_even, mode):
    """One of the two neighbours of each `x`."""
    tie, nearer = x - below == above - x, x - below < above - x
    down = {
        "rint": np.where(tie, below_is_even, nearer),
        "round": np.where(tie, x < 0, nearer),
        "floor": True,
        "ceil": False,
        "trunc": x > 0,
        "odd": ~below_is_even,
    }[mode]
    return np.where((x == below) | down, below, above)


def whole(x, mode):
    below = np.floor(x)
    return np.copysign(chosen(x, below, below + 1, below % 2 == 0, mode), x)


def to_float(source, dtype, mode):
    x = source.astype(np.float64)
    near = x.astype(dtype)
    if source.dtype == np.int64:
        x, number = source.astype(EXACTLY), np.frompyfunc(int, 1, 1)
    else:
        # Rounding to nearest takes infinity for the next power of two.
        beyond = 2.0 ** (16 if dtype == np.float16 else 128)

        def number(v):
            return np.clip(v.astype(np.float64), -beyond, beyond)

    below = np.where(number(near) > x, np.nextafter(near, dtype.type(-np.inf)), near)
    below = np.where(near == np.inf, np.nextafter(near, dtype.type(0)), below).astype(dtype)
    above = np.nextafter(below, dtype.type(np.inf)).astype(dtype)
    even = below.view(f"uint{8 * dtype.itemsize}") % 2 == 0
    result = chosen(x, number(below), number(above), even, mode).astype(np.float64)
    if mode in ("ceil", "trunc", "odd"):
        result = np.where(below == -np.inf, above.astype(np.float64), result)
    x = source.astype(np.float64)
    return np.where(np.isfinite(x), np.copysign(result, x), x).astype(dtype)


@np.errstate(all="ignore")
def converted(source, dtype, mode):
    if dtype == source.dtype:
        return whole(source.astype(np.float64), mode).astype(dtype)
    if dtype.kind not in "iu":
        return to_float(source, dtype, mode)
    if source.dtype.kind not in "iu":
        source = whole(np.clip(np.nan_to_num(source.astype(np.float64)), -1e30, 1e30), mode)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype == np.int64:
        return np.array([min(max(int(v), least), most) for v in source.tolist()], dtype)
    return np.clip(source.astype(np.float64), least, most).astype(dtype)


@functools.cache
@np.errstate(all="ignore")
def sources(dtype):
    """Every value of a narrow type. Of a wide one: ties, neighbours, edges and random bits."""
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(f"uint{8 * dtype.itemsize}").view(dtype)
    rng, bits = np.random.default_rng(0), 8 * dtype.itemsize
    random = rng.integers(0, 2**bits, 4096, f"uint{bits}")
    dropped = rng.integers(1, bits - 1, 4096).astype(random.dtype)
    ties = (random >> dropped | 1) << dropped
    if dtype == np.float32:
        edges = [0, 0.5, 1.5, 2.5, 65504, 65520, 2**-25, 2**15 - 0.5, 2**31, 2**63, 3.4e38, np.inf]
        halves = np.float32([*edges, *(rng.integers(0, 2**16, 500) / 2)])
        ties = np.concatenate([ties, *(each.view(np.uint32) for each in (halves, -halves))])
    else:
        powers = random.dtype.type(1) << np.arange(bits, dtype=random.dtype)
        ties = np.concatenate([ties, ties >> dropped[::-1], powers, -powers])
    return np.concatenate([random, ties - 1, ties, ties + 1]).view(dtype)


def meaning(source, dtype, mode, arithmetic=EXACT):
    x = Context(arithmetic, dtype, {"round_mode": mode}, {}, (), None)
    with jax.enable_x64(8 in (dtype.itemsize, source.itemsize)):
        return np.asarray(jax.jit(lambda a: x.stored(cast.convert(x, a)))(source))


def case(dtype, source, mode):
    marks = () if f"{source} {dtype}" in QUICK else pytest.mark.slow
    return pytest.param(dtype, source, mode, id=f"{source}-{dtype}-{mode}", marks=marks)


@pytest.mark.parametrize(("dtype", "source", "mode"), [case(*p) for p in sorted(PAIRS, key=str)])
def test_every_pair_in_every_mode(dtype, source, mode):
    values = sources(source)
    assert_same(meaning(values, dtype, mode), converted(values, dtype, mode))


@pytest.mark.parametrize(
    ("value", "dtype", "results"),
    [
        (np.int16(2**12 + 2), "float16", [4096, 4096, 4100, 4100, 4096]),
        (np.float16(-1.5), "int32", [-2, -2, -1, -2, -1]),
        (np.float16(127.5), "int8", [127] * 5),
        (np.int32(2**25 + 3), "float32", [2**25 + n for n in (4, 0, 4, 4, 0)]),
        (np.float32(0.5), "float32", [0, 0, 1, 1, 0]),
        (np.int64(2**35 + 2**12 + 2**11), "float32", [2**35 + 2**n for n in (13, 12, 13, 13, 12)]),
    ],
)
def test_the_reference_gives_the_manuals_examples(value, dtype, results):
    modes = ("rint", "floor", "ceil", "round", "trunc")
    assert [converted(np.array([value]), np.dtype(dtype), mode)[0] for mode in modes] == results


def test_the_310p_saturates_floats_too():
    values, saturating = np.float32([1e9, -np.inf, np.nan]), Arithmetic(narrowing="saturate")
    for mode in ("none", "odd"):
        assert meaning(values, np.dtype("float16"), mode, saturating).tolist() == [65504, -65504, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "source", "mode", "fast"),
    [
        ("310P", "int8", "float16", "round", False),
        ("A2", "int64", "float32", "floor", True),
        ("A2", "float32", "int64", "ceil", False),
        ("950", "int32", "int8", None, True),
        ("950", "uint8", "int32", None, True),
    ],
)
def test_a_count_of_elements_between_two_widths(family, dtype, source, mode, fast):
    d, a = sample(dtype, 700), sample(source, 700, 1)
    result = run(family, lambda b, d, a: b.cast(d, a, 601, round_mode=mode), fast=fast, d=d, a=a)
    assert_same(result, np.concatenate([converted(a[:601], d.dtype, mode), d[601:]]))


def test_the_wider_type_sizes_a_repeat():
    d, a, lanes = sample("int16", 512), sample("float32", 512), [0, 5, 17, 40, 63]

    def record(b, d, a):
        b.cast(d, a, words(lanes), round_mode="trunc", repeats=3, block_strides=[1, 2])

    result = d.copy()
    result[places("int16", lanes, 3, 1, 4)] = a[places("float32", lanes, 3, 2, 8)]
    assert_same(run("A2", record, d=d, a=a), result)


@pytest.mark.parametrize(
    ("family", "dtype", "source", "has", "lacks"),
    [
        ("310P", "float16", "float32", "odd", "rint"),
        ("310P", "int8", "float16", "none", "rint"),
        ("310P", "int16", "float16", "rint", "floor"),
        ("310P", "int32", "float32", "round", "none"),
        ("A2", "bfloat16", "float32", "rint", "none"),
        ("A2", "float32", "float16", "none", "rint"),
        ("A2", "int32", "float32", "trunc", "odd"),
        ("950", "float32", "int32", "rint", "none"),
    ],
)
def test_a_mode_that_the_chip_lacks_is_reported(family, dtype, source, has, lacks):
    def said(mode):
        return findings(family, lambda b, d, a: b.cast(d, a, 64, round_mode=mode), dtype, source)

    assert said(has) == said(None) == ""
    assert f"has no round_mode '{lacks}'" in said(lacks)


@pytest.mark.parametrize(
    ("dtype", "source", "options", "said"),
    [
        ("int8", "float32", {}, "does not take int8 from float32"),
        ("int32", "int8", {}, "takes no int32 from int8"),
        ("float32", "float32", {}, "give a round_mode"),
        ("float16", "float32", {"round_mode": "hybrid"}, "round_mode must be"),
        ("float16", "int32", {}, "set_deq_scale"),
    ],
)
def test_other_casts_are_refused(dtype, source, options, said):
    assert said in findings("A2", lambda b, d, a: b.cast(d, a, 64, **options), dtype, source)


def test_int32_becomes_float16_through_the_latest_scale():
    def record(b, d, a):
        for part, scale in enumerate((0.3, 2.0**-10)):
            b.set_deq_scale(scale)
            b.cast(d[64 * part], a[64 * part], 64)

    a = sample("int32", 128) >> 15
    scales = np.repeat(np.float16([0.3, 2.0**-10]), 64)
    result = run("A2", record, d=np.zeros(128, np.float16), a=a)
    assert_same(result, np.float16(np.float32(a) * scales))


def test_int4_is_packed_low_half_first():
    a, d = sample("float16", 300), sample("uint8", 160)
    values = np.clip(np.floor(a), -8, 7).astype(int)
    packed = (values[::2] & 15 | (values[1::2] & 15) << 4).astype(np.uint8)

    def pack(count, **form):
        return lambda b, d, a: b.cast(d, a, count, round_mode="floor", int4=True, **form)

    assert_same(run("A2", pack(300), d=d, a=a), np.concatenate([packed, d[150:]]))
    back = run("A2", lambda b, a, d: b.cast(a, d, 300, int4=True), a=a, d=packed)
    assert_same(back, values.astype(np.float16))
    masked, kept = d.copy(), [1, 40, 65, 104]
    masked[kept] = packed[kept]
    assert_same(run("A2", pack(words([2, 3, 80, 81]), repeats=2), d=d, a=a), masked)
    assert "a multiple of 2" in findings("A2", pack(299), "uint8", "float16")
    assert "both halves" in findings("A2", pack([0b1110, 0], repeats=1), "uint8", "float16")


@pytest.mark.parametrize("mode", ["rint", "floor", "ceil", "round", "trunc"])
def test_every_float16_becomes_an_int4(mode):
    values = sources(np.dtype("float16"))
    x = Context(EXACT, np.dtype("uint8"), {"round_mode": mode}, {}, [values == values] * 2, None)
    packed = cast.pack_int4(x, values).values
    unpacked = cast.unpack_int4(x._replace(dtype=np.dtype("int16")), packed)
    assert_same(unpacked, np.clip(converted(values, np.dtype("int16"), mode), -8, 7))
