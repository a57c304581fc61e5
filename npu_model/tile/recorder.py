"""`Recorder`: takes down calls with their core, stage and source line, and hands out registers.

Each family of the tile language's methods is a subclass that turns its arguments into operands and
calls `_record`. The instruction's row checks them.
"""

import contextlib
import dataclasses
import math
import numbers
import os
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from npu_model.arguments import one_of, whole_number
from npu_model.chips import Chip, get_chip
from npu_model.ir.index import Index, Int
from npu_model.ir.tensor import Access, Buffer, Tensor, broadcast
from npu_model.ir.tree import ELEMENTS, Node, Op, Signal, call_of
from npu_model.isa import scalar, sync
from npu_model.isa.instruction import Instruction, Mode
from npu_model.isa.types import CUBE_UNIT, FLOATS, REGISTER_BYTES, REGISTERS, DType, as_dtype

MAX_RECORDED = 2_000_000

T = TypeVar("T")
# What one core carries from call to call, such as its queues' slots, where that is not as it began.
States = frozenset[tuple[Hashable, Hashable]]
Fields = Mapping[str, Int | Sequence[int]]

_LANGUAGE_FILES = (os.path.dirname(__file__) + os.sep, contextlib.__file__)


class Context(NamedTuple):
    """Where the next call goes, and how it is labelled. Most fields are as in `Op`."""

    group: int
    unit: int | None
    stage: str = ""
    listed: bool = True
    runs: bool = True
    timed: bool = True
    part_of: str = ""
    in_routine: bool = False
    vector_launch: bool = False  # whether the kernel was launched on vector cores alone


@dataclasses.dataclass(frozen=True, eq=False)
class InRegister:
    """A value that is known only when the program runs."""

    _register: Tensor


Number = float | Index | InRegister


