"""What cores can do to each other in GM: long loops, cache lines and atomic updates."""

import numpy as np
import pytest

from npu_model import check, execute
from npu_model.sim.hazards import checker
from npu_model.tile import Builder

LONG = 10**6


def found(b):
    return {(hazard.severity, hazard.kind) for hazard in check(b.finish())}


def row_writers(chip, rows, places, *, meet=False):
    """Each core copies one row of x to the rows of y that its entry of `places` yields."""
    b = Builder(chip)
    x, y = b.input("x", 8, "float32"), b.output("y", (rows, 8), "float32")
    u = b.buffer("u", 8, "float32")
    for core in b.blocks(len(places)):
        b.data_copy(u, x, 8)
        b.flag("MTE2", "MTE3")
        if meet and core:
            b.sync_all(len(places))
        for row in places[core](b):
            b.data_copy(y[row * 8], u, 8)
            b.pipe_barrier("MTE3")
        if meet and not core:
            b.sync_all(len(places))
    return b


def run_of(first, count, step=1):
    return lambda b: (first + i * step for i in b.repeat(count))


@pytest.mark.parametrize("chip", ["310P3", "910B3"])
@pytest.mark.parametrize(
    ("rows", "places", "expected"),
    [
        (2 * LONG, [run_of(0, LONG), run_of(LONG, LONG)], set()),
        (2 * LONG, [run_of(0, LONG, 2), run_of(2 * LONG - 1, LONG, -2)], set()),
        (3 * LONG, [run_of(0, 2 * LONG), run_of(LONG, 2 * LONG)], {("error", "write-after-write")}),
        (2 * LONG, [run_of(0, LONG, 2), run_of(1, LONG - 1, 2)], {("warning", "unwritten")}),
        (
            6 * LONG,
            [run_of(0, 6 * LONG), lambda b: [LONG], lambda b: [2 * LONG]],
            {("error", "write-after-write")},
        ),
    ],
    ids=["halves", "in turn", "overlapping", "a row short", "single rows"],
)
def test_long_loops_are_checked_whole(chip, rows, places, expected):
    assert found(row_writers(chip, rows, places)) == expected


