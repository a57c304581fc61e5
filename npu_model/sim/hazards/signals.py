"""Faults of flags and modes: hangs, leftovers, doubled sets and overflowing counters."""

from collections.abc import Iterator

import numpy as np

from npu_model.ir.arrays import NONE, Ints, combined, distinct, earlier_with_same, first_of_each
from npu_model.ir.table import CallTable
from npu_model.ir.tree import Op
from npu_model.isa.instruction import Mode
from npu_model.isa.sync import SET, WAIT
from npu_model.sim.hazards.findings import ERROR, WARNING, Hazard, Location
from npu_model.sim.hazards.ordering import Ordering
from npu_model.sim.links import Links, signal_keys

COUNTER_LIMIT = 15


def _flag_name(table: CallTable, row: int) -> str:
    signal = table.op_at(row).signal
    assert signal is not None
    if signal.crosses_cores:
        return f"cross-core flag {signal.id} (mode {signal.mode})"
    if signal.kind == "flag":
        return f"flag {signal.source}_{signal.target} {signal.id}"
    return f"a queue's {signal.source}_{signal.target} flag"


def _report(table: CallTable, kind: str, message: str, fix: str, *rows: Ints) -> Iterator[Hazard]:
    for n, count in first_of_each(*(table.op[part] for part in rows)):
        calls = tuple(Location.of_row(table, part[n]) for part in rows)
        yield Hazard(
            kind, ERROR, message.format(_flag_name(table, rows[-1][n])), fix, calls, None, count
        )


def signal_hazards(table: CallTable, links: Links, ordering: Ordering) -> Iterator[Hazard]:
    message, fix = "{} is never set for this wait, so it hangs", "add the set, or remove the wait"
    yield from _report(table, "unmatched-flag", message, fix, links.unmatched)
    message = "{} is set only by a core that is itself held up by a wait"
    fix = "move the set ahead of its core's wait"
    yield from _report(table, "deadlock", message, fix, links.stuck, links.source[links.stuck])

    yield from _unit_flag_hazards(table, links)

    keys = signal_keys(table)
    sets = np.flatnonzero(table.static(lambda op: op.instruction.signal == SET))
    waits = np.flatnonzero(table.static(lambda op: op.instruction.signal == WAIT))
    waits = waits[links.source[waits] != NONE]
    crossing = table.static(lambda op: bool(op.signal and op.signal.crosses_cores))
    yield from _left_over(table, sets, np.bincount(links.source[waits], None, len(table)))
    yield from _doubled(table, links, keys, sets[~crossing[sets]], waits[~crossing[waits]])
    if not len(links.stuck):
        # Messages that are polled for lie in GM, and need no counter.
        polled = table.static(lambda op: bool(op.signal and op.signal.kind == "polled"))
        yield from _overflowing(table, links, ordering, keys, waits[(crossing & ~polled)[waits]])
        yield from _mixed_modes(table, links, ordering, np.concatenate([sets, waits]))


def _unit_flag_hazards(table: CallTable, links: Links) -> Iterator[Hazard]:
    fix = (
        "give unit_flag=3 to the last mmad of each sum, and to the last fixpipe of each part of it"
    )
    for rows, message in (
        (links.marks.blocked, "it waits for unit flags in L0C that no earlier call has flipped"),
        (links.marks.left_full, "it leaves L0C marked full at the end, so the next kernel hangs"),
    ):
        for n, count in first_of_each(table.op[rows]):
            calls = (Location.of_row(table, rows[n]),)
            yield Hazard("unmatched-flag", ERROR, message, fix, calls, None, count)


def _left_over(table: CallTable, sets: Ints, answered: Ints) -> Iterator[Hazard]:
    receivers = table.static(lambda op: len(op.signal.receivers) if op.signal else 0, int, sets)
    if (to_all := receivers == 0).any():
        # In mode 0 every core that sets also counts every other's set.
        flag = table.static(
            lambda op: (op.signal and 2 * op.signal.id + bool(op.unit)) or 0, int, sets
        )
        for number in np.unique(flag[to_all]):
            same = to_all & (flag == number)
            receivers[same] = len(np.unique(table.core[sets[same]]))
    message = "{} is still set when the kernel ends, which corrupts the next kernel"
    fix = "wait for it on every core that it signals, or remove the set"
    yield from _report(table, "unmatched-flag", message, fix, sets[answered[sets] < receivers])


