"""ReduceSum, ReduceMax and ReduceMin: library calls that each chip makes of its own passes."""

from typing import Any, NamedTuple

from npu_model.arguments import ceil_div, one_of, round_up, whole_number
from npu_model.ir.index import Index, Int, checked_size
from npu_model.ir.tensor import Tensor, broadcast, rows_of, start_of
from npu_model.isa import reduce, scalar
from npu_model.isa.instruction import Instruction
from npu_model.isa.reduce import BY_LANE, IN_TURN, VALUE, VALUE_INDEX
from npu_model.isa.types import BLOCK_BYTES, MAX_REPEATS, REPEAT_BYTES
from npu_model.tile.masks import Extent, Mask
from npu_model.tile.recorder import element_bytes
from npu_model.tile.reduce import ReduceCalls, full_repeat, is_zero, named_strides

_BLOCKS = REPEAT_BYTES // BLOCK_BYTES
# The 950 adds up to this many repeats lane by lane, in its registers.
_REPEATS_BY_LANE = 4


class _Source(NamedTuple):
    """What a reduction of a whole operand reads."""

    tensor: Tensor
    extent: Extent
    stride: int

    @property
    def is_empty(self) -> bool:
        repeats, lanes, _, count = self.extent
        return is_zero(lanes) or is_zero(repeats if count is None else count)


