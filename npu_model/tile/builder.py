"""`Builder`: declares memory, picks cores, and closes a recording into a `Program`."""

import contextlib
import difflib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from npu_model.arguments import one_of, round_up, whole_number
from npu_model.chips import Chip
from npu_model.ir.lowering import lower
from npu_model.ir.program import Program
from npu_model.ir.recording import Recording
from npu_model.ir.routing import route
from npu_model.ir.tensor import Buffer, Tensor
from npu_model.ir.tree import Body
from npu_model.isa import vector
from npu_model.isa.types import (
    ALIGNMENT,
    CUBE_UNIT,
    PIPES,
    REPEAT_BYTES,
    VECTOR_REGISTERS,
    VECTOR_UNITS,
    as_dtype,
)
from npu_model.tile.compare import CompareCalls
from npu_model.tile.compound import CompoundCalls
from npu_model.tile.cube import CubeCalls
from npu_model.tile.fixpipe import FixpipeCalls
from npu_model.tile.queues import Queue, Ring
from npu_model.tile.rearrange import RearrangeCalls
from npu_model.tile.recorder import T, user_line
from npu_model.tile.reduce_all import ReduceAllCalls
from npu_model.tile.sort import SortCalls
from npu_model.tile.sync import SyncCalls
from npu_model.tile.system import SystemCalls
from npu_model.tile.vector import VectorCalls
from npu_model.tile.windows import WindowCalls

# Basic calls that are known, and refused.
NOT_MODELLED = {
    "convolution loads": (
        *("set_fmatrix", "set_load_data_padding_value", "set_load_data_boundary"),
        *("set_load_data_repeat", "set_load_data_repeat_with_stride", "load_data_with_stride"),
        "load_image_to_local",
    ),
    "sparse and block-scaled products": ("mmad_with_sparse", "mmad_mx"),
    "these settings of the cube": (
        "set_hf32_trans_mode",
        "set_fix_pipe_clip_relu",
        "set_fix_pipe_addr",
    ),
    "collectives": ("get_hccl_context",),
    "the 950's mutexes": ("alloc_mutex_id", "release_mutex_id"),
}


