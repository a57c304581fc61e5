"""The vector unit's reductions of each repeat, block or pair, under AscendC's names."""

from typing import Any, TypedDict, Unpack

from npu_model.arguments import ceil_div, one_of, whole_number
from npu_model.ir.index import Index, Int
from npu_model.ir.tensor import Access, Tensor, rows_of, start_of
from npu_model.isa import reduce
from npu_model.isa.instruction import Instruction
from npu_model.isa.reduce import INDEX, ORDERS, VALUE
from npu_model.isa.types import BLOCK_BYTES, REPEAT_BYTES
from npu_model.tile.masks import Extent, Mask, MaskCalls
from npu_model.tile.recorder import element_bytes

_BLOCKS = REPEAT_BYTES // BLOCK_BYTES


class Strides(TypedDict, total=False):
    """The keywords of a reduction's strides. `Builder.whole_reduce_sum` describes them."""

    dst_repeat_stride: int
    src_block_stride: int
    src_repeat_stride: int


class ReduceCalls(MaskCalls):
    def whole_reduce_sum(
        self,
        dst: Tensor,
        a: Tensor,
        mask: Mask,
        repeats: Int = 1,
        *,
        dst_repeat_stride: int = 1,
        src_repeat_stride: int = _BLOCKS,
        src_block_stride: int = 1,
    ) -> None:
        """Sums each repeat as a tree of neighbours.

        In all reductions the unit of `dst_repeat_stride` is what one repeat stores, and that of
        the strides of `a` is a 32-byte block. The 950 sums 16-bit integers into 32 bits.
        """
        element_bytes(reduce.WHOLE_REDUCE_SUM, dst, a)
        widens = a.dtype.kind in "iu" and a.dtype != dst.dtype
        row = reduce.WHOLE_REDUCE_SUM_WIDENING if widens else reduce.WHOLE_REDUCE_SUM
        strides = named_strides(dst_repeat_stride, src_block_stride, src_repeat_stride)
        self._reduce(row, dst, a, self._extent(row, mask, repeats, full_repeat(a)), strides)

    def whole_reduce_max(
        self,
        dst: Tensor,
        a: Tensor,
        mask: Mask,
        repeats: Int = 1,
        *,
        dst_repeat_stride: int = 1,
        src_repeat_stride: int = _BLOCKS,
        src_block_stride: int = 1,
        order: str = VALUE,
    ) -> None:
        """The largest value of each repeat, and the first lane that has it.

        `order` is "value", "index", "value_index" or "index_value"; the 310P has only the last
        two. Beside a value the index is an unsigned integer of the same width; alone, a uint32.
        """
        strides = named_strides(dst_repeat_stride, src_block_stride, src_repeat_stride)
        row = reduce.WHOLE_REDUCE_MAX_INDEX if order == INDEX else reduce.WHOLE_REDUCE_MAX
        self._extreme(row, dst, a, self._extent(row, mask, repeats, full_repeat(a)), strides, order)

    def whole_reduce_min(
        self,
        dst: Tensor,
        a: Tensor,
        mask: Mask,
        repeats: Int = 1,
        *,
        order: str = VALUE,
        **strides: Unpack[Strides],
    ) -> None:
        """The least value of each repeat, as `whole_reduce_max` gives the largest."""
        row = reduce.WHOLE_REDUCE_MIN_INDEX if order == INDEX else reduce.WHOLE_REDUCE_MIN
        extent = self._extent(row, mask, repeats, full_repeat(a))
        self._extreme(row, dst, a, extent, named_strides(**strides), order)

    def block_reduce_sum(
        self, dst: Tensor, a: Tensor, mask: Mask, repeats: Int = 1, **strides: Unpack[Strides]
    ) -> None:
        """Sums each 32-byte block as a tree, which gives 8 values a repeat.

        A block with no lane in the mask leaves its result as it was. The 950 stores 0 there.
        """
        self._groups(reduce.BLOCK_REDUCE_SUM, dst, a, mask, repeats, strides)

    def block_reduce_max(
        self, dst: Tensor, a: Tensor, mask: Mask, repeats: Int = 1, **strides: Unpack[Strides]
    ) -> None:
        """The largest value of each block. The 950 stores -inf for one outside the mask."""
        self._groups(reduce.BLOCK_REDUCE_MAX, dst, a, mask, repeats, strides)

    def block_reduce_min(
        self, dst: Tensor, a: Tensor, mask: Mask, repeats: Int = 1, **strides: Unpack[Strides]
    ) -> None:
        """The least value of each block. The 950 stores inf for one outside the mask."""
        self._groups(reduce.BLOCK_REDUCE_MIN, dst, a, mask, repeats, strides)

    def pair_reduce_sum(
        self, dst: Tensor, a: Tensor, mask: Mask, repeats: Int = 1, **strides: Unpack[Strides]
    ) -> None:
        """`dst[i] = a[2 i] + a[2 i + 1]`. The 950 stores 0 for a pair outside the mask."""
        self._groups(reduce.PAIR_REDUCE_SUM, dst, a, mask, repeats, strides, terms=2)

    def _reduce(
        self,
        row: Instruction,
        dst: Tensor | Access,
        a: Tensor,
        extent: Extent,
        strides: dict[str, int],
        fields: dict[str, Int] | None = None,
        **attributes: Any,
    ) -> None:
        """`dst` is the place of one result, or the results of one repeat and their full extent."""
        repeats, lanes, bits, count = extent
        first = rows_of(dst, 1, 1, dst.dtype.itemsize) if isinstance(dst, Tensor) else dst
        # In counter mode only a `dst` that ends with its last group is cut to the count.
        follows = count is None or (first.group > 1 and not attributes["fills"])
        stores = (
            repeats if follows or count is None else (count + full_repeat(a) - 1) // full_repeat(a)
        )
        steps = (strides[f"src_{kind}_stride"] * BLOCK_BYTES for kind in ("repeat", "block"))
        self._record(
            row,
            first._replace(
                repeats=0 if is_zero(lanes) else stores,
                repeat_stride=first.repeat_stride * strides["dst_repeat_stride"],
            ),
            rows_of(a, repeats, lanes, *steps),
            fields={"mask": lanes, "repeats": repeats, **strides, **(fields or {})},
            count=count,
            attributes=attributes,
            mask=bits,
        )

    def _extreme(
        self,
        row: Instruction,
        dst: Tensor,
        a: Tensor,
        extent: Extent,
        strides: dict[str, int],
        order: str,
    ) -> None:
        size, number = element_bytes(row, dst, a), ORDERS.index(one_of("order", order, ORDERS))
        results: Tensor | Access = dst
        fields: dict[str, Int] = {"ReduceOrder": number}
        if order == INDEX and dst.dtype in (a.dtype, "int32"):
            results = dst.reinterpret_cast("uint32")
        elif order not in (INDEX, VALUE):
            results, fields["dst start"] = rows_of(dst, 1, 2, 2 * size), start_of(dst)
        self._reduce(row, results, a, extent, strides, fields, order=order)

    def _groups(
        self,
        row: Instruction,
        dst: Tensor,
        a: Tensor,
        mask: Mask,
        repeats: Int,
        strides: Strides,
        terms: int | None = None,
    ) -> None:
        size, fills = element_bytes(row, dst, a), self.chip.family == "950"
        extent, terms = (
            self._extent(row, mask, repeats, full_repeat(a)),
            terms or BLOCK_BYTES // size,
        )
        results = rows_of(dst, 1, full_repeat(a) // terms, REPEAT_BYTES // terms)._replace(
            group=terms
        )
        if isinstance(extent.lanes, Index):
            results = results._replace(exact=fills)
        elif not fills:
            results = results._replace(lanes=ceil_div(extent.lanes, terms))
        start = {"dst start": start_of(dst)}
        self._reduce(row, results, a, extent, named_strides(**strides), start, fills=fills)


def named_strides(
    dst_repeat_stride: int = 1, src_block_stride: int = 1, src_repeat_stride: int = _BLOCKS
) -> dict[str, int]:
    given = (dst_repeat_stride, src_block_stride, src_repeat_stride)
    named = zip(Strides.__annotations__, given, strict=True)
    return {name: whole_number(name, stride, least=0) for name, stride in named}


def full_repeat(a: Tensor) -> int:
    """The lanes of a whole repeat."""
    return REPEAT_BYTES // element_bytes(reduce.WHOLE_REDUCE_SUM, a)


def is_zero(size: Int | None) -> bool:
    return isinstance(size, int) and size == 0