class ReduceAllCalls(ReduceCalls):
    def reduce_sum(
        self,
        dst: Tensor,
        a: Tensor,
        work: Tensor,
        count: Mask,
        *,
        repeats: Int | None = None,
        src_repeat_stride: int = _BLOCKS,
    ) -> None:
        """`dst[0]` is the sum of `count` elements, in the order in which the chip's library adds.

        With `repeats=`, `count` is instead the mask of each repeat. `work` needs an element for
        each repeat, and may be `a` or `dst`. The library's own flags are part of the call. On A2 in
        counter mode, `count` may be None for that of `set_vector_mask`.
        """
        row, family = reduce.REDUCE_SUM, self.chip.family
        source = self._source(row, (dst, a, work), count, repeats, src_repeat_stride)
        counted, is_wide = source.extent.count is not None, a.dtype.itemsize > 4
        in_turn = counted and family == "A2"
        at_once = in_turn or is_wide
        if counted and family == "950" and not is_wide:
            at_once = self._plain(row, source.extent.count) <= _REPEATS_BY_LANE * full_repeat(a)
        with self._within(runs=at_once, timed=at_once):
            joined = {"joined": IN_TURN if in_turn else BY_LANE}
            self._overall(row, dst, source, 1, joined, {"work start": start_of(work)})
        if source.is_empty:
            return
        with self._steps_of(row):
            if in_turn:
                self._order("V", "S")
                with self._within(runs=False):
                    self._store(dst, self._new_register(dst.dtype))
                self._release()
            elif not at_once:
                self._sum_in_passes(dst, source, work)
            if counted and family != "A2" and not is_wide:
                self._order("V", "S")

    def reduce_max(
        self,
        dst: Tensor,
        a: Tensor,
        work: Tensor,
        count: Mask,
        *,
        index: bool = False,
        repeats: Int | None = None,
        src_repeat_stride: int = _BLOCKS,
    ) -> None:
        """`dst[0]` is the largest of `count` elements; the forms are those of `reduce_sum`.

        With `index`, `dst[1]` is its first place in `a`, as an unsigned integer of the same width.
        `work` needs two elements a repeat. With `index` it needs those of the later passes too,
        each from a new block. The 950 does not use it.
        """
        source = self._source(reduce.REDUCE_MAX, (dst, a, work), count, repeats, src_repeat_stride)
        self._overall_extreme(reduce.REDUCE_MAX, reduce.WHOLE_REDUCE_MAX, dst, source, work, index)

    def reduce_min(
        self,
        dst: Tensor,
        a: Tensor,
        work: Tensor,
        count: Mask,
        *,
        index: bool = False,
        repeats: Int | None = None,
        src_repeat_stride: int = _BLOCKS,
    ) -> None:
        """`dst[0]` is the least of `count` elements, as `reduce_max` gives the largest."""
        source = self._source(reduce.REDUCE_MIN, (dst, a, work), count, repeats, src_repeat_stride)
        self._overall_extreme(reduce.REDUCE_MIN, reduce.WHOLE_REDUCE_MIN, dst, source, work, index)

    def _source(
        self,
        row: Instruction,
        tensors: tuple[Tensor, Tensor, Tensor],
        count: Any,
        repeats: Int | None,
        stride: int,
    ) -> _Source:
        (dst, a, work), full = tensors, REPEAT_BYTES // element_bytes(row, *tensors)
        row.signature([work.dtype, a.dtype])
        if wrong := [t.buffer for t in (dst, work) if t.memory not in row.parameters[1].memories]:
            raise ValueError(f"{row.name} works in UB; {wrong[0].name!r} is in {wrong[0].memory}")
        if repeats is None:
            if stride != _BLOCKS:
                raise TypeError(f"{row.name} takes src_repeat_stride only together with repeats")
            takes_outer_count = row is reduce.REDUCE_SUM and self.chip.family == "A2"
            if count is None and self._in_counter_mode and takes_outer_count:
                return _Source(a, self._extent(row, None, 0, full), stride)
            return _Source(a, self._counted(checked_size("count", count), full), stride)
        if a.dtype.name in row.count_only.split():
            raise TypeError(f"{row.name} takes {a.dtype} only with a count, not with repeats")
        if self._in_counter_mode:
            raise ValueError(
                f"{row.name} with repeats is not modelled in counter mode; give a count"
            )
        stride = whole_number("src_repeat_stride", stride, least=0)
        return _Source(a, self._extent(row, count, repeats, full), stride)

    def _overall(
        self,
        row: Instruction,
        dst: Tensor,
        source: _Source,
        results: int,
        attributes: dict[str, str],
        fields: dict[str, Int] | None = None,
    ) -> None:
        a, (repeats, lanes, bits, count), stride = source
        self._record(
            row,
            rows_of(dst, 1, 0 if source.is_empty else results, 0),
            rows_of(a, repeats, lanes, stride * BLOCK_BYTES),
            fields={
                "mask": lanes,
                "repeats": repeats,
                "src_repeat_stride": stride,
                **(fields or {}),
            },
            count=count,
            attributes=attributes,
            mask=bits,
        )

    def _overall_extreme(
        self,
        row: Instruction,
        each_repeat: Instruction,
        dst: Tensor,
        source: _Source,
        work: Tensor,
        index: bool,
    ) -> None:
        a, (repeats, lanes, _, count), stride = source
        results, order = (2, VALUE_INDEX) if one_of("index", index, (False, True)) else (1, VALUE)
        fields = {"work start": start_of(work)} | ({"dst start": start_of(dst)} if index else {})
        at_once = self.chip.family == "950" or source.is_empty
        if index and a.dtype.itemsize == 2 and not source.is_empty:
            reach = (repeats - 1) * stride * BLOCK_BYTES // 2 + lanes
            fields["last 16-bit index"] = (reach if count is None else count) - 1
        if index and not at_once:
            size, one_repeat = (repeats, 1) if count is None else (count, full_repeat(a))
            at_once = self._plain(row, size) <= one_repeat
        # The result is worked out first, as the passes may overwrite `a`. They give the time.
        result = dst if at_once else self._new_register(dst.dtype)
        with self._within(timed=at_once):
            self._overall(row, result, source, results, {"order": order}, fields)
        if at_once:
            return
        with self._steps_of(row):
            if work.buffer is a.buffer:
                # That early read is the model's own, so the passes must not seem to race with it.
                with self._within(timed=False):
                    self._barrier("V")
            self._in_passes(each_repeat, source, work, apart=index)
            self._order("V", "S")
            for n in range(results):
                self._store(dst[n], result[n])
            self._release()

    def _sum_in_passes(self, dst: Tensor, source: _Source, work: Tensor) -> None:
        row = reduce.WHOLE_REDUCE_SUM
        if (total := self._in_passes(row, source, work, dst=dst)) is not None:
            self._order("V", "S")
            self._store(dst, self._load(total))
            self._release()

    def _in_passes(
        self,
        row: Instruction,
        source: _Source,
        work: Tensor,
        *,
        dst: Tensor | None = None,
        apart: bool = False,
    ) -> Tensor | None:
        """Reduces each repeat into `work`, then those results, until one is left.

        Returns where that is, or None if the last pass stored it in `dst`. With `apart`, each
        pass keeps its results, from which the library works out an index.
        """
        (a, extent, stride), full, on_950 = (
            source,
            full_repeat(source.tensor),
            self.chip.family == "950",
        )
        whole, tail = self._plain(row, extent.repeats), 0
        if extent.count is not None:
            whole, tail = divmod(self._plain(row, extent.count), full)
        if on_950 and dst is not None and (whole, tail) == (1, 0):
            self._pass(row, dst, a, 1, extent.lanes, extent.bits)
            return None
        self._pass(row, work, a, whole, extent.lanes, extent.bits, stride)
        if tail and (on_950 or not whole):
            self._pass(row, work[whole], a[whole * full], 1, tail)
            whole, tail = whole + 1, 0
        # The other libraries leave the last of two passes to the scalar unit to store.
        direct = None if tail or (whole <= full and not on_950) else dst
        result = self._later_passes(row, work, whole, direct, apart=apart)
        if tail:
            # They also reduce a short last repeat by itself, and then join the two results.
            self._order("V", "S")
            body = self._load(result)
            self._order("S", "V")
            self._pass(row, work, a[whole * full], 1, tail)
            self._order("V", "S")
            for n, value in enumerate((body, self._load(work))):
                self._store(work[n], value)
            self._order("S", "V")
            self._pass(row, result := work, work, 1, 2)
        return None if direct is not None else result

    def _later_passes(
        self, row: Instruction, results: Tensor, count: int, dst: Tensor | None, *, apart: bool
    ) -> Tensor:
        size, each = results.dtype.itemsize, _results_of(row)
        full = REPEAT_BYTES // size // each
        # A maximum is followed by its index, which the next pass steps over.
        every_other = int("01" * full, 2) if each == 2 else None
        while count > 1 or (dst is not None and results is not dst):
            into = results[round_up(each * count, BLOCK_BYTES // size)] if apart else results
            into = dst if dst is not None and count <= full else into
            self._barrier("V")
            whole, tail = divmod(count, full)
            for first, lanes, repeats in ((0, full, whole), (whole, tail, int(tail > 0))):
                used = each * (lanes - 1) + 1
                bits = every_other and lanes > 1 and every_other % (1 << used)
                source = results[first * full * each]
                self._pass(row, into[first * each], source, repeats, used, bits or None)
            results, count = into, ceil_div(count, full)
        return results

    def _pass(
        self,
        row: Instruction,
        dst: Tensor,
        a: Tensor,
        repeats: int,
        lanes: Int,
        bits: int | None = None,
        stride: int = _BLOCKS,
    ) -> None:
        each, strides = _results_of(row), named_strides(src_repeat_stride=stride)
        for first in range(0, repeats, MAX_REPEATS):
            part = Extent(min(repeats - first, MAX_REPEATS), lanes, bits)
            source = a[first * stride * BLOCK_BYTES // a.dtype.itemsize]
            if each == 1:
                self._reduce(row, dst[first], source, part, strides)
            else:
                self._extreme(row, dst[first * each], source, part, strides, VALUE_INDEX)

    def _load(self, element: Tensor) -> Tensor:
        register = self._new_register(element.dtype)
        self._record(scalar.GET_VALUE, broadcast(register), broadcast(element))
        return register

    def _store(self, element: Tensor, register: Tensor) -> None:
        self._record(scalar.SET_VALUE, broadcast(element), broadcast(register))

    def _release(self) -> None:
        """Lets the vector unit and the stores see what the scalar unit has written."""
        self._order("S", "V")
        self._order("S", "MTE3")

    def _plain(self, row: Instruction, size: Int | None) -> int:
        if size is None or isinstance(size, Index):
            raise TypeError(
                f"the {self.chip.name} does {self._context.part_of or row.name} in passes that "
                "depend on its size, so that must be a plain number; got a loop index"
            )
        return size


def _results_of(row: Instruction) -> int:
    """The elements that a pass stores for each repeat."""
    return 2 if "order" in row.attributes else 1