class Recorder:
    def __init__(self, chip: Chip | str) -> None:
        self.chip = get_chip(chip)
        self._context = Context(0, CUBE_UNIT if self.chip.unified else None)
        self._streams: dict[int, list[Node]] = {}
        self._open: list[list[Node]] = []  # the bodies of the loops and blocks being recorded
        self._states_of_group: dict[int, States] = {}
        self._checked: set[Op] = set()
        self._recorded = 0
        self._buffers: list[Buffer] = []
        self._in_block = False
        self._names: set[str] = set()
        self._register_file = Buffer("registers", REGISTERS, 2**31)
        self._registers = bytearray()  # their contents at launch
        self._constants: dict[bytes, int] = {}
        self._arguments: dict[str, tuple[int, float | None]] = {}

    def _record(
        self,
        instruction: Instruction,
        *accesses: Access,
        fields: Fields | None = None,
        count: Int | None = None,
        attributes: Mapping[str, Any] | None = None,
        pipe: str | None = None,
        **more: Any,
    ) -> None:
        """Adds one call.

        Args:
            instruction: Its row.
            accesses: One for each of the row's parameters.
            fields: Values for the row's limits and numbers, in the user's own units.
            count: For a call that takes a count of elements in place of repeats.
            attributes: A value for each of the row's options.
            pipe: For a row that has none; a copy's is found from its path.
            more: Further fields of its `Op`.
        """
        self._recorded += 1
        if self._recorded > MAX_RECORDED:
            raise ValueError(
                f"a program may record at most {MAX_RECORDED:,} instructions; write its long "
                "loops with repeat() or each(), which record their bodies once"
            )
        # A path that the chip lacks is recorded all the same, for `check` to report.
        pipe = pipe or instruction.pipe or self._copy_pipe(*accesses) or "MTE3"
        _, unit, stage, listed, runs, timed, part_of, in_routine, _ = self._context
        op = Op(
            *(instruction, pipe, unit, stage, user_line()),
            attributes=tuple(attributes.items()) if attributes else (),
            listed=listed,
            runs=runs,
            timed=timed,
            part_of=part_of,
            in_routine=in_routine and pipe == "V" and bool(accesses),
            **more,
        )
        # A field that depends on a loop's index stays with the call, for `check` to judge.
        fields, needed = fields or {}, instruction.kept_fields
        kept = {n: x for n, x in fields.items() if isinstance(x, Index) or n in needed}
        if count is not None:
            kept[ELEMENTS] = (
                count if isinstance(count, Index) else whole_number("count", count, least=0)
            )
        call = call_of(op, accesses, cast(Mapping[str, Int], kept))
        if call.op not in self._checked:
            _check_operands(call.op)
            self._checked.add(call.op)
        if fields:
            _check_fields(call.op, self.chip, fields)
        self._nodes.append(call)

    def _copy_pipe(self, written: Access, read: Access, *_: Access) -> str | None:
        return self.chip.copy_pipe(read.tensor.memory, written.tensor.memory)

    def _signal(self, instruction: Instruction, signal: Signal, **more: Any) -> None:
        """The set or the wait of a flag within a core."""
        pipe = signal.source if instruction.signal == sync.SET else signal.target
        self._record(instruction, pipe=pipe, signal=signal, **more)

    def _order(self, source: str, target: str) -> None:
        """A flag inside a call that is made of several."""
        for instruction in (sync.SET_FLAG, sync.WAIT_FLAG):
            self._signal(instruction, Signal("software", 0, source, target))

    def _barrier(self, pipe: str) -> None:
        self._record(sync.PIPE_BARRIER, pipe="S" if pipe == "ALL" else pipe, drains=pipe)

    @contextlib.contextmanager
    def _as_one_call(self, instruction: Instruction, pipe: str) -> Iterator[None]:
        """The calls inside it are the steps of one call, and only that one is counted."""
        with self._within(runs=False, timed=False):
            self._record(instruction, pipe=pipe)
        with self._steps_of(instruction):
            yield

    def _steps_of(self, instruction: Instruction) -> contextlib.AbstractContextManager[None]:
        """The calls inside it belong to one that was just recorded, and are not counted."""
        return self._within(listed=False, part_of=self._context.part_of or instruction.name)

    @property
    def _nodes(self) -> list[Node]:
        return self._open[-1] if self._open else self._streams.setdefault(self._context.group, [])

    @contextlib.contextmanager
    def _within(self, **changes: Any) -> Iterator[None]:
        outer = self._context
        self._context = outer._replace(**changes)
        try:
            yield
        finally:
            self._context = outer

    @property
    def _states(self) -> States:
        return self._states_of_group.get(self._context.group, frozenset())

    @_states.setter
    def _states(self, states: States) -> None:
        self._states_of_group[self._context.group] = states

    def _state(self, key: Hashable, initial: T) -> T:
        """Something that the present group carries from call to call. Loops take care of it."""
        return cast(T, dict(self._states).get(key, initial))

    def _set_state(self, key: Hashable, state: Hashable, initial: Hashable) -> None:
        # What was never used and what is back at its start must be equal, or loops would not close.
        states = {**dict(self._states), key: state}
        if state == initial:
            del states[key]
        self._states = frozenset(states.items())

    def _mode(self, mode: Mode, default: T) -> T:
        """The present core's value of a setting."""
        return self._state((mode, self._context.unit), default)

    def _set_mode(
        self, instruction: Instruction, value: Hashable, default: Hashable, **more: Any
    ) -> None:
        """Records a call that changes its row's `mode`."""
        self._set_state((instruction.mode, self._context.unit), value, default)
        self._record(instruction, attributes={"resets": value == default}, **more)

    def _global(
        self, name: str, shape: int | Sequence[int], dtype: DTypeLike, role: str, **more: Any
    ) -> Tensor:
        self._take_name(name)
        listed = shape if isinstance(shape, Sequence) else (shape,)
        sizes = tuple(whole_number(f"each size of {name}", size, least=0) for size in listed)
        found = as_dtype(dtype)
        size_bytes = math.prod(sizes) * found.itemsize
        self._buffers.append(Buffer(name, "GM", size_bytes, 0, role, sizes, found, **more))
        return Tensor(self._buffers[-1], found)

    @contextlib.contextmanager
    def _on(self, group: int, unit: int | None) -> Iterator[None]:
        if self._open and group != self._context.group:
            raise ValueError(
                "a repeat(), each() or call() stays within one cube core and its vector cores; "
                "loop over cores with a Python range, outside it"
            )
        with self._within(group=group, unit=unit):
            yield

    def _take_name(self, name: str) -> None:
        if name in self._names:
            raise ValueError(f"the name {name!r} is already taken in this program")
        self._names.add(name)

    def _new_register(self, dtype: DType, contents: bytes = b"") -> Tensor:
        register = Tensor(self._register_file, dtype, len(self._registers))
        self._registers += contents.ljust(REGISTER_BYTES, b"\0")
        return register

    def _in_register(self, value: Number, dtype: DType) -> Tensor:
        """A register that holds `value` as `dtype`."""
        is_float = dtype in FLOATS
        if isinstance(value, InRegister) and (value._register.dtype in FLOATS) == is_float:
            if value._register.dtype == dtype:
                return value._register
            register = self._new_register(dtype)
            self._record(scalar.SCALAR_MOVE, broadcast(register), broadcast(value._register))
            return register
        if isinstance(value, Index) and not is_float:
            register = self._new_register(dtype)
            self._record(scalar.SCALAR_INDEX, broadcast(register), fields={"first": value})
            return register
        if not isinstance(value, numbers.Real if is_float else numbers.Integral):
            came = (
                f"a {value._register.dtype} Scalar"
                if isinstance(value, InRegister)
                else repr(value)
            )
            raise TypeError(f"the scalar must be a number that suits {dtype}; got {came}")
        if not is_float:
            bounds = np.iinfo(dtype)
            whole_number(f"an {dtype} scalar", value, least=bounds.min, most=bounds.max)
        with np.errstate(over="ignore"):
            bits = np.array(value).astype(dtype).tobytes().ljust(REGISTER_BYTES, b"\0")
        if bits not in self._constants:
            self._constants[bits] = len(self._registers)
            self._new_register(dtype, bits)
        return Tensor(self._register_file, dtype, self._constants[bits])