def test_one_row_in_the_middle_of_a_long_list_is_out_of_bounds():
    rows = np.arange(LONG)[:, None]
    rows[LONG // 2] = LONG
    hazards = check(row_writers("910B3", LONG, [lambda b: (i for (i,) in b.each(rows))]).finish())
    assert [(hazard.kind, str(hazard.bytes)) for hazard in hazards] == [
        ("out-of-bounds", f"GM bytes {32 * LONG}..{32 * LONG + 32} (y)"),
        ("unwritten", f"GM bytes {16 * LONG}..{16 * LONG + 32} (y)"),
    ]


def test_long_loops_on_either_side_of_a_meeting_do_not_race():
    places = [run_of(0, 2 * LONG), run_of(LONG, 2 * LONG)]
    assert found(row_writers("910B3", 3 * LONG, places, meet=True)) == set()


@pytest.mark.parametrize("seed", range(20))
def test_sampled_programs_have_the_findings_of_whole_ones(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    step, count = int(rng.integers(2, 5)), 60
    places = [
        run_of(int(rng.choice([core, core, 20 * step + 1])), count, step) for core in range(3)
    ]
    whole = found(row_writers("910B3", count * step, places))
    monkeypatch.setattr(checker, "CHECKED_WHOLE", 0)
    monkeypatch.setattr(checker, "_ROWS_OF_A_SAMPLE", 0)
    assert found(row_writers("910B3", count * step, places)) == whole


def test_a_clash_that_flags_may_or_may_not_order_is_said_to_be_undecided():
    b = Builder("910B3")
    y, u = b.workspace("y", (LONG + 1, 8), "float32"), b.buffer("u", 8, "float32")
    for i in b.repeat(LONG):
        for which in (0, 1):
            with b.own_vector_core(which):
                b.data_copy(y[8 * (LONG // 2 if which else i)], u, 8)
                b.pipe_barrier("MTE3")
                b.cross_core_set_flag(0, mode=1, pipe="MTE3")
                b.cross_core_wait_flag(0, mode=1)
    assert found(b) == {("warning", "undecided")}


@pytest.mark.parametrize("chip", ["310P3", "910B3", "950PR"])
@pytest.mark.parametrize(
    ("each", "shared"), [(2, True), (15, True), (16, False), (10**6 + 1, True)]
)
def test_scalar_stores_of_two_cores_may_not_share_a_cache_line(chip, each, shared):
    b = Builder(chip)
    y = b.output("y", 2 * each, "float32")
    for core in b.blocks(2):
        for i in b.repeat(each):
            b.set_value(y, core * each + i, 1.0)
    assert found(b) == ({("error", "shared-cache-line")} if shared else set())


@pytest.mark.parametrize("flushed", [False, True])
def test_cores_may_take_turns_on_a_line_if_the_first_writes_it_back(flushed):
    b = Builder("910B3")
    y = b.output("y", 2, "float32")
    for core in b.blocks(2):
        if core:
            b.sync_all(2)
        b.set_value(y, core, 1.0)
        if flushed:
            b.data_cache_clean_and_invalid(y)
        if not core:
            b.sync_all(2)
    assert found(b) == (set() if flushed else {("error", "shared-cache-line")})


@pytest.mark.parametrize("meet", [False, True])
def test_a_scalar_store_can_undo_another_cores_copy_to_its_line(meet):
    b = Builder("310P3")
    y, u = b.output("y", 9, "float32"), b.buffer("u", 8, "float32")
    for core in b.blocks(2):
        if core == 0:
            b.duplicate(u, 1.0, 8)
            b.flag("V", "MTE3")
            b.data_copy(y, u, 8)
        if meet:
            b.sync_all(2)
        if core == 1:
            b.set_value(y, 8, 2.0)
    assert found(b) == (set() if meet else {("error", "shared-cache-line")})


def split_sum(*, cores=3, cleared_by=None, meet=True, zeroed=False, reader=None, turns=1):
    """Cube cores add a product of ones into y atomically."""
    b = Builder("910B3")
    x, y = b.input("x", 256, "float16"), b.output("y", (turns, 256), "float32", zeroed=zeroed)
    l1, left, right = (b.buffer(m, 256, "float16", memory=m) for m in ("L1", "L0A", "L0B"))
    c = b.buffer("c", 256, "float32", memory="L0C")
    for core in b.blocks(cores, "cube"):
        b.data_copy(l1, x, 256)
        b.flag("MTE2", "MTE1")
        b.load_data(left, l1, 1)
        b.load_data(right, l1, 1)
        b.flag("MTE1", "M")
        b.mmad(c, left, right, 16, 16, 16)
        b.flag("M", "FIX")
        for i in b.repeat(turns * (core == cleared_by)):
            b.fixpipe(y[256 * i], c, 16, 16, dst_pitch=16)
        b.pipe_barrier("ALL")
        if meet:
            b.sync_all(cores)
        for i in b.repeat(turns):
            b.fixpipe(y[256 * i], c, 16, 16, dst_pitch=16, atomic_add=True)
        if core == reader:
            b.pipe_barrier("ALL")
            b.data_copy(l1.reinterpret_cast("float32"), y, 8)
    return b


ORDER = ("warning", "atomic-order")


@pytest.mark.parametrize("turns", [1, LONG])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cores": 1, "cleared_by": 0}, set()),
        ({"cores": 1}, {("error", "unwritten")}),
        ({"cores": 1, "zeroed": True}, set()),
        ({"cleared_by": 0}, {ORDER}),
        ({"zeroed": True, "meet": False}, {ORDER}),
        ({"cleared_by": 0, "meet": False}, {ORDER, ("error", "write-after-write")}),
    ],
    ids=["cleared", "not cleared", "by the host", "three cores", "no meeting", "clearing late"],
)
def test_atomic_adds(options, expected, turns):
    assert found(split_sum(turns=turns, **options)) == expected


def test_a_read_races_with_every_other_cores_atomic_add():
    hazards = check(split_sum(zeroed=True, reader=2).finish()).errors
    assert {hazard.kind for hazard in hazards} <= {"read-after-write", "write-after-read"}
    assert sum(hazard.count for hazard in hazards) == 2


def test_a_tensor_may_be_read_and_written():
    b = Builder("910B3")
    state, u = b.input_output("state", 16, "float32"), b.buffer("u", 8, "float32")
    with b.vector_core(0):
        b.data_copy(u, state[8], 8)
        b.flag("MTE2", "V")
        b.muls(u, u, 2.0, 8)
        b.flag("V", "MTE3")
        b.data_copy(state[8], u, 8)
    program, given = b.finish(), np.arange(16, dtype=np.float32)
    assert check(program) == []
    assert execute(program, {"state": given})["state"].tolist() == [*given[:8], *2 * given[8:]]


def test_an_output_holds_nothing_until_it_is_written():
    b = Builder("910B3")
    y = b.output("y", 1, "float32")
    with b.vector_core(0):
        b.set_value(y, 0, b.get_value(y) + 1.0)
    assert found(b) == {("error", "unwritten")}
