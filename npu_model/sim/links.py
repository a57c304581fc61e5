"""Pairs each wait and barrier with what it waits for, and merges the cores into one order."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from npu_model.ir.arrays import NONE, Ints, last_before, ordinals
from npu_model.ir.routing import SENDING_GROUP
from npu_model.ir.table import CallTable
from npu_model.ir.tree import Op
from npu_model.isa.sync import SET, WAIT
from npu_model.isa.types import PIPES
from npu_model.sim.unit_flags import UnitFlags, unit_flags


class Links(NamedTuple):
    """How the rows of a table wait for each other.

    Attributes:
        source: For each row, the row whose pipe must have finished first, or `NONE`.
        unmatched: Waits that no set answers.
        order: The rows in an order that respects every link; None if they are in one already.
        stuck: The waits at which cores block each other for ever. `order` stops there.
        marks: What the unit flags of L0C do.
    """

    source: Ints
    unmatched: Ints
    order: Ints | None
    stuck: Ints
    marks: UnitFlags


def signal_keys(table: CallTable) -> Ints:
    """One number for each flag or counter and the group that sends it; `NONE` for other rows."""
    numbers: dict[Any, int] = {None: NONE}
    signal = table.static(lambda op: numbers.setdefault(op.signal, len(numbers)), np.int64)
    sender = table.group
    if (from_afar := table.static(_waits_for_any_group)).any():
        sender = np.where(from_afar, table.column(SENDING_GROUP), sender)
    return np.where(signal == NONE, NONE, sender * len(numbers) + signal)


def _waits_for_any_group(op: Op) -> bool:
    return bool(op.signal and not op.signal.receivers and op.instruction.signal == WAIT)


def link(table: CallTable) -> Links:
    source = np.full(len(table), NONE)
    drained = table.static(
        lambda op: PIPES.index(op.drains) if op.drains in PIPES else NONE, np.int8
    )
    barriers = np.flatnonzero(drained != NONE)
    pipes = table.core[barriers] * len(PIPES) + drained[barriers]
    source[barriers] = last_before(table.core_pipe, pipes, barriers)

    # A receiver's k-th wait takes the sender's k-th set.
    keys = signal_keys(table)
    sets = np.flatnonzero(table.static(lambda op: op.instruction.signal == SET))
    waits = np.flatnonzero(table.static(lambda op: op.instruction.signal == WAIT))
    sets = sets[np.argsort(keys[sets], kind="stable")]
    turn = ordinals(keys[waits] * (int(table.core.max(initial=0)) + 1) + table.core[waits])
    answer = np.searchsorted(keys[sets], keys[waits]) + turn
    answered = answer < np.searchsorted(keys[sets], keys[waits], side="right")
    source[waits[answered]] = sets[answer[answered]]
    marks = unit_flags(table)
    source[marks.waits] = marks.sources

    if (source < np.arange(len(table))).all():
        return Links(source, waits[~answered], None, waits[:0], marks)
    return Links(source, waits[~answered], *_merged(table.core, source), marks)


def _merged(core: npt.NDArray[np.int32], source: Ints) -> tuple[Ints, Ints]:
    """Runs a core until it blocks or signals; those that it signals go next.

    Consumers so keep up with their producers, which is the order that an author has in mind.
    """
    place, rows = ordinals(core), np.arange(len(core))
    waits = np.flatnonzero((source != NONE) & ((core[source] != core) | (source > rows)))
    needs = dict(zip(waits.tolist(), source[waits].tolist(), strict=True))
    wakes: dict[int, list[int]] = {}
    for wait, signal in needs.items():
        wakes.setdefault(signal, []).append(core.item(wait))
    streams = {int(c): np.flatnonzero(core == c) for c in np.unique(core)}
    events: dict[int, list[int]] = {c: [] for c in streams}
    for row in sorted([*needs, *wakes], reverse=True):
        events[core.item(row)].append(row)
    done, pieces, turns = dict.fromkeys(streams, 0), [rows[:0]], list(streams)[::-1]

    def has_run(row: int) -> bool:
        return bool(done[core.item(row)] > place.item(row))

    while turns:
        ahead = events[c := turns.pop()]
        while ahead and ahead[-1] in needs and has_run(needs[ahead[-1]]):
            ahead.pop()
        stop = place.item(ahead[-1]) if ahead else len(streams[c])
        if ahead and ahead[-1] in wakes:
            turns += c, *wakes[ahead.pop()]
            stop += 1
        pieces.append(streams[c][done[c] : stop])
        done[c] = stop
    stuck = [ahead[-1] for ahead in events.values() if ahead]
    return np.concatenate(pieces), np.array(stuck, np.int64)


def require_progress(table: CallTable, links: Links) -> None:
    """Refuses a program that would hang."""
    for rows, reason in ((links.unmatched, "is never set"), (links.stuck, "is set only after it")):
        if len(rows):
            op = table.op_at(rows[0])
            raise ValueError(
                f"{table.recording.name} would hang: the flag of {op.instruction.name} at "
                f"{op.line} {reason}; check() lists every such place"
            )
    # A shortened loop may have left out the call that marks some part of L0C.
    for row in () if table.cuts else links.marks.blocked[:1]:
        op = table.op_at(row)
        raise ValueError(
            f"{table.recording.name} may hang: no earlier call leaves the unit flags as "
            f"{op.call} at {op.line} needs them; check() lists every such place"
        )
