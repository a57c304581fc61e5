"""The sorts against NumPy written from the vendor's manual."""

import numpy as np
import pytest

from npu_model import check
from npu_model.tile import Builder
from tests.npu_model.isa.in_ub import (
    A2,
    A950,
    P310,
    assert_same_bits,
    findings,
    program_of,
    run,
    values,
)

ROOM = np.zeros(1024, np.float32)
SLOW = pytest.mark.slow


def scores_of(dtype, count, seed=0):
    """With ties, both zeros, subnormals and infinities."""
    tiny = np.finfo(dtype).smallest_subnormal
    few = np.append(values(dtype, 40, seed), [0, -0.0, tiny, -tiny, 2 * tiny, np.inf, -np.inf])
    return np.random.default_rng(seed).choice(few.astype(dtype), count)


def descending(scores):
    return np.argsort(-scores.astype(np.float64), axis=-1, kind="stable")


def records_of(chip, scores, indices):
    if chip == P310:
        proposals = np.repeat(indices.astype(scores.dtype)[:, None], 8, axis=1)
        proposals[:, 4] = scores
        return proposals
    records = np.zeros((len(scores), 8 // scores.itemsize), scores.dtype)
    records[:, 0], records.view(np.uint32)[:, 1] = scores, indices
    return records


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_sort32_makes_records_of_each_repeat(dtype):
    scores, indices = scores_of(dtype, 96), values("uint32", 96)
    order = (descending(scores.reshape(3, 32)) + 32 * np.arange(3)[:, None]).ravel()
    expected = records_of(A2, scores[order], indices[order])
    found = run(A2, lambda b, *t: b.sort32(*t, 3), np.ones_like(expected), scores, indices)[0]
    assert_same_bits(found, expected)


def test_the_proposal_calls_move_whole_proposals_and_single_fields():
    old, new = values("float32", 256).reshape(32, 8), scores_of("float32", 32)

    def calls(b, proposals, scores, ordered):
        b.proposal_concat(proposals, scores, 2, "score")
        b.rp_sort16(ordered, proposals, 2)
        b.proposal_extract(scores, ordered, 2, "x2")

    expected = old.copy()
    expected[:, 4] = new
    expected = expected[(descending(new.reshape(2, 16)) + 16 * np.arange(2)[:, None]).ravel()]
    _, field, ordered = run(P310, calls, old, new, 0 * old)
    assert_same_bits(ordered, expected)
    assert_same_bits(field, expected[:, 2])


def merged(queues, until_exhausted):
    """The places of the records that a merge takes, as (queue, record)."""
    heads, taken = [0] * len(queues), []
    while left := [n for n, queue in enumerate(queues) if heads[n] < len(queue)]:
        if until_exhausted and len(left) < len(queues):
            break
        n = max(left, key=lambda n: queues[n][heads[n]])
        taken.append((n, heads[n]))
        heads[n] += 1
    return taken, heads


@pytest.mark.parametrize(
    ("chip", "dtype", "lengths", "until_exhausted"),
    [
        (A2, "float32", (9, 0, 30, 5), False),
        (A950, "float16", (9, 12, 7), True),
        pytest.param(P310, "float16", (20, 3), False, marks=SLOW),
        pytest.param(P310, "float32", (4, 9, 2, 6), True, marks=SLOW),
    ],
)
@pytest.mark.parametrize("ordered", [True, False])
def test_mrg_sort_always_takes_the_best_head(chip, dtype, lengths, until_exhausted, ordered):
    scores = scores_of(dtype, 128).reshape(4, 32)
    scores = np.take_along_axis(scores, descending(scores), 1) if ordered else scores
    records = records_of(chip, scores.ravel(), np.arange(128))
    taken, heads = merged([scores[n, :size] for n, size in enumerate(lengths)], until_exhausted)

    def calls(b, dst, counts, src):
        queues = [src[b.get_sort_offset(32 * n, dtype)] for n in range(len(lengths))]
        for n, count in enumerate(
            b.mrg_sort(dst, queues, lengths, until_exhausted=until_exhausted) or ()
        ):
            b.set_value(counts, n, count)

    expected = np.ones_like(records)
    found, counts, _ = run(chip, calls, expected, np.zeros(8, np.int32), records)
    expected[: len(taken)] = records[[32 * queue + record for queue, record in taken]]
    assert_same_bits(found, expected)
    assert counts[: len(heads)].tolist() == (heads if until_exhausted else [0] * len(heads))


def sort_calls(dtype, count, full):
    def calls(b, scores, indices):
        size, per_repeat = b.get_sort_len(count, dtype), 16 if b.chip.family == "310P" else 32
        dst, work, staged = (b.buffer(name, size, dtype) for name in ("dst", "work", "staged"))
        ready = b.concat(scores, staged, count // 16)
        b.sort(dst, ready, indices, work, count // per_repeat, full=full)
        b.extract(scores, indices, dst, count // per_repeat)

    return calls


@pytest.mark.parametrize(
    ("chip", "dtype", "count", "full"),
    [
        (A2, "float32", 160, True),
        (P310, "float16", 48, True),
        (A950, "float16", 64, False),
        pytest.param(P310, "float32", 48, False, marks=SLOW),
        pytest.param(P310, "float32", 368, True, marks=SLOW),
        pytest.param(A2, "float16", 32 * 127, True, marks=SLOW),
    ],
)
def test_concat_sort_and_extract_are_a_stable_sort(chip, dtype, count, full):
    scores, indices = scores_of(dtype, count), values("uint32", count)
    run_length = count if full else 16 if chip == P310 else 32
    firsts = np.arange(0, count, run_length)[:, None]
    order = (descending(scores.reshape(-1, run_length)) + firsts).ravel()
    calls = sort_calls(dtype, count, full)
    found = run(chip, calls, scores, indices)
    assert_same_bits(found[0], scores[order])
    assert_same_bits(found[1], indices[order])
    counts = program_of(chip, calls, [scores, indices]).counts()
    assert [counts[call] for call in ("concat", "sort", "extract", "mrg_sort")] == [1, 1, 1, 0]


@pytest.mark.parametrize("chip", [P310, A2])
def test_scores_that_nothing_wrote_are_reported(chip):
    b = Builder(chip)
    scores, indices = b.buffer("scores", 32, "float32"), b.buffer("indices", 32, "uint32")
    b.duplicate(scores, 1.0, 31)
    b.duplicate(indices.reinterpret_cast("int32"), 1, 32)
    sort_calls("float32", 32, True)(b, scores, indices)
    b.flag("V", "MTE3")
    b.data_copy(b.output("y", 32, "float32"), scores, 32)
    assert [hazard.kind for hazard in check(b.finish())] == ["unwritten"]


def test_a_record_is_8_bytes_or_8_values():
    sizes = [Builder(c).get_sort_len(3, t) for c in (A2, P310) for t in ("float16", "float32")]
    assert sizes == [12, 6, 24, 24]


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (lambda b, t, n: b.sort32(t, t, t.reinterpret_cast("uint32"), n), 255),
        (lambda b, t, n: b.sort(t, t, t.reinterpret_cast("uint32"), t, n), 255),
        (lambda b, t, n: b.concat(t, t, n), 255),
        (lambda b, t, n: b.extract(t, t.reinterpret_cast("uint32"), t, n), 255),
        (lambda b, t, n: b.mrg_sort(t, [t, t], [1, n]), 4095),
        (lambda b, t, n: b.mrg_sort(t, [t, t], [1, 2 - n], until_exhausted=True), 1),
        (lambda b, t, n: b.mrg_sort(t, [t] * n, [1] * n), 4),
        (lambda b, t, n: b.mrg_sort(t, [t[2 * q] for q in range(4)], [1] * 4, repeats=n), 255),
        (lambda b, t, n: b.mrg_sort(t, [t[4 * q] for q in range(4)], [1] * 4, repeats=n), 1),
    ],
)
def test_each_field_has_its_range(call, most):
    program_of(A2, lambda b, t: call(b, t, most), [ROOM])
    with pytest.raises(ValueError, match=r"must be|mrg_sort"):
        program_of(A2, lambda b, t: call(b, t, most + 1), [ROOM])


@pytest.mark.parametrize(
    ("chip", "calls", "expected"),
    [
        (P310, lambda b, d, s: b.sort32(d, s, s.reinterpret_cast("uint32"), 1), ["unsupported"]),
        (A2, lambda b, d, s: b.rp_sort16(d, s, 1), ["unsupported"]),
        (A2, lambda b, d, s: b.mrg_sort(d, [s, s[2]], [1, 1]), []),
        (A2, lambda b, d, s: b.mrg_sort(d, [s, s[3]], [1, 1]), ["misaligned"]),
        (P310, lambda b, d, s: b.mrg_sort(d, [s, s[10]], [1, 1]), ["misaligned"]),
        (A2, lambda b, d, s: b.mrg_sort(d, [s, d[2]], [1, 1]), ["overlap"]),
    ],
)
def test_check_reports_what_the_manual_forbids(chip, calls, expected):
    assert findings(chip, calls, ROOM, ROOM) == expected


def test_sort32_cannot_work_in_place():
    def calls(b, scores, indices):
        b.sort32(scores, scores, indices.reinterpret_cast("uint32"), 1)

    assert findings(A2, calls, ROOM, ROOM) == ["overlap"]
