"""A pass that gives each call its core, and each flag its sender and receivers.

Code for one unified core can also run on a cube core with its vector cores. Each call then goes to
the core that has its pipe, and flags and copies between the two take the paths that the chip has.
"""

import functools
from collections.abc import Iterable, Iterator

from npu_model.chips import Chip
from npu_model.ir.index import Index
from npu_model.ir.tensor import Buffer, Tensor, rows_of
from npu_model.ir.tree import Body, Call, Node, Op, Signal, Streams, call_of, calls_in, rewritten
from npu_model.isa import sync
from npu_model.isa.instruction import Instruction
from npu_model.isa.sync import SECOND_VECTOR_CORE, SET
from npu_model.isa.types import CUBE_MEMORIES, CUBE_ONLY_PIPES, CUBE_UNIT, PIPES, VECTOR_UNITS

# The pipes whose flags go to the vector core. Both cores load through MTE2.
_ON_VECTOR_CORE = {"S", "V", "MTE3"}
# The field of a wait for a signal to all groups: the group whose set it answers.
SENDING_GROUP = "sending_group"


def unit_for(pipe: str, memories: Iterable[str] = ()) -> int:
    """The core of a split group that has this pipe and these memories."""
    on_cube = pipe in CUBE_ONLY_PIPES or not CUBE_MEMORIES.isdisjoint(memories)
    return CUBE_UNIT if on_cube else VECTOR_UNITS[0]


def route(streams: Streams, chip: Chip, last_line: str) -> tuple[Streams, list[Buffer]]:
    """The routed streams, each ending with its pipes drained, and the buffers that they add."""
    cube_works = any(c.op.operands and _unit_of(c.op) == CUBE_UNIT for c in calls_in(streams))
    router = _Router(chip, cube_works=cube_works)
    routed = rewritten(streams, router.routed)
    return {group: router.closed(body, last_line) for group, body in routed.items()}, router.buffers


def _unit_of(op: Op) -> int:
    return unit_for(op.pipe, (o.buffer.memory for o in op.operands)) if op.unit is None else op.unit


def _half(op: Op, instruction: Instruction, signal: Signal) -> Op:
    """A set or a wait of a flag within a core, labelled as `op` is."""
    pipe = signal.source if instruction.signal == SET else signal.target
    return op._replace(instruction=instruction, pipe=pipe, signal=signal, drains=None)