def element_bytes(instruction: Instruction, *tensors: Tensor) -> int:
    """The size of the widest type among a call's tensors, or an error if one is no tensor."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{instruction.name} takes tensors; got {tensor!r}")
    return max(tensor.dtype.itemsize for tensor in tensors)


def user_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LANGUAGE_FILES):
        frame = frame.f_back
    if frame is None:
        return ""
    # Two path parts tell files apart without naming the machine's folders.
    return f"{'/'.join(frame.f_code.co_filename.split(os.sep)[-2:])}:{frame.f_lineno}"


def _check_operands(op: Op) -> None:
    instruction = op.instruction
    for name, value in op.attributes:
        if name in instruction.attributes:
            one_of(name, value, instruction.attributes[name])
    if not op.operands:
        return
    for parameter, (buffer, *_) in zip(instruction.parameters, op.operands, strict=True):
        if buffer.memory not in parameter.memories:
            raise ValueError(
                f"{instruction.name}'s {parameter.name} must be in "
                f"{' or '.join(m for m in parameter.memories if m != 'VREG')}; "
                f"{buffer.name!r} is in {buffer.memory}: copy it first"
            )
    instruction.signature([operand.dtype for operand in op.operands])


def _check_fields(op: Op, chip: Chip, fields: Fields) -> None:
    size = op.element_bytes
    for name, given in fields.items():
        limit = op.instruction.limit(name, chip.family, size)
        for value in given if isinstance(given, tuple | list) else (given,):
            if isinstance(value, Index) or limit.advice:
                continue
            if not limit.allows(whole_number(name, value, least=-(2**63))):
                raise ValueError(
                    f"{op.call} on the {chip.name}: the {name} must be {limit}; got {value}"
                )
