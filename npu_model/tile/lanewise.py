"""The two forms that every lane-wise call takes: a count, or a mask with repeats and strides."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from npu_model.arguments import whole_number
from npu_model.ir.index import Index, Int
from npu_model.ir.routing import unit_for
from npu_model.ir.tensor import Access, Tensor, broadcast, rows_of
from npu_model.isa.instruction import Instruction
from npu_model.isa.types import BLOCK_BYTES, REPEAT_BYTES, DType
from npu_model.tile.masks import Extent, Mask, MaskCalls
from npu_model.tile.recorder import Fields, Number, element_bytes


class Repeats(TypedDict, total=False):
    """The keywords of a vector call's repeated form. `Builder.add` describes them."""

    repeats: Int
    block_strides: Sequence[int]
    repeat_strides: Sequence[int]


class Layout:
    """Where the tensors of one call have their lanes, and the fields that say so.

    `groups` gives, for each tensor, how many lanes share one of its elements.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        form: Repeats,
        extent: Extent,
        groups: Sequence[int] | None = None,
    ) -> None:
        repeats, lanes, _, _ = self.extent = extent
        groups, size = groups or [1] * len(tensors), max(t.dtype.itemsize for t in tensors)
        packed = [
            REPEAT_BYTES * tensor.dtype.itemsize // (size * group * BLOCK_BYTES)
            for tensor, group in zip(tensors, groups, strict=True)
        ]
        steps = checked_strides("repeat_strides", form.get("repeat_strides", packed), len(tensors))
        gaps = checked_strides(
            "block_strides", form.get("block_strides", [1] * len(steps)), len(steps)
        )
        self.accesses = [
            rows_of(tensor, repeats, lanes, step * BLOCK_BYTES, gap * BLOCK_BYTES)
            for tensor, step, gap in zip(tensors, steps, gaps, strict=True)
        ]
        for slot, group in enumerate(groups):
            if group > 1:
                self.accesses[slot] = self.accesses[slot]._replace(
                    lanes=lanes // group, group=group
                )
        self.fields: dict[str, Int | Sequence[int]] = {}
        if isinstance(extent.count, Index):
            self.fields["count"] = extent.count
        if form:
            self.fields.update(
                mask=lanes, repeats=repeats, repeat_strides=steps, block_strides=gaps
            )
            used = self.accesses[0].lanes if extent.count is None else extent.count
            if isinstance(used, Index) or used > self.accesses[0].block:
                self.fields["block stride of dst"] = gaps[0]


class LanewiseCalls(MaskCalls):
    def _vector(
        self,
        instruction: Instruction,
        tensors: Sequence[Tensor],
        count: Mask,
        form: Repeats,
        scalar: Number | None = None,
        *,
        attributes: Mapping[str, Any] | None = None,
        fields: Fields | None = None,
    ) -> None:
        """A call whose operands are `tensors`, and then perhaps a scalar."""
        layout = Layout(tensors, form, self._extent_of(instruction, tensors, count, form))
        accesses = layout.accesses
        if len(instruction.parameters) > len(tensors):
            accesses = [*accesses, self._scalar_operand(scalar, tensors[-1].dtype, layout)]
        self._record_lanes(instruction, accesses, layout, attributes=attributes, fields=fields)

    def _extent_of(
        self, instruction: Instruction, tensors: Sequence[Tensor], count: Mask, form: Repeats
    ) -> Extent:
        full = lanes_in_repeat(instruction, tensors, form)
        if form:
            return self._extent(instruction, count, form["repeats"], full)
        if count is not None:
            return self._counted(plain_count(instruction, count), full)
        if not self._in_counter_mode or self.chip.family == "950":
            raise ValueError(
                f"{instruction.name} takes None for its count only in counter mode, and never on "
                "the 950; give a count, or repeats="
            )
        return self._extent(instruction, None, 0, full)

    def _scalar_operand(self, scalar: Any, dtype: DType, layout: Layout) -> Access:
        return broadcast(self._in_register(scalar, dtype), *layout.extent[:2])

    def _record_lanes(
        self,
        instruction: Instruction,
        accesses: Sequence[Access],
        layout: Layout,
        *,
        attributes: Mapping[str, Any] | None = None,
        fields: Fields | None = None,
    ) -> None:
        fields = {**layout.fields, **(fields or {})}
        if self._context.in_routine:
            # A routine works out each repeat's address, so no field has to hold the stride.
            fields.pop("repeat_strides", None)
        self._record(
            instruction,
            *accesses,
            fields=fields,
            count=layout.extent.count,
            attributes=attributes,
            mask=layout.extent.bits,
        )

    @functools.cached_property
    def _special_registers(self) -> dict[tuple[str, int], Tensor]:
        return {}

    def _special_register(self, name: str, dtype: DType, new_bytes: int = 0) -> Tensor:
        """A register of the present vector core. A call that sets it gives `new_bytes`."""
        key = name, unit_for("V") if self._context.unit is None else self._context.unit
        if key not in self._special_registers:
            if not new_bytes:
                raise ValueError(f"nothing has set {name} on this core yet")
            self._special_registers[key] = self._new_register(dtype, b"\xff" * new_bytes)
        return self._special_registers[key]


def lanes_in_repeat(instruction: Instruction, tensors: Sequence[Tensor], form: Repeats) -> int:
    """The lanes of a whole repeat, or an error if the call does not have this form."""
    if unknown := form.keys() - Repeats.__annotations__.keys():
        raise TypeError(f"{instruction.name} has no argument {unknown.pop()!r}")
    if form and "repeats" not in form:
        raise TypeError(f"{instruction.name} takes strides only together with repeats")
    size, dtype = element_bytes(instruction, *tensors), tensors[-1].dtype
    if form and dtype.name in instruction.count_only.split():
        raise TypeError(f"{instruction.name} takes {dtype} only with a count; got repeats")
    return REPEAT_BYTES // size


def plain_count(instruction: Instruction, count: Mask) -> Int:
    if count is None or isinstance(count, Sequence):
        raise TypeError(f"{instruction.name} takes a mask only with repeats; got {count!r}")
    return count


def checked_strides(name: str, strides: Sequence[int], operands: int) -> list[int]:
    if not isinstance(strides, Sequence) or len(strides) != operands:
        raise ValueError(f"{name} must list {operands} strides, dst first; got {strides!r}")
    return [whole_number(name, stride, least=0) for stride in strides]