class _Router:
    def __init__(self, chip: Chip, *, cube_works: bool) -> None:
        self._chip, self._cube_works = chip, cube_works
        self.buffers: list[Buffer] = []
        # What a flag or a barrier becomes depends on its op alone.
        self._synchronising = functools.cache(lambda op: tuple(self._synchronise(op)))

    def routed(self, call: Call) -> Iterable[Call]:
        op = call.op
        if op.signal or op.drains:
            return self._synchronising(op)
        if op.unit is not None:
            return (call,)
        if op.path == ("L0C", "UB") and op.instruction.pipe is None:
            return self._hand_over(call)
        return (call.changed(unit=_unit_of(op)),)

    def closed(self, body: Body, line: str) -> Body:
        """A group's stream, with its queues' slots free at the start and all pipes drained."""
        if body.free:
            raise ValueError("a loop index is used after its loop has ended")
        hidden = Op(sync.PIPE_BARRIER, "S", line=line, listed=False, timed=False)
        opening: list[Node] = []
        closing: list[Node] = []
        for (signal, receiver), net in body.signals.items():
            if not signal.kind.endswith("free"):
                continue
            sets, waits = _HALVES[signal.crosses_cores]
            if receiver == signal.receivers[0]:
                opening.append(Call(_half(hidden, sets, signal)._replace(unit=signal.sender)))
            if net == 0:
                closing.append(Call(_half(hidden, waits, signal)._replace(unit=receiver)))
        for unit in sorted({unit for unit, _ in body.pipe_calls}):
            closing += self._synchronising(hidden._replace(unit=unit, drains="ALL"))
        return Body([*opening, *body.nodes, *closing])

    def _synchronise(self, op: Op) -> Iterator[Call]:
        if op.signal is None:
            return self._barrier(op)
        if not op.signal.crosses_cores:
            return self._flag(op, op.signal)
        if op.instruction.signal == SET:
            return self._cross_core_set(op, op.signal)
        return self._cross_core_wait(op, op.signal)

    def _barrier(self, op: Op) -> Iterator[Call]:
        if op.unit is None and op.drains in ("ALL", "MTE2"):
            yield from self._barrier(op._replace(unit=VECTOR_UNITS[0]))
            yield from self._barrier(op._replace(unit=CUBE_UNIT, listed=False))
            # Both cores are drained, so any pipe can carry the signal. The two cross in flight.
            for half in _HALVES[False] if op.drains == "ALL" else ():
                for source, to_cube in (("MTE2", False), ("MTE3", True)):
                    yield from self._across(op, half, Signal("barrier", 0, source, "S"), to_cube)
            return
        yield Call(op := op._replace(unit=_unit_of(op)))
        for pipe in PIPES if op.drains == "ALL" else ():
            if pipe != "FIX" or not self._chip.unified:
                yield Call(op._replace(drains=pipe, listed=False, timed=False))

    def _flag(self, op: Op, signal: Signal) -> Iterator[Call]:
        """A set or a wait, on the core or cores that have the flag's pipes."""
        pipes, unit = {signal.source, signal.target}, op.unit
        if unit is None and pipes == {"M", "V"}:
            # The vector pipe meets the cube only to read L0C, which FIX does on these chips.
            source, target = ("FIX" if p == "V" else p for p in (signal.source, signal.target))
            signal, unit = signal._replace(source=source, target=target), CUBE_UNIT
        elif unit is None and pipes & _ON_VECTOR_CORE and pipes & CUBE_ONLY_PIPES:
            yield from self._across(op, op.instruction, signal, signal.target in CUBE_ONLY_PIPES)
            return
        elif unit is None:
            unit = VECTOR_UNITS[0] if pipes & _ON_VECTOR_CORE else CUBE_UNIT
        own = signal._replace(sender=unit, receivers=(unit,))
        yield Call(_half(op, op.instruction, own)._replace(unit=unit))
        if op.unit is None and pipes == {"MTE2", "MTE3"}:
            # Both cores load from GM, so the cube core's loads need the same order.
            yield from self._across(op, op.instruction, signal, signal.target == "MTE2")

    def _across(self, op: Op, half: Instruction, flag: Signal, to_cube: bool) -> Iterator[Call]:
        """The mode 2 form of a flag. The idle vector core has to take part as well."""
        if not self._cube_works:
            return
        setting = half.signal == SET
        ends = [(unit, (CUBE_UNIT,)) for unit in VECTOR_UNITS]
        for sender, receivers in ends if to_cube else [(CUBE_UNIT, VECTOR_UNITS)]:
            signal = flag._replace(
                kind=f"route {flag.kind}", mode=2, sender=sender, receivers=receivers
            )
            routed = _half(op, _HALVES[True][not setting], signal)._replace(listed=False)
            for unit in (sender,) if setting else receivers:
                pipe = routed.pipe if setting else self._blocked(routed.pipe)
                yield Call(routed._replace(unit=unit, pipe=pipe))

    def _cross_core_set(self, op: Op, signal: Signal) -> Iterator[Call]:
        partners, flag_id = _partners(op, signal)
        own = signal._replace(id=flag_id, sender=_unit_of(op), receivers=partners)
        yield Call(op._replace(signal=own))

    def _cross_core_wait(self, op: Op, signal: Signal) -> Iterator[Call]:
        """A wait for each core that takes part. The first stands for the user's call."""
        (partners, flag_id), unit = _partners(op, signal), _unit_of(op)
        own_kind = (CUBE_UNIT,) if unit == CUBE_UNIT else VECTOR_UNITS
        senders = [(0, partner) for partner in partners]
        receivers = {0: (), 4: (unit,)}.get(signal.mode, own_kind)
        if "sender" in dict(op.attributes):
            senders = [dict(op.attributes)["sender"]]
        elif signal.mode == 0:
            places = (divmod(n, len(own_kind)) for n in range(dict(op.attributes)["cores"]))
            senders = [(group, own_kind[place]) for group, place in places]
        for position, (group, sender) in enumerate(senders):
            wait = op._replace(
                pipe=self._blocked(op.pipe),
                signal=signal._replace(id=flag_id, sender=sender, receivers=receivers),
                listed=op.listed and position == 0,
            )
            yield call_of(wait, (), {SENDING_GROUP: group})

    def _blocked(self, pipe: str) -> str:
        return "S" if self._chip["cross_core_wait_stops_issue"] else pipe

    def _hand_over(self, copy: Call) -> Iterator[Call]:
        """L0C to UB on split cores, keeping the order that the vector pipe would give it."""
        op, labels = copy.op, copy.op._replace(operands=(), fields=(), attributes=())

        def order(source: str, target: str, *, to_cube: bool) -> Iterator[Call]:
            for half in _HALVES[False]:
                yield from self._across(labels, half, Signal("result", 0, source, target), to_cube)

        yield from order("V", "FIX", to_cube=True)
        if self._chip.copy_pipe("L0C", "UB"):
            yield copy.changed(unit=CUBE_UNIT)
            yield from order("FIX", "V", to_cube=False)
            return
        written, read = copy.access(0), copy.access(1)
        if isinstance(read.lanes, Index):
            raise TypeError("a copy from L0C that is routed through GM needs a fixed block_len")
        if not self.buffers:
            self.buffers.append(
                Buffer("hand-over", "GM", self._chip.capacity("L0C"), role="private")
            )
        in_gm = Tensor(self.buffers[0], read.tensor.dtype)
        staged = rows_of(in_gm, read.repeats, read.lanes, read.lanes * in_gm.dtype.itemsize)
        yield call_of(op._replace(unit=CUBE_UNIT, pipe="FIX"), (staged, read), {})
        yield from order("FIX", "MTE2", to_cube=False)
        labels = labels._replace(unit=VECTOR_UNITS[0], listed=False)
        yield call_of(labels._replace(pipe="MTE2"), (written, staged), {})
        for half in _HALVES[False]:
            yield from self._flag(labels._replace(instruction=half), _LOADED)


_LOADED = Signal("software", 0, "MTE2", "V")
# The set and the wait of a flag, by whether it crosses cores.
_HALVES = {
    False: (sync.SET_FLAG, sync.WAIT_FLAG),
    True: (sync.CROSS_CORE_SET_FLAG, sync.CROSS_CORE_WAIT_FLAG),
}


def _partners(op: Op, signal: Signal) -> tuple[tuple[int, ...], int]:
    """The other side of a cross-core flag within its group, and the id by which both know it."""
    if signal.mode == 0:
        return (), signal.id
    if signal.mode != 1 and op.unit != CUBE_UNIT:
        return (CUBE_UNIT,), signal.id
    if signal.mode == 4:
        partner, flag_id = divmod(signal.id, SECOND_VECTOR_CORE)
        return (VECTOR_UNITS[partner],), flag_id
    return VECTOR_UNITS, signal.id
