"""The reductions against NumPy written from the vendor's manual."""

import functools

import numpy as np
import pytest

from npu_model import check, estimate, execute
from npu_model.tile import Builder
from tests.npu_model.isa.in_ub import (
    A2,
    A950,
    CHIPS,
    P310,
    assert_same_bits,
    bits,
    findings,
    lanes_in,
    program_of,
    repeat_of,
    run,
    values,
)

FLOATS, HOLES = ("float16", "float32"), [0xF0F0_0000_00FF_0106, 0]
ROOM = np.zeros(4096, np.float32)
FIND = {"max": np.argmax, "min": np.argmin}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def tree(terms):
    terms = np.concatenate([terms, np.zeros(2 ** (len(terms) - 1).bit_length(), terms.dtype)])
    while len(terms) > 1:
        terms = np.append(terms, terms[:1] * 0)[: len(terms) + len(terms) % 2]
        terms = terms[0::2] + terms[1::2]
    return terms[0]


@pytest.mark.parametrize(
    ("chip", "dtype", "result"),
    [
        (P310, "float32", "float32"),
        (A2, "float16", "float16"),
        (A950, "int16", "int32"),
        slow(A950, "uint16", "uint32"),
        slow(A950, "int32", "int32"),
        slow(A950, "uint32", "uint32"),
    ],
)
def test_a_repeat_is_summed_as_a_tree(chip, dtype, result):
    a, old = values(dtype, 1024), values(result, 16, 1)
    for mask in (256 // a.itemsize, 37, HOLES):
        strides = {"dst_repeat_stride": 2, "src_block_stride": 2, "src_repeat_stride": 3}
        calls = lambda b, d, s: b.whole_reduce_sum(d[1], s, mask, 3, **strides)  # noqa: B023, E731
        expected, used = old.copy(), lanes_in(mask, 256 // a.itemsize)
        expected[1:7:2] = [
            tree(np.where(used, repeat_of(a, n, 2, 3), 0).astype(result)) for n in range(3)
        ]
        assert_same_bits(run(chip, calls, old, a)[0], expected)


@pytest.mark.parametrize(
    ("chip", "dtype", "kind", "order"),
    [
        (P310, "float16", "max", "value_index"),
        (P310, "float32", "min", "index_value"),
        (A2, "float16", "min", "index"),
        (A950, "int16", "max", "value"),
        *(
            slow(A950, dtype, kind, order)
            for dtype in (*FLOATS, "int16", "uint16", "int32", "uint32")
            for kind, order in [
                ("max", "index"),
                ("max", "index_value"),
                ("min", "value"),
                ("min", "value_index"),
            ]
        ),
    ],
)
def test_the_extreme_of_a_repeat_comes_with_its_first_lane(chip, dtype, kind, order):
    a = np.resize(values(dtype, 11), 1024)  # so that every extreme recurs
    for mask in (256 // a.itemsize, HOLES):
        lanes, expected = np.flatnonzero(lanes_in(mask, 256 // a.itemsize)), b""
        for n in range(3):
            repeat = repeat_of(a, n, 2, 3)
            lane = lanes[FIND[kind](repeat[lanes])]
            index = np.array(lane, "uint32" if order == "index" else bits(a).dtype)
            stored = b"".join(
                {"value": repeat[lane], "index": index}[p].tobytes() for p in order.split("_")
            )
            expected += stored + bytes(len(stored))

        def calls(b, dst, src, mask=mask):
            strides = {"dst_repeat_stride": 2, "src_block_stride": 2, "src_repeat_stride": 3}
            getattr(b, f"whole_reduce_{kind}")(dst, src, mask, 3, order=order, **strides)

        found = run(chip, calls, np.zeros(32, dtype), a)[0].tobytes()
        assert found == expected.ljust(len(found), b"\0")


def test_extremes_tell_subnormals_apart_and_keep_a_nan():
    a = np.zeros((3, 64), np.float32)
    a[0, [5, 9]], a[1, [3, 4]], a[2, 0] = (-1e-45, -3e-45), (-np.inf, np.nan), -0.0
    calls = lambda b, d, s: b.whole_reduce_min(d, s, 64, 3, order="index_value")  # noqa: E731
    found = run(A2, calls, np.zeros(8, np.float32), a)[0]
    assert bits(found)[0:6:2].tolist() == [9, 4, 0]
    assert_same_bits(found[1:6:2], [-3e-45, np.nan, -0.0])


@pytest.mark.parametrize(
    ("chip", "dtype", "call"),
    [
        (A2, "float32", "block_reduce_sum"),
        (A950, "float16", "block_reduce_max"),
        (P310, "float16", "pair_reduce_sum"),
        *(
            slow(chip, dtype, call)
            for chip in (A2, A950)
            for dtype in FLOATS
            for call in (
                "block_reduce_sum",
                "block_reduce_max",
                "block_reduce_min",
                "pair_reduce_sum",
            )
        ),
    ],
)
def test_blocks_and_pairs_outside_the_mask_are_skipped_or_filled(chip, dtype, call):
    a, old = values(dtype, 1024), values(dtype, 384, 1)
    full, terms = 256 // a.itemsize, 2 if "pair" in call else 32 // a.itemsize
    join, empty = {"sum": (tree, 0), "max": (max, -np.inf), "min": (min, np.inf)}[call[-3:]]
    for mask in (full, 19, HOLES):
        expected, used = old.copy(), lanes_in(mask, full).reshape(-1, terms)
        for n in range(3):
            for group, (x, on) in enumerate(
                zip(repeat_of(a, n, 2, 3).reshape(used.shape), used, strict=True)
            ):
                if on.any() or chip == A950:
                    expected[2 * n * len(used) + group] = join(np.where(on, x, empty).astype(dtype))

        def calls(b, dst, src, mask=mask):
            strides = {"dst_repeat_stride": 2, "src_block_stride": 2, "src_repeat_stride": 3}
            getattr(b, call)(dst, src, mask, 3, **strides)

        assert_same_bits(run(chip, calls, old, a)[0], expected)


def library_sum(chip, a):
    """The order of each chip's ReduceSum with a count."""
    full = 256 // a.itemsize
    repeats = np.pad(a, (0, -len(a) % full)).reshape(-1, full)
    sums = np.array([tree(repeat) for repeat in repeats])
    if chip == A2:
        return functools.reduce(np.add, sums)
    if chip == A950 and len(repeats) <= 4:
        return tree(np.array([tree(lane) for lane in repeats.T]))
    return (
        tree(sums[:-1]) + sums[-1]
        if chip == P310 and len(a) % full < len(a) > full and len(a) % full
        else tree(sums)
    )


@pytest.mark.parametrize(
    ("dtype", "counts"),
    [
        ("float32", (200, 4500)),
        slow("float32", (1, 64, 65, 256, 257, 20000)),
        slow("float16", (100, 500, 1000)),
    ],
)
@pytest.mark.parametrize("chip", CHIPS)
def test_reduce_sum_adds_in_the_order_of_its_chip(chip, dtype, counts):
    for count in counts:
        a = values(dtype, count + -count % 16, count)
        calls = lambda b, d, s, w: b.reduce_sum(d[3], s, w, count)  # noqa: B023, E731
        found, kept, _ = run(chip, calls, np.zeros(16, dtype), a, np.zeros(320, dtype))
        assert_same_bits(found[:5], [0, 0, 0, library_sum(chip, a[:count]), 0])
        assert_same_bits(kept, a)


def test_the_orders_of_the_chips_differ():
    rows = [values("float32", 200, seed) for seed in range(20)]
    assert len({tuple(library_sum(chip, row) for row in rows) for chip in (A2, A950)}) == 2


@pytest.mark.parametrize("repeats", [1, 5, 300])
@pytest.mark.parametrize("chip", CHIPS)
def test_reduce_sum_with_a_mask_is_a_tree_over_the_repeats(chip, repeats):
    a, used = values("float32", 2464), lanes_in(HOLES, 64)
    calls = lambda b, s, w: b.reduce_sum(w, s, w, HOLES, repeats=repeats, src_repeat_stride=1)  # noqa: E731
    sums = [tree(np.where(used, repeat_of(a, n, 1, 1), 0)) for n in range(repeats)]
    assert_same_bits(run(chip, calls, a, ROOM[:304])[1][:1], [tree(np.array(sums))])


@pytest.mark.parametrize(
    ("chip", "dtype", "kind", "counts"),
    [
        (A2, "float32", "max", (200,)),
        (P310, "float16", "min", (100, 9000)),
        (A950, "int64", "min", (100,)),
        slow(P310, "float32", "max", (1, 64, 65, 128, 4160, 20000)),
        slow(A2, "float16", "max", (129, 40000)),
        *(slow(A950, dtype, "max", (300,)) for dtype in ("int16", "uint32", "uint64", *FLOATS)),
    ],
)
def test_reduce_max_and_min_find_the_first_extreme_with_their_source_as_work(
    chip, dtype, kind, counts
):
    for count in counts:
        a = values(dtype, count + -count % 16, count)
        place = FIND[kind](a[:count])
        a[count - 1] = a[place]
        calls = lambda b, d, s: getattr(b, f"reduce_{kind}")(d, s, s, count, index=True)  # noqa: B023, E731
        found = run(chip, calls, np.zeros(16, dtype), a)[0]
        assert (found[0], bits(found)[1], found[2]) == (a[place], place, 0)


@pytest.mark.parametrize("chip", CHIPS)
def test_the_index_of_the_mask_form_counts_the_gaps(chip):
    a = values("float32", 512)
    a[[0, 3 * 80 + 8]] = 2000, 1000  # the first is outside the mask

    def calls(b, dst, src, work):
        b.reduce_max(dst, src, work, HOLES, repeats=4, src_repeat_stride=10, index=True)
        b.reduce_max(dst[2], src, work, HOLES, repeats=4, src_repeat_stride=10)

    found = run(chip, calls, ROOM[:8], a, ROOM[:16])[0]
    assert (found[0], bits(found)[1], found[2], found[3]) == (1000, 248, 1000, 0)


def test_the_950_sums_64_bit_integers_with_a_count_only():
    a = values("int64", 100)
    found = run(A950, lambda b, d, s: b.reduce_sum(d, s, d, 99), np.zeros(4, "int64"), a)[0]
    assert found[0] == a[:99].sum()
    with pytest.raises(TypeError, match="count"):
        program_of(A950, lambda b, s: b.reduce_sum(s, s, s, 32, repeats=2), [a])


@pytest.mark.parametrize(
    ("chip", "call", "hidden"),
    [
        (A2, lambda b, *t: b.reduce_sum(*t, 200), True),
        (P310, lambda b, *t: b.reduce_sum(*t, 200), True),
        (A2, lambda b, *t: b.reduce_max(*t, 64), True),
        (A2, lambda b, *t: b.reduce_max(*t, 64, index=True), False),
        (A2, lambda b, *t: b.reduce_sum(*t, 64, repeats=65, src_repeat_stride=0), False),
        (A950, lambda b, *t: b.reduce_max(*t, 200), False),
    ],
)
def test_only_some_forms_hide_the_flag_that_a_store_needs(chip, call, hidden):
    b = Builder(chip)
    dst, a, work = (b.buffer(name, 256, "float32") for name in ("dst", "a", "work"))
    b.duplicate(dst, 0.0, 8)
    b.duplicate(a, 1.0, 256)
    call(b, dst, a, work)
    b.data_copy(b.output("y", 8, "float32"), dst, 8)
    program = b.finish()
    assert {hazard.kind for hazard in check(program)} == (set() if hidden else {"read-after-write"})
    assert sum(program.counts().values()) == 4


@pytest.mark.parametrize(("room", "expected"), [(40, []), (32, ["out-of-bounds"])])
def test_an_index_needs_work_for_every_pass(room, expected):
    calls = lambda b, d, s, w: b.reduce_max(d, s, w, 1024, index=True)  # noqa: E731
    assert sorted(set(findings(A2, calls, ROOM[:8], ROOM, ROOM[:room]))) == expected


def test_a_longer_sum_takes_longer_and_its_count_may_be_an_index():
    def time_of(count):
        return estimate(program_of(A2, lambda b, s: b.reduce_sum(s, s, s, count), [ROOM])).time_us

    def calls(b, dst, src):
        for i in b.repeat(3):
            b.reduce_sum(dst[i], src, src, 100 * i + 1)

    assert time_of(4096) > time_of(64)
    assert run(A2, calls, ROOM[:8], ROOM + 1)[0][:3].tolist() == [1, 101, 201]
    with pytest.raises(TypeError, match="plain number"):
        program_of(P310, calls, [ROOM, ROOM])


def test_reductions_follow_the_mask_register_and_counter_mode():
    def calls(b, whole, blocks, src):
        b.set_vector_mask([0b101, 0])
        b.whole_reduce_sum(whole, src, None)
        b.set_mask_count()
        b.whole_reduce_sum(whole[1], src, 130)
        b.block_reduce_sum(blocks, src, 75)
        b.set_mask_norm()
        b.reset_mask()

    whole, blocks, _ = run(A2, calls, ROOM[:8], ROOM[:16] - 1, ROOM + 1)
    assert whole[:5].tolist() == [2, 64, 64, 2, 0]
    assert blocks[:11].tolist() == [8] * 9 + [3, -1]


def test_nothing_is_stored_for_an_empty_mask_or_count():
    def calls(b, dst, src):
        b.whole_reduce_sum(dst, src, 0)
        b.reduce_sum(dst, src, src, 0)
        b.reduce_max(dst, src, src, 64, repeats=0)

    assert_same_bits(run(A2, calls, ROOM[:8] + 7, ROOM)[0], ROOM[:8] + 7)


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (lambda b, t, n: b.whole_reduce_sum(t, t, n), 64),
        (lambda b, t, n: b.whole_reduce_min(t, t, 64, n), 255),
        (lambda b, t, n: b.whole_reduce_max(t, t, 64, dst_repeat_stride=n), 65535),
        (lambda b, t, n: b.block_reduce_sum(t, t, 8, src_block_stride=n), 65535),
        (lambda b, t, n: b.pair_reduce_sum(t, t, 64, src_repeat_stride=n), 65535),
        (lambda b, t, n: b.reduce_sum(t, t, t, 64, repeats=1, src_repeat_stride=n), 65535),
        (lambda b, t, n: b.reduce_max(*[t.reinterpret_cast("float16")] * 3, n, index=True), 65536),
    ],
)
def test_each_field_has_its_range(call, most):
    program_of(A2, lambda b, t: call(b, t, most), [ROOM])
    with pytest.raises(ValueError, match="must be"):
        program_of(A2, lambda b, t: call(b, t, most + 1), [ROOM])


@pytest.mark.parametrize(
    ("call", "step"),
    [
        (lambda b, d, s: b.whole_reduce_max(d, s, 64, order="value_index"), 2),
        (lambda b, d, s: b.reduce_min(d, s, s, 200, index=True), 2),
        (lambda b, d, s: b.block_reduce_max(d, s, 64), 8),
        (lambda b, d, s: b.pair_reduce_sum(d, s, 64), 8),
    ],
)
def test_results_have_their_own_alignment(call, step):
    assert findings(A2, lambda b, d, s: call(b, d[step], s), ROOM, ROOM) == []
    assert findings(A2, lambda b, d, s: call(b, d[step // 2], s), ROOM, ROOM) == ["misaligned"]


def test_the_310p_cannot_leave_out_the_value_or_the_index():
    for order in ("value", "index"):
        calls = lambda b, t: b.whole_reduce_max(t, t, 64, order=order)  # noqa: B023, E731
        assert (findings(P310, calls, ROOM), findings(A2, calls, ROOM)) == (["unsupported"], [])
    released = program_of(P310, lambda b, t: b.whole_reduce_max(t, t, 64), [ROOM])
    assert execute(released, {"in0": np.arange(4096, dtype=np.int32)})["out0"][:2].tolist() == [
        63,
        1,
    ]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("call", ["reduce_sum", "reduce_min"])
def test_the_work_buffer_starts_on_a_block(chip, call):
    def with_work_at(start):
        arrays = [np.zeros(64, np.float32)] * 3
        return findings(chip, lambda b, d, a, w: getattr(b, call)(d, a, w[start], 64), *arrays)

    assert (with_work_at(8), with_work_at(4)) == ([], ["misaligned"])


def test_a2_sums_the_count_that_was_set():
    def calls(b, d, a):
        b.set_mask_count()
        b.set_vector_mask(100)
        b.reduce_sum(d, a, a, None)
        b.set_mask_norm()
        b.reset_mask()

    assert run(A2, calls, np.zeros(8, np.float32), np.ones(128, np.float32))[0][0] == 100
