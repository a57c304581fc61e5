"""Gathers, Brcb and the transposes against NumPy written from the vendor's manual."""

import jax
import ml_dtypes
import numpy as np
import pytest

from npu_model import execute
from npu_model.tile import Builder
from tests.npu_model.isa.in_ub import (
    A2,
    A950,
    P310,
    assert_same_bits,
    findings,
    inputs_of,
    lanes_in,
    program_of,
    repeat_of,
    run,
    values,
)

ROOM = np.zeros(1024, np.float32)
SLOW = pytest.mark.slow
WIDTHS = [(P310, "float16"), (A2, "uint32"), pytest.param(A950, "int8", marks=SLOW)]
ALL_WIDTHS = [*WIDTHS, pytest.param(A950, "int64", marks=SLOW), (A2, ml_dtypes.bfloat16)]


@pytest.mark.parametrize("fast", [False, pytest.param(True, marks=SLOW)])
@pytest.mark.parametrize(("chip", "dtype"), ALL_WIDTHS)
def test_brcb_fills_a_block_with_each_value(chip, dtype, fast):
    a, old = values(dtype, 96), values(dtype, 256 * 32 // np.dtype(dtype).itemsize, 1)
    expected = old.reshape(256, -1).copy()
    for n in range(96):
        expected[n // 8 * 17 + n % 8 * 2] = a[n]
    calls = lambda b, d, s: b.brcb(d, s, 12, dst_block_stride=2, dst_repeat_stride=17)  # noqa: E731
    assert_same_bits(run(chip, calls, old, a, fast=fast)[0], expected.ravel())


@pytest.mark.parametrize(("chip", "dtype"), ALL_WIDTHS)
def test_gather_reads_at_byte_offsets(chip, dtype):
    a, old, size = values(dtype, 512), values(dtype, 512, 1), np.dtype(dtype).itemsize
    places, full = np.random.default_rng(2).integers(0, 500, 512), 256 // size
    offsets, expected = (places * size).astype(np.uint32), old.copy()
    expected[:300] = a[places[:300] + 3]
    found = run(chip, lambda b, *t: b.gather(*t, 3 * size, 300), old, a, offsets)[0]
    assert_same_bits(found, expected)
    if size > 1:
        mask, expected = [0xF00F_0106, 0], old.copy()
        lanes = np.flatnonzero(lanes_in(mask, full))
        for n in range(3):
            expected[n * 9 * full // 8 + lanes] = a[places[n * full + lanes]]
        calls = lambda b, *t: b.gather(*t, 0, mask, repeats=3, dst_repeat_stride=9)  # noqa: E731
        assert_same_bits(run(chip, calls, old, a, offsets)[0], expected)


@pytest.mark.parametrize(
    ("chip", "offset", "message"),
    [
        (A2, 192 * 1024 - 4096, "outside UB"),
        (A2, 2**32 - 2, "outside UB"),
        (A2, 7, "byte 4103 of UB, in the middle of an element"),
        (A950, 2**17, "more than the call takes"),
    ],
)
def test_a_bad_offset_is_an_error_unless_its_lane_is_unused(chip, offset, message):
    arrays = [ROOM.view(np.float16), ROOM.view(np.float16), np.zeros(16, np.uint32)]
    arrays[2][9] = offset
    run(chip, lambda b, *t: b.gather(*t, 0, 9), *arrays)
    with pytest.raises(ValueError, match=f"gather at .*test_rearrange.*{message}"):
        run(chip, lambda b, *t: b.gather(*t, 0, 10), *arrays)


def test_under_jit_a_bad_offset_spoils_the_outputs_of_its_own_run():
    arrays = [ROOM, ROOM + 1, np.zeros(8, np.uint32)]
    program = program_of(P310, lambda b, *t: b.gather(*t, 0, 8), arrays)
    outputs = jax.jit(jax.vmap(lambda bad: execute(program, inputs_of(arrays) | {"in2": bad})))
    good, spoilt = np.asarray(outputs(np.array([[4] * 8, [2**20] * 8], np.int32))["out0"]).view(
        "f4"
    )
    assert (good[:9].tolist(), np.isnan(spoilt).all()) == ([1] * 8 + [0], True)


def gathered(chip, a, selects, count, repeats, strides):
    """GatherMask. `selects(repeat, lanes)` gives the pattern."""
    full = 256 // a.itemsize
    sizes = [count or full] * repeats
    if count and chip == P310:
        sizes = [min(full, count - first) for first in range(0, count, full)]
    parts = [repeat_of(a, n, *strides, lanes)[selects(n, lanes)] for n, lanes in enumerate(sizes)]
    return np.concatenate(parts)


def assert_gathers(chip, dtype, pattern, selects, count, *more, fast=False):
    a, old = values(dtype, 2048), values(dtype, 2048, 1)
    repeats = 1 if count and chip == P310 else 3

    def calls(b, dst, kept, src, tensor=None):
        strides = {"src_block_stride": 2, "src_repeat_stride": 5, "pattern_repeat_stride": 1}
        number = b.gather_mask(dst, src, pattern or tensor, count, repeats=repeats, **strides)
        b.set_value(kept, 0, number)

    found, kept, *_ = run(chip, calls, old, np.zeros(8, np.int32), a, *more, fast=fast)
    expected = gathered(chip, a, selects, count, repeats, (2, 5))
    assert kept[0] == len(expected)
    assert_same_bits(found, np.concatenate([expected, old[len(expected) :]]))


@pytest.mark.parametrize("fast", [False, pytest.param(True, marks=SLOW)])
@pytest.mark.parametrize(("chip", "dtype"), WIDTHS)
def test_gather_mask_has_seven_patterns_of_its_own(chip, dtype, fast):
    patterns = ["10", "01", "1000", "0100", "0010", "0001", "1"][: 6 if chip == P310 else 7]
    for number, pattern in enumerate(patterns, start=1):
        selects = lambda _, lanes: np.resize([bit == "1" for bit in pattern], lanes)  # noqa: B023, E731
        for count in (None, 270):
            assert_gathers(chip, dtype, number, selects, count, fast=fast)


@pytest.mark.parametrize(
    "count", [150, pytest.param(None, marks=SLOW), pytest.param(5, marks=SLOW)]
)
@pytest.mark.parametrize(("chip", "dtype"), WIDTHS)
def test_gather_mask_takes_a_tensor_of_bits(chip, dtype, count):
    words = values(f"uint{8 * np.dtype(dtype).itemsize}", 128, 2)
    every_bit = np.unpackbits(words.view(np.uint8), bitorder="little").astype(bool)
    assert_gathers(chip, dtype, None, lambda n, lanes: every_bit[256 * n :][:lanes], count, words)


def test_gather_mask_works_in_place():
    a = values("float32", 256)
    found = run(A2, lambda b, t: b.gather_mask(t, t, 2, repeats=4), a)[0]
    assert_same_bits(found[:128], a[1::2])


def test_gathered_lanes_that_do_not_fit_are_an_error():
    def run_with(kept):
        words = np.packbits(np.arange(256) < kept, bitorder="little").view(np.uint32)
        return run(A2, lambda b, d, *t: b.gather_mask(d[8], *t), ROOM[:24], ROOM + 1, words)[0]

    assert run_with(16).sum() == 16
    with pytest.raises(ValueError, match="do not fit in ub0"):
        run_with(17)


def test_gathered_lanes_that_leave_ub_are_an_error():
    b = Builder(A2)
    a, words = b.buffer("a", 64, "float32"), b.buffer("words", 8, "uint32")
    last = b.buffer("last", 64, "float32", at=b.chip.ub_bytes - 256)
    for i in b.repeat(2):
        b.gather_mask(last[8 * i], a, words)  # unwritten, so every bit is set
    with pytest.raises(ValueError, match="do not fit in last"):
        execute(b.finish(), {})


def test_transpose_works_in_place_too():
    a = values("int16", 256).reshape(16, 16)
    found = run(A2, lambda b, d, s: (b.transpose(d, s), b.transpose(s, s)), 0 * a, a)
    np.testing.assert_array_equal(found, [a.T, a.T])
    with pytest.raises(TypeError, match="does not take float32"):
        program_of(A2, lambda b, t: b.transpose(t, t), [ROOM])


EVEN, PAIRS = [3 * n for n in range(16)], [5 * (n // 2) + n % 2 for n in range(16)]
SHUFFLED = [3 * (7 * n % 16) for n in range(16)]


@pytest.mark.parametrize(
    ("dtype", "dst_blocks", "repeats", "halves"),
    [
        ("float16", EVEN, 2, (False, False)),
        ("float16", EVEN, 1, (True, True)),
        ("float32", EVEN, 2, (False, False)),
        ("float32", PAIRS, 2, (False, False)),
        ("int8", EVEN, 2, (True, False)),
        ("uint8", EVEN, 2, (False, True)),
        *(
            pytest.param(dtype, SHUFFLED, 2, (True, False), marks=SLOW)
            for dtype in ("int8", "int16", "float32")
        ),
    ],
)
def test_trans_data_to_5hd_transposes_two_lists_of_blocks(dtype, dst_blocks, repeats, halves):
    block = 32 // np.dtype(dtype).itemsize
    a, old = (values(dtype, 64 * block, seed).reshape(64, block) for seed in (0, 1))
    expected, src_blocks = old.copy(), np.arange(16) * 2
    to, of = (slice(16 * half, 16 * half + 16) if block == 32 else slice(None) for half in halves)
    for n in [1] if repeats == 1 else range(repeats):
        expected[np.add(dst_blocks, 2 * n), to] = a[src_blocks + n, of].T.reshape(16, -1)

    def calls(b, dst, src):
        lists = [dst[n * block] for n in dst_blocks], [src[n * block] for n in src_blocks.tolist()]
        b.trans_data_to_5hd(*lists, repeats, repeat_strides=(2, 1), high_halves=halves)

    assert_same_bits(run(A2, calls, old, a)[0], expected)


@pytest.mark.parametrize(
    ("chip", "call", "most"),
    [
        (A2, lambda b, t, n: b.brcb(t, t, n), 255),
        (A2, lambda b, t, n: b.brcb(t, t, 1, dst_repeat_stride=n), 65535),
        (A2, lambda b, t, n: b.brcb(t, t, 1, dst_block_stride=2 - n), 1),
        (A2, lambda b, t, n: b.gather(t, t, t.reinterpret_cast("uint32"), 0, n, repeats=1), 64),
        (A2, lambda b, t, n: b.gather(t, t, t.reinterpret_cast("uint32"), 0, 8, repeats=n), 255),
        (A2, lambda b, t, n: b.gather_mask(t, t, n), 7),
        (P310, lambda b, t, n: b.gather_mask(t, t, n), 6),
        (P310, lambda b, t, n: b.gather_mask(t, t, 1, repeats=n), 255),
        (A2, lambda b, t, n: b.gather_mask(t, t, 1, repeats=n), 65535),
        (A2, lambda b, t, n: b.gather_mask(t, t, 1, src_block_stride=n), 255),
        (A2, lambda b, t, n: b.gather_mask(t, t, 1, 2 - n), 1),
        (
            A2,
            lambda b, t, n: b.trans_data_to_5hd([t] * 16, [t] * 16, n, repeat_strides=(0, 0)),
            255,
        ),
        (
            A2,
            lambda b, t, n: b.trans_data_to_5hd([t] * 16, [t] * 16, 2, repeat_strides=(0, n)),
            65535,
        ),
    ],
)
def test_each_field_has_its_range(chip, call, most):
    program_of(chip, lambda b, t: call(b, t, most), [ROOM])
    with pytest.raises(ValueError, match="must be"):
        program_of(chip, lambda b, t: call(b, t, most + 1), [ROOM])


def gather_from_bases(b, dst, src, bases):
    for (base,) in b.each([(base,) for base in bases]):
        b.gather(dst, src, src.reinterpret_cast("uint32"), base, 8)


def turn_images(b, dst, src, work, shape, kind="nchw2nhwc"):
    b.transpose(dst, src, kind=kind, shape=shape, work=work)


def turn(b, dst, src, stride=0):
    b.trans_data_to_5hd(dst, src, 1, row_strides=(1, 2), repeat_strides=(stride, 0))


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        (lambda b, d, s: b.brcb(d, d, 1), ["overlap"]),
        (lambda b, d, s: b.gather_mask(d, s[1], 1), ["misaligned"]),
        (lambda b, d, s: b.gather(d, s, s.reinterpret_cast("uint32"), 2, 8), ["unsupported"]),
        (lambda b, d, s: b.gather(d, d, s.reinterpret_cast("uint32"), 0, 8), ["unsupported"]),
        (lambda b, d, s: b.gather(d, s[8], s.reinterpret_cast("uint32"), -4, 8), ["unsupported"]),
        (lambda b, d, s: b.gather(d, s[1], s.reinterpret_cast("uint32"), 0, 8), ["misaligned"]),
        (lambda b, d, s: gather_from_bases(b, d, s, [0, 4, 12]), []),
        (lambda b, d, s: gather_from_bases(b, d, s, [0, 4, 6]), ["unsupported"]),
        (lambda b, d, s: turn_images(b, d, s[512], s, (1, 2, 2, 4)), []),
        (lambda b, d, s: turn_images(b, d, d, s, (1, 2, 2, 4)), ["overlap"]),
        (lambda b, d, s: turn(b, d, s), []),
        (lambda b, d, s: turn(b, d[4], s), ["misaligned"]),
        (lambda b, d, s: turn(b, d, s, stride=16), ["unsupported"]),
        (
            lambda b, d, s: turn(b, *(t.reinterpret_cast("bfloat16") for t in (d, s))),
            ["unsupported"],
        ),
    ],
)
def test_check_reports_what_the_manual_forbids(calls, expected):
    assert findings(A2, calls, ROOM, ROOM) == expected


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_of_lanes_that_coincide_the_last_is_stored(dtype, fast):
    a = values(dtype, 256)
    block = 32 // a.itemsize
    calls = lambda b, d, s: b.copy(d, s, 7 * block + 3, repeats=2, block_strides=(0, 1))  # noqa: E731
    found = run(A2, calls, np.ones_like(a), a, fast=fast)[0].reshape(-1, 8, block)
    blocks = a.reshape(found.shape)
    assert_same_bits(found[:2, 0], np.hstack([blocks[:2, 7, :3], blocks[:2, 6, 3:]]))
    assert (found[:, 1:] == 1).all()


def test_a_write_past_a_tensor_warns_and_one_past_a_memory_is_an_error():
    b = Builder(P310)
    ub = b.buffer("ub", 16, "float32")
    b.data_copy(b.output("y", 12, "float32"), ub, 16)
    program = b.finish()
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="writes 16 bytes past the end of y"):
            execute(program, {})
    b.duplicate(ub[b.chip.capacity("UB") // 4 - 8], 0.0, 9)
    with pytest.raises(ValueError, match="lies outside the memory"):
        execute(b.finish(), {})


@pytest.mark.parametrize(
    ("chip", "dtype", "kind", "work_bytes"),
    [
        (A2, "float16", "nchw2nhwc", 5 * 512),
        (A950, "int8", "nhwc2nchw", 7 * 1024),
        (P310, "float32", "nhwc2nchw", 32),
    ],
)
def test_transpose_moves_the_channels_of_images(chip, dtype, kind, work_bytes):
    first = values(dtype, 2 * 3 * 4 * 8).reshape(2, 3, 4, 8)
    last = np.ascontiguousarray(first.transpose(0, 2, 3, 1))
    a, expected = (first, last) if kind == "nchw2nhwc" else (last, first)
    calls = lambda b, *t: turn_images(b, *t, first.shape, kind)  # noqa: E731
    work = np.zeros(work_bytes, np.uint8)
    assert_same_bits(run(chip, calls, np.zeros_like(expected), a, work)[0], expected)
    if chip != P310:
        assert findings(chip, calls, expected, a, work[32:]) == ["out-of-bounds"]


@pytest.mark.parametrize("shape", [(65536, 0, 2, 4), (0, 4096, 2, 4), (0, 1, 64, 64), (1, 1, 2, 2)])
def test_images_have_their_limits(shape):
    for largest in ((65535, 0, 2, 4), (0, 4095, 8, 511)):
        program_of(A2, lambda b, t: turn_images(b, t, t, t, largest), [ROOM])  # noqa: B023
    with pytest.raises(ValueError, match="must be"):
        program_of(A2, lambda b, t: turn_images(b, t, t, t, shape), [ROOM])


def test_the_repeats_of_brcb_may_depend_on_a_loop():
    def calls(b, d, s):
        for i in b.repeat(2):
            b.brcb(d[64 * i], s, i + 1)

    a = values("float32", 16)
    found = run(A2, calls, np.zeros(192, np.float32), a)[0]
    assert_same_bits(found, np.repeat(np.concatenate([a[:8], a]), 8))
