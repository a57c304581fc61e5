"""AscendC's TQue: buffers handed from one pipe to another and back, by flags."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

from npu_model.ir.routing import unit_for
from npu_model.ir.tensor import Tensor
from npu_model.ir.tree import Signal
from npu_model.isa import sync
from npu_model.isa.instruction import Instruction
from npu_model.tile.recorder import Recorder, T


class _State(NamedTuple):
    free: tuple[int, ...]
    filled: tuple[int, ...] = ()


class Queue:
    """Slots that a producer pipe fills and a consumer pipe empties. See `Builder.queue`."""

    def __init__(
        self,
        builder: Recorder,
        slots: Sequence[Tensor],
        producer: str,
        consumer: str,
        first_id: int,
    ) -> None:
        self._builder, self._slots = builder, tuple(slots)
        self._producer, self._consumer, self._first_id = producer, consumer, first_id
        self._initial = _State(tuple(range(len(slots))))

    def alloc_tensor(self) -> Tensor:
        """The next free slot. The producer waits until the consumer is done with it."""
        free, filled = self._state
        if not free:
            raise ValueError(f"{self._name} has no free slot; call free_tensor or raise its depth")
        self._state = _State(free[1:], filled)
        self._record(sync.ALLOC_TENSOR, sync.WAIT_FLAG, "free", free[0])
        return self._slots[free[0]]

    def en_que(self, tensor: Tensor) -> None:
        """Hands a filled slot to the consumer."""
        slot, (free, filled) = self._held_slot(tensor), self._state
        self._state = _State(free, (*filled, slot))
        self._record(sync.EN_QUE, sync.SET_FLAG, "full", slot)

    def de_que(self) -> Tensor:
        """The oldest filled slot. The consumer waits until the producer has filled it."""
        free, filled = self._state
        if not filled:
            raise ValueError(f"{self._name} is empty; call en_que before de_que")
        self._state = _State(free, filled[1:])
        self._record(sync.DE_QUE, sync.WAIT_FLAG, "full", filled[0])
        return self._slots[filled[0]]

    def free_tensor(self, tensor: Tensor) -> None:
        """Gives a slot back to the producer."""
        slot, (free, filled) = self._held_slot(tensor), self._state
        self._state = _State((*free, slot), filled)
        self._record(sync.FREE_TENSOR, sync.SET_FLAG, "free", slot)

    @property
    def _name(self) -> str:
        return f"queue {self._slots[0].buffer.name.partition('[')[0]!r}"

    @property
    def _key(self) -> tuple[int, int]:
        """Each core has slots of its own."""
        unit = self._builder._context.unit
        return self._first_id, unit_for(self._consumer) if unit is None else unit

    @property
    def _state(self) -> _State:
        return self._builder._state(self._key, self._initial)

    @_state.setter
    def _state(self, state: _State) -> None:
        self._builder._set_state(self._key, state, self._initial)

    def _held_slot(self, tensor: Tensor) -> int:
        buffers = [slot.buffer for slot in self._slots]
        slot = buffers.index(tensor.buffer) if tensor.buffer in buffers else None
        if slot is None or slot in (*self._state.free, *self._state.filled):
            raise ValueError(
                f"{tensor.buffer.name!r} is not held from {self._name}; "
                "take it with alloc_tensor or de_que"
            )
        return slot

    def _record(self, call: Instruction, half: Instruction, kind: str, slot: int) -> None:
        pipes = (self._producer, self._consumer)
        source, target = pipes if kind == "full" else pipes[::-1]
        with self._builder._within(unit=self._key[1]):
            self._builder._record(call)
        with self._builder._within(listed=False):
            self._builder._signal(half, Signal(kind, self._first_id + slot, source, target))


class Ring(Generic[T]):
    """Hands out its items in turn, also inside recorded loops. See `Builder.ring`."""

    def __init__(self, builder: Recorder, items: Sequence[T]) -> None:
        self._builder, self._items = builder, tuple(items)

    def next(self) -> T:
        """The item whose turn it is."""
        turn = self._builder._state(self, 0)
        self._builder._set_state(self, (turn + 1) % len(self._items), 0)
        return self._items[turn]
