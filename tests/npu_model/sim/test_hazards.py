"""Each kind of hazard is found where it is, and its repair is accepted."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_model import check
from npu_model.sim.hazards.segments import conflicts
from npu_model.tile import Builder
from tests.npu_model.sim.programs import all_cores_meet, double_buffered, hand_over


def findings(write, *, chip="310P3", **options):
    b = Builder(chip)
    x, y = b.input("x", 1024, "float32"), b.output("y", 64, "float32")
    with b.vector_core(0):
        write(b, x, y, b.buffer("ub", 1024, "float32"))
    return [h for h in check(b.finish(), **options) if "never written" not in h.message]


def kinds(hazards, severity="error"):
    return {hazard.kind for hazard in hazards if hazard.severity == severity}


@pytest.mark.parametrize("count", [64, 1024])
def test_widening_in_place_is_an_overlap(count):
    (hazard,) = findings(lambda b, x, y, ub: b.cast(ub, ub.reinterpret_cast("float16"), count))
    assert (hazard.kind, hazard.severity, hazard.calls[0].call) == ("overlap", "error", "cast")


def test_overlaps_that_the_documents_allow_are_not_reported():
    def write(b, x, y, ub):
        b.exp(ub, ub, 1024)
        b.cast(ub.reinterpret_cast("float16"), ub, 1024)
        b.whole_reduce_sum(ub, ub, 64, 16)
        b.add(ub, ub[64], ub, 64, repeats=8, repeat_strides=(0, 8, 0))
        b.add(ub, ub, ub[8], 8, repeats=8, repeat_strides=(2, 2, 2))

    assert findings(write) == []
    assert kinds(findings(lambda b, x, y, ub: b.exp(ub[64], ub, 128))) == {"overlap"}


@pytest.mark.parametrize("waits", [False, True])
def test_scratch_reused_before_its_reader_is_done(waits):
    def write(b, x, y, ub):
        b.data_copy(ub, x, 128)
        b.flag("MTE2", "V")
        for row in (0, 1):
            b.whole_reduce_sum(ub[512], ub[64 * row], 8, 8, src_repeat_stride=1)
            b.flag("V", "MTE3")
            b.data_copy(y[8 * row], ub[512], 8)
            if waits:
                b.flag("MTE3", "V")

    found = findings(write)
    assert kinds(found) == (set() if waits else {"write-after-read"})
    for hazard in found:
        assert [call.call for call in hazard.calls] == ["data_copy", "whole_reduce_sum"]
        assert all("test_hazards.py:" in call.line for call in hazard.calls)
        assert hazard.bytes == ("UB", "ub", 2048, 2080)
        assert 'flag("MTE3", "V")' in hazard.fix


@pytest.mark.parametrize("barrier", [False, True])
def test_two_loads_into_one_place_need_a_barrier(barrier):
    def write(b, x, y, ub):
        b.data_copy(ub, x, 64)
        if barrier:
            b.pipe_barrier("MTE2")
        b.data_copy(ub[56], x, 64)

    assert kinds(findings(write)) == (set() if barrier else {"write-after-write"})


def test_interleaved_strides_do_not_conflict():
    def write(b, x, y, ub):
        b.data_copy(ub, x, block_count=8, block_len=1, dst_stride=1)
        b.duplicate(ub[8], 0.0, 8, repeats=8, repeat_strides=(2,))

    assert findings(write) == []


def test_auto_sync_covers_the_vector_pipe_and_scalar_accesses():
    def write(b, x, y, ub):
        b.set_value(ub, 0, 1.0)
        b.exp(ub[8], ub, 1)
        b.exp(ub[16], ub[8], 1)
        b.get_value(ub, 16)

    assert findings(write) == []
    fixes = {(h.severity, h.fix.split(" between")[0]) for h in findings(write, auto_sync=False)}
    expected = {
        'pipe_barrier("V")': "error",
        'flag("V", "S")': "error",
        'flag("S", "V")': "warning",
    }
    assert fixes == {(severity, fix) for fix, severity in expected.items()}


@pytest.mark.parametrize(("element", "racy"), [(0, False), (64, True)])
def test_an_automatic_flag_holds_up_later_calls_on_every_pipe(element, racy):
    def write(b, x, y, ub):
        b.duplicate(ub, 1.0, 64)
        b.set_value(ub, element, 2.0)
        b.data_copy(y, ub, 64)

    assert [h.fix.split(" between")[0] for h in findings(write)] == ['flag("V", "MTE3")'] * racy


@pytest.mark.parametrize(("size", "racy"), [(16, True), (64, False)])
def test_only_small_mmads_need_a_barrier(size, racy):
    b = Builder("310P3")
    a, w = (b.buffer(name, 4096, "float16", memory=name) for name in ("L0A", "L0B"))
    c = b.buffer("c", 4096, "float32", memory="L0C")
    for init in (True, False):
        b.mmad(c, a, w, size, size, 16, init=init)
    assert bool(check(b.finish())) == racy


def stores(b, y, ub):
    b.flag("V", "MTE3")
    b.data_copy(y, ub, 64)


@pytest.mark.parametrize(
    ("write", "reaches"),
    [
        (lambda b, ub: b.duplicate(ub, 1.0, 63), True),
        (lambda b, ub: (b.duplicate(ub, 1.0, 64), b.exp(ub, ub, 128)), False),
        (lambda b, ub: (b.exp(ub, ub[512], 64), b.duplicate(ub, 0.0, 64)), False),
        (lambda b, ub: (b.duplicate(ub, 1.0, 64), b.axpy(ub, ub[512], 0.0, 8)), True),
        (lambda b, ub: (b.duplicate(ub, 1.0, 127), b.whole_reduce_sum(ub, ub[64], 64)), True),
        (lambda b, ub: (b.duplicate(ub, 1.0, 127), b.whole_reduce_sum(ub, ub[64], 63)), False),
        (lambda b, ub: b.duplicate(ub, b.get_value(ub, 999) + 1.0, 64), True),
    ],
)
def test_unwritten_data_counts_only_if_it_reaches_an_output(write, reaches):
    found = findings(lambda b, x, y, ub: (write(b, ub), stores(b, y, ub)))
    assert kinds(found) == ({"unwritten"} if reaches else set())


def as_words(call, dtype):
    def combine(b, dst, first, second):
        words = (each.reinterpret_cast(dtype) for each in (dst, first, second))
        getattr(b, call)(*words, 8 // np.dtype(dtype).itemsize)

    return combine


@pytest.mark.parametrize(
    ("combine", "bad_lanes", "selected", "reaches"),
    [
        (None, 13, 13, False),
        (None, 13, 14, True),
        (as_words("or_", "uint16"), 13, 13, False),
        (as_words("or_", "uint16"), 13, 14, True),
        (as_words("add", "int32"), 13, 13, False),
        (as_words("add", "int32"), 13, 14, True),
        (as_words("max", "int32"), 13, 1, True),
        (as_words("add", "float32"), 13, 1, True),
        (lambda b, dst, first, _: b.data_copy(dst, first, 32), 13, 13, False),
        # A carry takes a bad bit upwards, which logic does not.
        (as_words("or_", "uint16"), 0, 64, False),
        (as_words("add", "int32"), 0, 64, True),
    ],
)
def test_the_bits_of_a_mask_are_followed_one_by_one(combine, bad_lanes, selected, reaches):
    """Lanes from `bad_lanes` on are unwritten. If that is 0, lane 0 alone is, and is not used."""

    def write(b, x, y, ub):
        low, high, both = (b.buffer(name, 32, "uint8") for name in ("low", "high", "both"))
        lanes = selected if bad_lanes else [2**64 - 2, 0]
        form = {} if bad_lanes else {"repeats": 1}
        b.duplicate(ub[64], 1.0, bad_lanes or lanes, **form)
        b.duplicate(ub, 0.0, 64)
        b.duplicate(ub[128], 0.0, 64)
        b.compares(low, ub[64], 0.0, "lt", 64)
        b.compares(high, ub[64], 2.0, "ge", 64)
        if combine:
            combine(b, both, low, high)
        b.select(ub[128], both if combine else low, ub, ub, selected)
        b.adds(ub, ub[128], 0.0, lanes, **form)
        stores(b, y, ub)

    assert ("unwritten" in kinds(findings(write, chip="910B3"))) == reaches


def test_an_output_left_unwritten_is_a_warning():
    b = Builder("310P3")
    b.set_value(b.output("y", 4, "float32"), 0, 1.0)
    (hazard,) = check(b.finish())
    assert (hazard.kind, hazard.severity, hazard.bytes) == (
        "unwritten",
        "warning",
        ("GM", "y", 4, 16),
    )


def long_masks(b, x, y, ub):
    for i in b.repeat(70):
        b.exp(ub, ub, i, repeats=1)


def doubled(b, x, y, ub):
    for call in (b.set_flag, b.set_flag, b.wait_flag, b.wait_flag):
        call("V", "MTE3")


def crossed(b, x, y, ub):
    b.wait_flag("MTE2", "V")
    b.set_flag("V", "MTE2")
    b.wait_flag("V", "MTE2")
    b.set_flag("MTE2", "V")


@pytest.mark.parametrize(
    ("chip", "write", "kind"),
    [
        ("310P3", lambda b, x, y, ub: b.duplicate(ub[1000], 0.0, 32), "out-of-bounds"),
        ("310P3", lambda b, x, y, ub: b.data_copy(ub, x[1020], 8), "out-of-bounds"),
        ("310P3", lambda b, x, y, ub: b.data_copy(ub, x[-8], 8), "out-of-bounds"),
        ("310P3", lambda b, x, y, ub: b.duplicate(ub[2**24], 0.0, 8), "out-of-bounds"),
        ("910B3", lambda b, x, y, ub: b.buffer("big", 49152, "float32"), "over-capacity"),
        ("310P3", lambda b, x, y, ub: b.data_copy(ub[4], x, 8), "misaligned"),
        ("310P3", lambda b, x, y, ub: b.data_copy(ub, x, 10), "misaligned"),
        ("310P3", lambda b, x, y, ub: b.wait_flag("V", "MTE3"), "unmatched-flag"),
        ("310P3", lambda b, x, y, ub: b.set_flag("V", "MTE3"), "unmatched-flag"),
        ("310P3", doubled, "doubled-flag"),
        ("310P3", crossed, "deadlock"),
        ("310P3", long_masks, "unsupported"),
        ("310P3", lambda b, x, y, ub: b.data_copy_pad(ub, x, 3, pitches=(8, 8)), "unsupported"),
        (
            "310P3",
            lambda b, x, y, ub: b.cast(ub[64].reinterpret_cast("bfloat16"), ub, 8),
            "unsupported",
        ),
        ("910B3", lambda b, x, y, ub: b.duplicate(ub[1], 0.0, 8), "misaligned"),
        ("950PR", lambda b, x, y, ub: b.exp(ub, ub[65], 8), "misaligned"),
        ("910B3", lambda b, x, y, ub: b.flag("M", "V"), "unsupported"),
        (
            "910B3",
            lambda b, x, y, ub: b.data_copy(b.buffer("l1", 8, "float32", memory="L1"), ub, 8),
            "unsupported",
        ),
    ],
)
def test_each_fault_is_reported_as_its_kind_alone(chip, write, kind):
    assert kinds(findings(write, chip=chip)) == {kind}


def test_an_unaligned_vector_operand_is_only_a_warning_on_the_310p():
    found = findings(lambda b, x, y, ub: b.duplicate(ub[1], 0.0, 8))
    assert (kinds(found), kinds(found, "warning")) == (set(), {"misaligned"})


@pytest.mark.parametrize(("chip", "mode"), [("910B3", 2), ("950PR", 2), ("950PR", 4)])
def test_a_hand_over_needs_its_signal_back(chip, mode):
    assert check(hand_over(20, chip=chip, mode=mode)) == []
    assert kinds(check(hand_over(15, chip=chip, mode=mode, signal_back=False))) == {
        "write-after-read"
    }
    assert "counter-overflow" in kinds(
        check(hand_over(16, chip=chip, mode=mode, signal_back=False))
    )


@pytest.mark.parametrize(("chip", "mode"), [("910B3", 4), ("310P3", 2)])
def test_a_sync_mode_that_the_chip_lacks(chip, mode):
    reasons = [
        h.message for h in check(hand_over(2, chip=chip, mode=mode)) if h.kind == "unsupported"
    ]
    assert any(f"it uses mode {mode}" in reason for reason in reasons)


def test_a_core_that_skips_the_meeting():
    assert check(all_cores_meet(5)) == []
    found = kinds(check(all_cores_meet(5, waiting=(0, 1, 2, 3))))
    assert {"unmatched-flag", "read-after-write"} <= found


def test_cores_that_each_wait_for_the_other():
    b = Builder("910B3")
    for core in (b.cube_core(0), b.vector_core(0), b.vector_core(1)):
        with core:
            b.cross_core_wait_flag(0, mode=2)
            b.cross_core_set_flag(0, mode=2, pipe="MTE2")
    found = check(b.finish())
    assert kinds(found) == {"deadlock"}
    assert "before the deadlock" in found.coverage


@pytest.mark.parametrize(("step", "racy"), [(8, False), (4, True)])
def test_cores_that_never_signal_must_not_share_bytes(step, racy):
    b = Builder("310P3")
    y, ub = b.output("y", 8 + step, "float32"), b.buffer("ub", 8, "float32")
    for core in (0, 1):
        with b.core(core):
            b.duplicate(ub, 1.0, 8)
            b.flag("V", "MTE3")
            b.data_copy(y[core * step], ub, 8)
    assert kinds(check(b.finish())) == ({"write-after-write"} if racy else set())


def test_a_long_loop_is_sampled_and_the_report_says_so():
    found = check(double_buffered(10**8, recorded=True)[0])
    assert found == []
    assert "of 1,200,000,008 calls" in found.coverage


def test_sampling_keeps_the_last_iteration():
    b = Builder("310P3")
    x, ub = b.input("x", 8 * 10**7 - 1, "float32"), b.buffer("ub", 8, "float32")
    for i in b.repeat(10**7):
        b.data_copy(ub, x[8 * i], 8)
        b.pipe_barrier("MTE2")
    assert kinds(check(b.finish())) == {"out-of-bounds"}


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 8), st.booleans()), min_size=1))
def test_conflicts_equal_a_byte_by_byte_shadow(segments):
    expected, last_write, reads = set(), {}, {}
    for n, (start, size, writes) in enumerate(segments):
        for byte in range(start, start + size):
            expected |= {(last_write[byte], n)} if byte in last_write else set()
            if writes:
                expected |= {(read, n) for read in reads.pop(byte, [])}
                last_write[byte] = n
            else:
                reads.setdefault(byte, []).append(n)
    start, size, writes = map(np.array, zip(*segments, strict=True))
    pairs = [zip(*found[:2], strict=True) for found in conflicts(start, start + size, writes)]
    assert {pair for part in pairs for pair in part} == expected


def test_a_loop_with_no_flag_back_names_the_next_pass_and_the_flag_first():
    b = Builder("910B3")
    x, row, result = b.input("x", 512, "float32"), *(b.buffer(n, 64, "float32") for n in "ab")
    with b.vector_core(0):
        for i in b.repeat(8):
            b.data_copy(row, x[i * 64], 64)
            b.flag("MTE2", "V")
            b.exp(result, row, 64)
    first, second = check(b.finish())
    assert first.message == "nothing makes data_copy, when it runs again, wait for the read of exp"
    assert first.fix.startswith('flag("V", "MTE2")')
    assert second.fix.startswith('pipe_barrier("MTE2")')


def test_a_race_on_the_same_lines_is_one_finding_with_its_stages():
    b = Builder("310P3")
    x = b.input("x", 64, "float32")
    for name in ("keys", "values", "gates"):
        with b.stage(name):
            b.data_copy(row := b.buffer(name, 64, "float32"), x, 64)
            b.exp(row, row, 64)
    (race,) = check(b.finish())
    assert (race.count, race.calls[0].stage) == (3, "keys")
    assert race.message == "nothing makes exp wait for the write of data_copy"
    assert "also in values, gates" in str(race)
