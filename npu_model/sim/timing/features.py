"""What a call's cost depends on, apart from the values of the chip's timing constants."""

from typing import Any, NamedTuple

import numpy as np

from npu_model.chips import Chip
from npu_model.ir.arrays import Floats, Ints, distinct
from npu_model.ir.counting import register_op, register_traffic, totals_of
from npu_model.ir.recording import Recording
from npu_model.ir.table import CallTable
from npu_model.ir.tree import ELEMENTS, Op, is_shape
from npu_model.isa.instruction import AccessCost, CopyCost, CubeCost, FixedCost, VectorCost
from npu_model.isa.sync import WAIT
from npu_model.isa.types import CUBE_UNIT, FRACTAL, REPEAT_BYTES
from npu_model.sim.timing.cache import traffic_of
from npu_model.sim.timing.constants import ONE, ZERO, places
from npu_model.sim.timing.sampled import LINE_BYTES, sampled_features

# Paths with no published rate of their own borrow the nearest one's.
_TIMED_AS = {("GM", "L0A"): "gm_to_l1", ("GM", "L0B"): "gm_to_l1", ("L1", "GM"): "ub_to_gm"}
QUARTERS = 4
_SECTOR_BYTES, _FINEST_START = 128, 16


class Features(NamedTuple):
    """Numbers for one call, or columns of them. A name in `_at` is a constant's place."""

    issue_at: Any = ZERO
    least_at: Any = ZERO
    start_at: Any = ZERO
    repeat_at: Any = ZERO
    element_at: Any = ZERO
    rate_at: Any = ONE
    latency_at: Any = ZERO
    request_at: Any = ZERO
    steps: Any = 0  # of the cube, for each element
    size: Any = 0  # bytes copied for each element
    crosses_cores: Any = 0
    in_routine: Any = 0
    loads: Any = 0  # registers for each repeat
    stores: Any = 0
    conflict_free: Any = 0  # the share of repeats that meet no bank conflict
    scalar_lines: Any = 0  # of GM, for each access
    copies_gm: Any = 0
    miss: Any = 0  # the share of a read that misses L2
    recent: Any = 0  # the further share that misses unless earlier operators have left it there
    burst: Any = 1  # the share of the reads among which those misses fall
    dirties: Any = 0  # the share of a write that goes to bytes not yet written
    requests: Any = 0  # for each byte
    waste: Any = 0  # for each byte, the unwanted ones in lines that a burst crosses
    splits: Any = 0  # for each byte, the pieces that a burst gains by starting within a line
    other_readers: Any = 0  # cores that read the same bytes at the same moment
    uncached: Any = 0
    l2_load: Any = 1  # L2's bytes for each of these: the busier direction carries the other
    # The cores still copying in each quarter of the busiest core's traffic.
    first: Any = 1
    second: Any = 1
    third: Any = 1
    fourth: Any = 1
    # For the whole program, in sizes of L2.
    missed: Any = 0
    allocated: Any = 0
    dirty: Any = 0
    all_recent: Any = 0
    overflow: Any = 0  # as in `Traffic`
    in_model: Any = 0


class Launch(NamedTuple):
    times: Any
    cores: Any
    uses_cube: Any
    further_calls: Any  # kinds of call beyond a load, a cast, an operation and a store
    # The rest are for a program that stands for one of the library's operators.
    cold_code: Any = 0  # 1 if other kernels have run since its last launch
    factor_at: Any = ONE  # of the operator's time over the program's


