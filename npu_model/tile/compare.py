"""Compare and Select, with their bits in UB or in the compare-mask register."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np

from npu_model.arguments import ceil_div, one_of
from npu_model.ir.index import Index, Int, checked_size
from npu_model.ir.tensor import Access, Tensor, rows_of
from npu_model.isa import compare
from npu_model.isa.compare import CMP_MASK_BYTES, LANES_IN_A_BYTE
from npu_model.isa.instruction import Instruction
from npu_model.isa.types import REPEAT_BYTES
from npu_model.tile.lanewise import LanewiseCalls, Layout, Repeats, lanes_in_repeat, plain_count
from npu_model.tile.masks import Extent, Mask
from npu_model.tile.recorder import InRegister, Number, element_bytes

_BYTE = np.dtype(np.uint8)
_CMP_MASK = "the compare mask (compare with dst=None, or set_cmp_mask)"
_SELECT_MODES = {
    "cmpmask_spr": compare.SELECT_SAME_BITS,
    "tensor_scalar": compare.SELECT_SCALAR,
    "tensor_tensor": compare.SELECT,
}


class CompareCalls(LanewiseCalls):
    def compare(
        self,
        dst: Tensor | None,
        a: Tensor,
        b: Tensor,
        mode: str,
        count: Mask,
        **form: Unpack[Repeats],
    ) -> None:
        """Writes a bit for each lane, lowest first: 1 where `a` and `b` are related by `mode`.

        Args:
            dst: uint8 or int8, filled without gaps. None stands for the compare-mask register,
                which takes one repeat: `count` is then its mask.
            a: The left side.
            b: The right side.
            mode: "lt", "gt", "eq", "le", "ge" or "ne".
            count: Elements, in whole repeats. With `repeats=` it is a mask, which only the 950
                heeds: the other chips compare every lane.
            form: As in `add`, but the strides are those of `a` and `b` alone.
        """
        if dst is not None:
            self._compare(compare.COMPARE, dst, (a, b), None, mode, count, form)
        elif isinstance(repeats := form.setdefault("repeats", 1), Index) or repeats != 1:
            raise ValueError(f"the compare-mask register holds one repeat; got {repeats}")
        else:
            register = self._special_register(_CMP_MASK, _BYTE, CMP_MASK_BYTES)
            self._compare(compare.COMPARE_TO_REGISTER, register, (a, b), None, mode, count, form)

    def compares(
        self, dst: Tensor, a: Tensor, s: Number, mode: str, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """As `compare`, with a number or a `Scalar` on the right. `dst` is uint8."""
        self._compare(compare.COMPARES, dst, (a,), s, mode, count, form)

    def compare_scalar(
        self, dst: Tensor, a: Tensor, s: Number, mode: str, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """The older name of `compares`."""
        self._compare(compare.COMPARE_SCALAR, dst, (a,), s, mode, count, form)

    def select(
        self,
        dst: Tensor,
        sel_mask: Tensor | None,
        a: Tensor,
        b: Tensor | Number | None,
        count: Mask,
        *,
        mode: str | None = None,
        **form: Unpack[Repeats],
    ) -> None:
        """`dst` is `a` where a lane's bit of `sel_mask` is 1, and `b` elsewhere.

        Args:
            dst: The result.
            sel_mask: Bits as `compare` writes them, in any unsigned type. None stands for the
                compare-mask register.
            a: A tensor.
            b: A tensor, a number or a `Scalar`. None is the first element that `set_cmp_mask` read.
            count: As in `add`.
            mode: AscendC's SELMODE. In "tensor_tensor" and "tensor_scalar" each repeat takes the
                next bits, and the 310P and A2 reserve 8 KiB of UB. In "cmpmask_spr" all repeats
                take the first bits. By default, the one that fits the operands.
            form: As in `add`. `sel_mask` has no strides.
        """
        if b is None:
            element_bytes(compare.SELECT_SCALAR, a)
            b = InRegister(self._special_register(_CMP_MASK, _BYTE).reinterpret_cast(a.dtype))
        row = _select_row(sel_mask, b, mode)
        tensors = (dst, a, b) if isinstance(b, Tensor) else (dst, a)
        layout = Layout(tensors, form, self._extent_of(row, tensors, count, form))
        written, *sources = layout.accesses
        if not isinstance(b, Tensor):
            sources.append(self._scalar_operand(b, a.dtype, layout))
        (repeats, lanes, *_), full = layout.extent, REPEAT_BYTES // a.dtype.itemsize
        holder = sel_mask or self._special_register(_CMP_MASK, _BYTE)
        advances = row in (compare.SELECT, compare.SELECT_SCALAR)
        used = full if isinstance(lanes, Index) else lanes
        bits = _bits(holder.reinterpret_cast(_BYTE), repeats, used, full if advances else 0)
        self._record_lanes(row, (written, bits, *sources), layout)

    def get_cmp_mask(self, dst: Tensor) -> None:
        """Copies the 16 bytes of the compare-mask register to UB."""
        if element_bytes(compare.GET_CMP_MASK, dst) > 4:
            raise TypeError(f"get_cmp_mask takes a dst of 8 to 32 bits; got {dst.dtype}")
        register = self._special_register(_CMP_MASK, _BYTE)
        self._record(compare.GET_CMP_MASK, _whole_register(dst), _whole_register(register))

    def set_cmp_mask(self, src: Tensor) -> None:
        """Fills the compare-mask register from 16 bytes of UB."""
        element_bytes(compare.SET_CMP_MASK, src)
        register = self._special_register(_CMP_MASK, _BYTE, CMP_MASK_BYTES)
        self._record(compare.SET_CMP_MASK, _whole_register(register), _whole_register(src))

    def _compare(
        self,
        row: Instruction,
        dst: Tensor,
        sources: Sequence[Tensor],
        scalar: Number | None,
        mode: str,
        count: Mask,
        form: Repeats,
    ) -> None:
        element_bytes(row, dst)
        full = lanes_in_repeat(row, sources, form)
        if self._in_counter_mode:
            raise ValueError(f"{row.name} is not modelled in counter mode; call set_mask_norm")
        if not form:
            extent = Extent(0, full, count=plain_count(row, count))
        elif self.chip.family == "950" or row is compare.COMPARE_TO_REGISTER:
            extent = self._extent(row, count, form["repeats"], full)
        else:
            extent = Extent(checked_size("repeats", form["repeats"]), full)
        layout = Layout(sources, form, extent)
        layout.fields.pop("block stride of dst", None)
        accesses = [_bits(dst, extent.repeats, full, full), *layout.accesses]
        if len(sources) == 1:
            accesses.append(self._scalar_operand(scalar, sources[0].dtype, layout))
        fields = None if extent.count is None else {"count": extent.count}
        self._record_lanes(row, accesses, layout, attributes={"mode": mode}, fields=fields)


def _select_row(sel_mask: Tensor | None, b: Tensor | Number, mode: str | None) -> Instruction:
    if sel_mask is not None and (not isinstance(sel_mask, Tensor) or sel_mask.dtype.kind != "u"):
        came = sel_mask.dtype if isinstance(sel_mask, Tensor) else repr(sel_mask)
        raise TypeError(f"select's sel_mask must be a tensor of an unsigned type; got {came}")
    fitting = ["tensor_tensor", "cmpmask_spr"] if isinstance(b, Tensor) else ["tensor_scalar"]
    if sel_mask is not None:
        return _SELECT_MODES[one_of("select's mode for this b", mode or fitting[0], fitting)]
    if mode not in (None, "cmpmask_spr") or not isinstance(b, Tensor):
        raise ValueError(
            "select from the compare-mask register is modelled only in mode 'cmpmask_spr', "
            "between two tensors; pass the bits as sel_mask"
        )
    return compare.SELECT_BY_REGISTER


def _bits(tensor: Tensor, repeats: Int, lanes: int, lanes_between_repeats: int) -> Access:
    used, step = ceil_div(lanes, LANES_IN_A_BYTE), lanes_between_repeats // LANES_IN_A_BYTE
    return rows_of(tensor, repeats, used, step)._replace(group=LANES_IN_A_BYTE)


def _whole_register(tensor: Tensor) -> Access:
    return rows_of(tensor.reinterpret_cast(_BYTE), 1, CMP_MASK_BYTES, 0)