def _doubled(
    table: CallTable, links: Links, keys: Ints, sets: Ints, waits: Ints
) -> Iterator[Hazard]:
    cleared = np.full(len(table), len(table))
    cleared[links.source[waits]] = waits
    (previous,) = earlier_with_same(keys[sets], 1)
    again = (previous != NONE) & (cleared[sets[previous]] > sets)
    message = "{} is set again before its wait; it is one bit, so a later wait can hang"
    fix = "wait in between, or use another event_id"
    yield from _report(table, "doubled-flag", message, fix, sets[previous[again]], sets[again])


def _overflowing(
    table: CallTable, links: Links, ordering: Ordering, keys: Ints, waits: Ints
) -> Iterator[Hazard]:
    """A counter rises when all its senders have set it, so any one held back is enough."""
    (behind,) = earlier_with_same(
        combined(keys[waits], table.core[waits].astype(int)), COUNTER_LIMIT
    )
    late = np.flatnonzero(behind != NONE)
    sets, cleared = links.source[waits[late]], waits[behind[late]]
    # The waits that one call was lowered to, one for each sender, follow each other.
    call = np.cumsum(table.static(lambda op: op.listed or op.pipe != "S"))[waits[late]]
    held = np.bincount(call, ordering.holds(cleared, sets), int(call.max(initial=0)) + 1) > 0
    message = f"nothing keeps {{}} from being set more than {COUNTER_LIMIT} times before its waits"
    fix = "have the waiting core signal back, and wait for that before setting it again"
    yield from _report(
        table, "counter-overflow", message, fix, cleared[~held[call]], sets[~held[call]]
    )


def _mixed_modes(
    table: CallTable, links: Links, ordering: Ordering, rows: Ints
) -> Iterator[Hazard]:
    """Modes 0 to 2 share a core's counters, so an id changes mode only after its last wait."""
    rows = rows[table.static(_shares_counter, rows=rows)]
    flag_id = table.static(lambda op: op.signal.id if op.signal else 0, int, rows)
    counter = combined(flag_id, table.core[rows].astype(int))
    order = np.lexsort((rows, counter))
    rows, counter = rows[order], counter[order]
    mode = table.static(lambda op: (op.signal and op.signal.mode) or 0, int, rows)
    changes = np.flatnonzero((counter[1:] == counter[:-1]) & (mode[1:] != mode[:-1])) + 1
    if not len(changes):
        return
    is_set = table.static(lambda op: op.instruction.signal == SET, rows=rows)
    answer = np.arange(len(table))
    answer[links.source[rows[~is_set]]] = rows[~is_set]
    # A wait for several cores is several rows, and any one of its sets held back is enough.
    call = np.cumsum(is_set | table.static(lambda op: op.listed, rows=rows))
    parts = np.flatnonzero(np.isin(call, call[changes]))
    change = np.searchsorted(call[changes], call[parts])
    begun = np.where(is_set, rows, links.source[rows])[parts]
    ended = answer[rows[changes - 1]][change]
    in_turn = (table.core_pipe[ended] == table.core_pipe[begun]) & (ended < begun)
    early = changes[np.bincount(change, in_turn | ordering.holds(ended, begun)) == 0]
    message = "{} can be set while that id is still in use in another mode"
    fix = "give each mode an id of its own"
    yield from _report(table, "doubled-flag", message, fix, rows[early - 1], rows[early])


def _shares_counter(op: Op) -> bool:
    return bool(op.signal and op.signal.kind == "cross" and op.signal.mode != 4)


def modes_left_set(table: CallTable) -> Iterator[Hazard]:
    family, ops = table.recording.chip.family, table.recording.ops
    for mode in dict.fromkeys(op.instruction.mode for op in ops if op.instruction.mode):
        if mode.harmful is None:
            continue

        def changes(op: Op, mode: Mode = mode) -> bool:
            by_init = op.instruction.resets_modes and family in mode.reset_by_init
            return by_init or op.instruction.mode == mode

        rows = np.flatnonzero(table.static(changes))[::-1]
        last = np.sort(rows[distinct(table.core[rows])[0]])
        left = last[table.static(lambda op: not dict(op.attributes).get("resets", True), rows=last)]
        message = f"{mode.name} is still set when the kernel ends, and the next one inherits it"
        severity, fix = ERROR if mode.harmful else WARNING, f"call {mode.reset} before the end"
        for n, count in first_of_each(table.op[left]):
            calls = (Location.of_row(table, left[n]),)
            yield Hazard("left-set", severity, message, fix, calls, None, count)