class Profile:
    """The features of a program's calls on one chip. Make one with `profile_of`.

    Attributes:
        launch: What its launch has to do.
        traffic: The bytes that it moves.
        kind_of_op: The same for ops whose features are, apart from those that sizes decide.
    """

    def __init__(self, recording: Recording, chip: Chip) -> None:
        totals, l2 = totals_of(recording), chip.capacity("L2")
        self.launch = _launch(recording, totals.runs)
        self.traffic = traffic = traffic_of(recording, chip, totals.elements)
        self._sampled, self._at = sampled_features(recording, chip), places()
        in_gm = totals.by_core * np.array([_bytes_in_gm(op) for op in recording.ops], int)
        stages = np.array([op.stage for op in recording.ops], object)
        always = _still_copying(in_gm.sum(axis=1))
        self._sharers = {
            stage: max(_still_copying(in_gm[:, stages == stage].sum(axis=1)), always, key=sum)
            for stage in set(stages)
        }
        self._whole = {
            "missed": traffic.missed_bytes() / l2,
            "allocated": traffic.missed_bytes(cached_only=True) / l2,
            "dirty": traffic.dirty_bytes / l2,
            "all_recent": traffic.recent_bytes() / l2,
            "overflow": traffic.overflow,
            "in_model": chip["l2_start"] == "in_model",
        }
        read, written = sum(traffic.read.values()), sum(traffic.written.values())
        self._l2_load = {
            written > read: (read + written) / max(read, written, 1),
            written <= read: 1,
        }
        kinds: dict[Features, int] = {}
        numbers = [
            kinds.setdefault(self._of_op(*op), len(kinds)) for op in enumerate(recording.ops)
        ]
        self._kinds = np.array(list(kinds), np.float64).reshape(-1, len(Features._fields))
        self.kind_of_op = np.array(numbers, np.int64)

    def classes(self, table: CallTable) -> tuple[Floats, Ints]:
        """The distinct features, repeats and elements of a table's rows, and each row's class."""
        rows, which = table.alike(np.arange(len(table)), is_shape)
        repeats, _, elements = table.extent(0, rows)
        repeats = _repeats_of_operands(table, rows, repeats)
        loads, stores = np.zeros((2, len(rows)))
        inside = np.flatnonzero(table.static(lambda op: op.in_routine, rows=rows))
        loads[inside], stores[inside] = register_traffic(table, rows[inside])
        requests, waste, splits = self._lines(table, rows)
        depth = table.column((2, "repeats"), rows) * table.static(_is_product, rows=rows)
        sized = {
            "requests": requests,
            "waste": waste,
            "splits": splits,
            "loads": loads / np.maximum(repeats, 1),
            "stores": stores / np.maximum(repeats, 1),
            "steps": depth / FRACTAL**2,
        }
        kind = self.kind_of_op[table.op[rows]]
        first, number = distinct(kind, repeats, elements, *sized.values())
        features = Features._make(self._kinds[kind[first]].T)
        features = features._replace(**{name: values[first] for name, values in sized.items()})
        return np.column_stack([*features, repeats[first], elements[first]]), number[which]

    def _lines(self, table: CallTable, rows: Ints) -> tuple[Floats, Floats, Floats]:
        """For each byte of a copy in GM: its `requests`, `waste` and `splits`."""
        repeats, _, elements = table.extent(0, rows)
        size = table.static(_bytes_in_gm, int, rows)
        merges = table.static(lambda op: getattr(op.instruction.cost, "merges", False), rows=rows)
        writes = table.static(lambda op: op.gm_slot == 0, rows=rows)
        bursts, pitch = (
            np.where(writes, table.column((0, field), rows), table.column((1, field), rows))
            for field in ("repeats", "repeat_stride")
        )
        length = np.maximum(size * elements // np.maximum(repeats, 1), 1)
        step, merged = self._sampled.alignment[table.op[rows]], merges & (pitch <= length)
        length = np.where(merged, length * np.maximum(bursts, 1), length)
        step = np.where(~merged & (bursts > 1), np.gcd(step, pitch), step)
        lines = (length - 1) // step * step / LINE_BYTES + 1
        waste = (lines > 1) * (lines - np.maximum(length / LINE_BYTES, 1)) * LINE_BYTES
        splits = np.zeros(len(rows))
        own = np.flatnonzero(table.static(_makes_fractals, rows=rows) & (step < LINE_BYTES))
        splits[own] = _further_pieces(length[own], step[own])
        each = (size > 0) / length
        return each * lines, each * waste, each * splits

    def _of_op(self, number: int, op: Op) -> Features:
        at = self._at
        match op.instruction.cost if op.timed else None:
            case FixedCost(issue, busy):
                crossing = op.instruction.signal == WAIT and op.signal and op.signal.crosses_cores
                issue_at, start_at = (at[name] if name else ZERO for name in (issue, busy))
                return Features(issue_at, start_at=start_at, crosses_cores=bool(crossing))
            case AccessCost() if op.gm_slot is None:
                return Features(start_at=at["scalar_ub_cycles"])
            case AccessCost():
                lines = self._sampled.new_line_share[number]
                return self._in_gm(
                    Features(start_at=at["scalar_ub_cycles"], scalar_lines=lines), op
                )
            case CopyCost() as cost:
                return self._copy(number, op, cost)
            case CubeCost(step):
                return Features(
                    at["issue_cycles"],
                    start_at=at["mmad_start_cycles"],
                    element_at=at[step(op.operands[1].dtype, dict(op.attributes))],
                    latency_at=at["mmad_latency_cycles"],
                )
            case VectorCost(name):
                return self._vector(number, op, name)
        return Features()

    def _vector(self, number: int, op: Op, name: str) -> Features:
        at, bits = self._at, 16 if op.element_bytes <= 2 else 32
        work = Features(
            repeat_at=at[f"{name}_{bits}_cycles"], latency_at=at[f"{name}_latency_cycles"]
        )
        if op.in_routine:
            return work._replace(
                repeat_at=work.repeat_at if register_op(op) else ZERO, in_routine=1
            )
        return work._replace(
            issue_at=at["count_form_issue_cycles" if ELEMENTS in op.fields else "issue_cycles"],
            least_at=at["vector_least_cycles"],
            conflict_free=self._sampled.conflict_free_share[number],
        )

    def _copy(self, number: int, op: Op, cost: CopyCost) -> Features:
        at, ends = self._at, op.path
        assert ends is not None
        path = _TIMED_AS.get(ends, "_to_".join(ends).lower())
        work = Features(
            at["issue_cycles"], repeat_at=at["burst_cycles"], rate_at=at[f"{path}_bytes_per_cycle"]
        )
        if "GM" not in ends:
            start, latency = at["local_copy_start_cycles"], at["local_copy_latency_cycles"]
            size = op.operands[1].dtype.itemsize
            return work._replace(start_at=start, latency_at=latency, size=size)
        quarters = zip(("first", "second", "third", "fourth"), self._sharers[op.stage], strict=True)
        return self._in_gm(work, op)._replace(
            least_at=at["gm_copy_least_cycles"],
            latency_at=at[f"{path}_latency_cycles"],
            request_at=at[cost.request],
            size=_bytes_in_gm(op),
            copies_gm=1,
            other_readers=self._sampled.other_readers[number],
            **dict(quarters),
        )

    def _in_gm(self, work: Features, op: Op) -> Features:
        slot, traffic = op.gm_slot or 0, self.traffic
        buffer = op.operands[slot].buffer
        work = work._replace(l2_load=self._l2_load[op.writes(slot)])
        if op.writes(slot):
            fresh = buffer.size_bytes / max(traffic.written.get(buffer, 0), 1)
            return work._replace(dirties=min(fresh, 1), **self._whole)
        miss, recent = (x.get((buffer, op.stage), 0) for x in (traffic.misses, traffic.recent))
        return work._replace(
            miss=miss,
            recent=recent,
            burst=traffic.bursts.get((buffer, op.stage), 1),
            uncached=buffer.l2 == "bypass",
            **self._whole,
        )


def profile_of(recording: Recording, chip: Chip) -> Profile:
    names = ("l2_bytes", "l2_thrash_ratio", "l2_start", "group_shares_reads")
    key = f"profile {[chip[name] for name in names]}"
    if key not in recording.prepared:
        recording.prepared[key] = Profile(recording, chip)
    profile: Profile = recording.prepared[key]
    return profile


def _repeats_of_operands(table: CallTable, rows: Ints, repeats: Ints) -> Ints:
    """`repeats`, but for the calls whose cost counts those of one operand."""
    slots = [getattr(op.instruction.cost, "operand", None) for op in table.recording.ops]
    for slot in {slot for slot in slots if slot is not None}:
        own = np.array([each == slot for each in slots])[table.op[rows]]
        g = table.geometry(slot, rows[own])
        repeats[own] = g.repeats * -(-g.lanes * g.lane_stride // REPEAT_BYTES)
    return repeats


def _bytes_in_gm(op: Op) -> int:
    """For each element of a timed copy, what it reads or writes there."""
    slot = op.gm_slot
    return op.operands[slot].dtype.itemsize if op.timed and op.path and slot is not None else 0


def _makes_fractals(op: Op) -> bool:
    return getattr(op.instruction.cost, "request", "") == "nd2nz_request_cycles"


def _further_pieces(length: Ints, step: Ints) -> Floats:
    """For bursts that start on any multiple of `step`, against those that start on a line."""
    starts = np.arange(0, LINE_BYTES, _FINEST_START)
    possible = starts % step[:, None] == 0
    pieces = _pieces(starts, starts + length[:, None])
    mean: Floats = (pieces * possible).sum(axis=1) / possible.sum(axis=1)
    return np.maximum(mean - pieces[:, 0], 0)


def _pieces(start: Ints, stop: Ints) -> Ints:
    """A burst is cut into aligned pieces of 128, 256 or 512 bytes; a part of 128 goes alone."""
    sectors = -(-stop // _SECTOR_BYTES) - start // _SECTOR_BYTES
    # Each whole piece of a larger size joins two of the next smaller.
    joined = (np.maximum(stop // n + -start // n, 0) for n in (2 * _SECTOR_BYTES, LINE_BYTES))
    pieces: Ints = sectors - sum(joined)
    return pieces


def _is_product(op: Op) -> bool:
    return isinstance(op.instruction.cost, CubeCost) and op.timed


def _still_copying(by_core: Floats) -> list[float]:
    quarters = QUARTERS * by_core / max(by_core.max(), 1)
    active = np.clip(quarters[:, None] - np.arange(QUARTERS), 0, 1).sum(axis=0)
    return list(np.maximum(active, 1).tolist())


def _launch(recording: Recording, runs: Floats) -> Launch:
    """A launch counts vector cores if it uses only those, else whole groups."""
    units = [u for body in recording.streams.values() for u in {u for u, _ in body.pipe_calls}]
    cores = len(recording.streams) if CUBE_UNIT in units else len(units)
    calls = {
        (op.instruction.name, op.pipe)
        for op, count in zip(recording.ops, runs, strict=True)
        if count and op.listed and op.instruction.parameters and not op.in_routine
        if op.instruction.cost != FixedCost()
    }
    return Launch(
        recording.launches,
        cores,
        any(pipe == "M" for _, pipe in calls),
        max(len(calls) - 4, 0),
    )
