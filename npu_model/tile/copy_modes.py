"""The settings that change what later copies do: atomics, the padding value and loop mode."""

import contextlib
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from npu_model.arguments import one_of, whole_number
from npu_model.ir.index import Index, Int
from npu_model.ir.tensor import Access, Tensor
from npu_model.isa import atomic, copy
from npu_model.isa.instruction import Instruction, Limit, Mode
from npu_model.isa.types import CUBE_UNIT, VECTOR_UNITS, DType, as_dtype
from npu_model.tile.loops import Loops
from npu_model.tile.recorder import Fields

Atomic = tuple[str, DType]
Pair = tuple[int, int]

_LOOP_CALLS = {
    "OUT_TO_UB": (copy.SET_LOOP_IN, copy.RESET_LOOP_IN),
    "UB_TO_OUT": (copy.SET_LOOP_OUT, copy.RESET_LOOP_OUT),
}
_LOOP_MODES = {("GM", "UB"): copy.SET_LOOP_IN.mode, ("UB", "GM"): copy.SET_LOOP_OUT.mode}


def unless_aligned(limit: Limit, value: Int) -> dict[str, Int]:
    """That field, only if `value` can be off its step: a field keeps a loop from being sampled."""
    parts = (value.constant, *value.terms.values()) if isinstance(value, Index) else (value,)
    return {limit.field: value} if any(part % limit.step for part in parts) else {}