class Builder(
    CompoundCalls,
    CompareCalls,
    VectorCalls,
    ReduceAllCalls,
    RearrangeCalls,
    SortCalls,
    WindowCalls,
    CubeCalls,
    FixpipeCalls,
    SyncCalls,
    SystemCalls,
):
    """Records a kernel, call by call, for one chip.

    Calls go to core 0 unless they are inside `core`, `cube_core` or `vector_core`.

    Example:
        >>> b = Builder("310P3")
        >>> x, y = b.input("x", 64, "float32"), b.output("y", 64, "float32")
        >>> row = b.buffer("row", 64, "float32")
        >>> b.data_copy(row, x, 64)
        >>> b.flag("MTE2", "V")
        >>> b.muls(row, row, 2.0, 64)
        >>> b.flag("V", "MTE3")
        >>> b.data_copy(y, row, 64)
        >>> b.finish().counts()["data_copy"]
        2
    """

    def __init__(self, chip: Chip | str) -> None:
        super().__init__(chip)
        self._fixed_inputs: dict[str, object] = {}

    def input(
        self, name: str, shape: int | Sequence[int], dtype: DTypeLike, *, l2: str = "cold"
    ) -> Tensor:
        """A tensor in GM, filled from `inputs[name]`. Offsets into it are flat and row-major.

        `l2` is "cold" if it starts in memory, "warm" if an earlier kernel has left it in L2, and
        "bypass" if its reads always come from memory and push nothing out of L2.
        """
        return self._global(
            name, shape, dtype, "input", l2=one_of("l2", l2, ("cold", "warm", "bypass"))
        )

    def output(
        self, name: str, shape: int | Sequence[int], dtype: DTypeLike, *, zeroed: bool = False
    ) -> Tensor:
        """A tensor in GM that `execute` returns.

        `execute` starts it as zeros, but on a chip it holds whatever was there before. `zeroed`
        tells `check` that the host clears it before the launch, as atomic adds need.
        """
        return self._global(name, shape, dtype, "output", zeroed=bool(zeroed))

    def input_output(self, name: str, shape: int | Sequence[int], dtype: DTypeLike) -> Tensor:
        """A tensor in GM that is filled from `inputs[name]`, updated in place, and returned."""
        return self._global(name, shape, dtype, "input_output")

    def workspace(self, name: str, shape: int | Sequence[int], dtype: DTypeLike) -> Tensor:
        """Scratch space in GM, shared by all cores. It starts unwritten."""
        return self._global(name, shape, dtype, "workspace")

    def fixed_input(self, name: str, value: object) -> None:
        """Notes an input that the control flow was built for, so that `execute` refuses others.

        A frozenset lists several spellings of one value.
        """
        self._fixed_inputs[name] = value

    def buffer(
        self, name: str, count: int, dtype: DTypeLike, *, memory: str = "UB", at: int | None = None
    ) -> Tensor:
        """`count` elements of on-chip memory, at the same address in every core.

        Args:
            name: What findings and pictures call it.
            count: Its size in elements.
            dtype: Its type; `reinterpret_cast` gives other views.
            memory: "UB", "L1", "L0A", "L0B", "L0C", "BT" (the bias table) or "FB" (Fixpipe's).
            at: A byte address, to lie over other buffers. By default it follows the last one.
        """
        self._take_name(name)
        alignment = ALIGNMENT[one_of("memory", memory, ALIGNMENT)]
        size = whole_number("count", count, least=0) * as_dtype(dtype).itemsize
        if at is None:
            at = self._next_address(memory, alignment)
        self._buffers.append(Buffer(name, memory, size, whole_number("at", at, least=0)))
        return Tensor(self._buffers[-1], as_dtype(dtype))

    def vector_registers(self, name: str, count: int, dtype: DTypeLike) -> Tensor:
        """Room for the values that one call of a `routine` passes to the next.

        On the 950 they go through registers, one repeat at a time, and take no UB. On other chips
        this is a buffer in UB.
        """
        if not self.chip["vector_registers"]:
            return self.buffer(name, count, dtype)
        self._take_name(name)
        size = whole_number("count", count, least=0) * as_dtype(dtype).itemsize
        at = self._next_address(VECTOR_REGISTERS, REPEAT_BYTES)
        self._buffers.append(Buffer(name, VECTOR_REGISTERS, size, at))
        return Tensor(self._buffers[-1], as_dtype(dtype))

    def stage(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Labels the calls inside it, for counts, estimates, findings and pictures."""
        return self._within(stage=str(name))

    @contextlib.contextmanager
    def routine(self) -> Iterator[None]:
        """The vector calls inside it form one vector function on the 950. Elsewhere, no effect."""
        if launches := self.chip["vector_registers"] and not self._context.in_routine:
            self._record(vector.ROUTINE)
        with self._within(in_routine=launches or self._context.in_routine):
            yield

    def ring(self, items: Sequence[T]) -> Ring[T]:
        """`ring.next()` gives `items` in turn, as a queue does its slots, but sets no flags."""
        if not len(items):
            raise ValueError("items must hold at least one thing; got none")
        return Ring(self, items)

    def queue(
        self,
        name: str,
        count: int,
        dtype: DTypeLike,
        *,
        producer: str,
        consumer: str,
        depth: int = 1,
        memory: str = "UB",
        at: int | None = None,
    ) -> Queue:
        """`depth` buffers of `count` elements that pass between two pipes; 2 is double buffering.

        A VECIN queue goes from "MTE2" to "V", a VECOUT queue from "V" to "MTE3". With `at`, all
        slots lie at that one address.
        """
        one_of("producer", producer, PIPES)
        one_of("consumer", consumer, [pipe for pipe in PIPES if pipe != producer])
        first_id = len(self._buffers)
        slots = [
            self.buffer(
                f"{name}[{slot}]" if depth > 1 else name, count, dtype, memory=memory, at=at
            )
            for slot in range(whole_number("depth", depth, least=1, most=8))
        ]
        return Queue(self, slots, producer, consumer, first_id)

    def core(self, index: int) -> contextlib.AbstractContextManager[None]:
        """Records for one unified core.

        On A2 and the 950 that is a cube core with its first vector core: each call goes to the
        one that has its pipe, and copies and flags between them take the paths the chip has.
        """
        whole_number("the core index", index, least=0, most=self.chip.cube_cores - 1)
        return self._on(index, CUBE_UNIT if self.chip.unified else None)

    def cube_core(self, index: int) -> contextlib.AbstractContextManager[None]:
        """Records for one cube core (AIC). On the 310P it is the same as `core`."""
        whole_number("the cube core index", index, least=0, most=self.chip.cube_cores - 1)
        return self._on(index, CUBE_UNIT)

    def vector_core(self, index: int) -> contextlib.AbstractContextManager[None]:
        """Records for one vector core (AIV). Cube core `i` has `2 i` and `2 i + 1`."""
        whole_number("the vector core index", index, least=0, most=self.chip.vector_cores - 1)
        if self.chip.unified:
            return self._on(index, CUBE_UNIT)
        return self._on(index // 2, VECTOR_UNITS[index % 2])

    def own_vector_core(self, which: int) -> contextlib.AbstractContextManager[None]:
        """Records for vector core 0 or 1 of the present cube core, also inside its loops."""
        whole_number("which", which, least=0, most=0 if self.chip.unified else 1)
        return self._within(unit=CUBE_UNIT if self.chip.unified else VECTOR_UNITS[which])

    def finish(self, *, name: str = "program", what_if: bool = False, launches: int = 1) -> Program:
        """Ends the recording.

        Args:
            name: What reports call the program.
            what_if: Whether this is a port to a chip that the real kernel does not run on.
            launches: How many kernels in a row it stands for. Each pays for a launch.
        """
        if self._open:
            raise ValueError("a repeat() or each() was left early; remove the break or return")
        recorded = {group: Body(nodes) for group, nodes in sorted(self._streams.items())}
        streams, added = route(lower(recorded, self.chip), self.chip, user_line())
        recording = Recording(
            name=name,
            chip=self.chip,
            what_if=what_if,
            launches=whole_number("launches", launches, least=1),
            buffers=(*self._buffers, *added),
            arguments=dict(self._arguments),
            fixed_inputs=dict(self._fixed_inputs),
            registers=np.array(self._registers, np.uint8),
            streams=streams,
        )
        return Program(recording)

    if not TYPE_CHECKING:  # where it would make every misspelt name pass

        def __getattr__(self, name: str) -> NoReturn:
            for kind, names in NOT_MODELLED.items():
                if name in names:
                    raise AttributeError(f"{name} is refused: {kind} are not modelled")
            near = difflib.get_close_matches(name, [n for n in dir(type(self)) if n[0] != "_"], 1)
            hint = f"; did you mean {near[0]}?" if near else ""
            raise AttributeError(f"the tile language has no call {name!r}{hint}")

    def _next_address(self, memory: str, alignment: int) -> int:
        ends = [b.at + b.size_bytes for b in self._buffers if b.memory == memory]
        return round_up(max(ends, default=0), alignment)