class CopyModes(Loops):
    def set_atomic_add(self, dtype: DTypeLike) -> None:
        """From here on, this core's copies and Fixpipes into GM add to the `dtype` values there.

        Nothing clears GM first. End the mode with `set_atomic_none`.
        """
        self._set_atomic(atomic.SET_ATOMIC_ADD, "add", dtype)

    def set_atomic_max(self, dtype: DTypeLike) -> None:
        """Like `set_atomic_add`, keeping the larger value. Not on the 310P."""
        self._set_atomic(atomic.SET_ATOMIC_MAX, "max", dtype)

    def set_atomic_min(self, dtype: DTypeLike) -> None:
        """Like `set_atomic_add`, keeping the smaller value. Not on the 310P."""
        self._set_atomic(atomic.SET_ATOMIC_MIN, "min", dtype)

    def set_atomic_none(self) -> None:
        """Copies into GM overwrite it again."""
        self._set_mode(atomic.SET_ATOMIC_NONE, None, None)

    def disable_dma_atomic(self) -> None:
        """The newer name of `set_atomic_none`."""
        self.set_atomic_none()

    def set_pad_value(self, value: float) -> None:
        """What `data_copy_pad` pads with when it is given no `value`. Not on the 310P."""
        if not isinstance(value, numbers.Real):
            raise TypeError(f"set_pad_value takes a plain number; got {value!r}")
        self._set_mode(copy.SET_PAD_VALUE, value, None)

    def set_loop_mode_para(
        self, direction: str, *, sizes: Pair, src_strides: Pair, dst_strides: Pair
    ) -> None:
        """Makes each later `data_copy` and `data_copy_pad` run in two loops. On the 950 only.

        Args:
            direction: "OUT_TO_UB" for copies from GM to UB, or "UB_TO_OUT".
            sizes: The iterations of the inner loop and of the outer one.
            src_strides: For each loop, the bytes from one iteration's start to the next one's.
            dst_strides: The same for the destination.
        """
        given = {"sizes": sizes, "src_strides": src_strides, "dst_strides": dst_strides}
        for name, pair in given.items():
            if not isinstance(pair, Sequence) or len(pair) != 2:
                raise TypeError(f"{name} must be a pair (inner, outer); got {pair!r}")
        fields = {n: tuple(whole_number(n, x, least=0) for x in pair) for n, pair in given.items()}
        row = _LOOP_CALLS[one_of("direction", direction, _LOOP_CALLS)][0]
        self._set_mode(row, tuple(zip(*fields.values(), strict=True)), None, fields=fields)

    def reset_loop_mode_para(self, direction: str) -> None:
        """Ends loop mode for "OUT_TO_UB" or "UB_TO_OUT"."""
        self._set_mode(_LOOP_CALLS[one_of("direction", direction, _LOOP_CALLS)][1], None, None)

    def nd_dma_dci(self) -> None:
        """Empties the cache of the 950's multi-dimensional copy. The model has no such cache."""
        self._record(copy.ND_DMA_DCI)

    def _set_atomic(self, instruction: Instruction, how: str, dtype: DTypeLike) -> None:
        taken = atomic.ATOMIC_TYPES[self.chip.family].split()
        if (found := as_dtype(dtype)).name not in taken:
            raise TypeError(
                f"{instruction.name} on the {self.chip.name} takes {', '.join(taken)}; got {found}"
            )
        self._set_mode(instruction, (how, found), None)

    def _own_mode(self, mode: Mode) -> Any:
        """The present core's setting, or None. `core` and the single cores keep theirs apart."""
        shared = (CUBE_UNIT, VECTOR_UNITS[0])
        unit, value = self._context.unit, self._mode(mode, None)
        others = shared if unit is None else (None,) * (unit in shared)
        if value is None and any(self._state((mode, other), None) for other in others):
            raise ValueError(
                f"the {mode.name} was set for this core in another kind of block; set it and use "
                "it both inside core(), or both inside cube_core() or vector_core()"
            )
        return value

    def _atomic(self, dst: Tensor) -> str | None:
        """How a copy to `dst` is combined with what is there."""
        mode: Atomic | None = self._own_mode(atomic.ATOMIC)
        if mode is None or dst.memory != "GM":
            return None
        if mode[1] != dst.dtype:
            raise TypeError(
                f"the atomic mode is set for {mode[1]}, and {dst.buffer.name!r} is written as "
                f"{dst.dtype}; set it for that type, or call set_atomic_none first"
            )
        return mode[0]

    def _copy(
        self,
        rows: tuple[Instruction, Instruction],
        written: Access,
        *read: Access,
        fields: Fields,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        """Records the first of `rows`, or the second in the atomic mode."""
        if how := self._atomic(written.tensor):
            attributes = {**(attributes or {}), "atomic": how}
        self._record(rows[bool(how)], written, *read, fields=fields, attributes=attributes)

    def _part_of(self, instruction: Instruction) -> contextlib.AbstractContextManager[None]:
        """For work that belongs to a call, and is neither counted nor timed by itself."""
        return self._within(listed=False, timed=False, part_of=instruction.name)

    def _passes(self, instruction: Instruction, count: int) -> Iterator[Int]:
        """The iterations of a loop that one call runs by itself. Only the first is counted."""
        if count:
            yield 0
        if count > 1:
            with self._within(listed=False, part_of=instruction.name):
                yield from (index + 1 for index in self.repeat(count - 1))

    def _loop_start(self, dst: Tensor, src: Tensor) -> dict[str, Int]:
        """In loop mode, a copy starts on a block in GM too."""
        mode = _LOOP_MODES.get((src.memory, dst.memory))
        if mode is None or self._mode(mode, None) is None:
            return {}
        return unless_aligned(copy.LOOP_START, (src if src.memory == "GM" else dst).offset_bytes)

    def _looped(
        self, instruction: Instruction, dst: Tensor, src: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Where a copy writes and reads in each iteration of loop mode, or just the once."""
        mode = _LOOP_MODES.get((src.memory, dst.memory))
        loops: tuple[tuple[int, int, int], ...] | None = self._own_mode(mode) if mode else None
        if loops is None:
            yield dst, src
            return
        (inner, src_step, dst_step), (outer, src_leap, dst_leap) = loops
        for j in self._passes(instruction, outer):
            for i in self._passes(instruction, inner):
                yield (
                    Tensor(dst.buffer, dst.dtype, dst.offset_bytes + i * dst_step + j * dst_leap),
                    Tensor(src.buffer, src.dtype, src.offset_bytes + i * src_step + j * src_leap),
                )
