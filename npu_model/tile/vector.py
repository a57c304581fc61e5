"""The vector unit's arithmetic, logic and fills, under AscendC's names and in its units."""

from typing import Unpack

from npu_model.arguments import one_of
from npu_model.ir.index import checked_size
from npu_model.ir.tensor import Tensor, broadcast
from npu_model.isa import vector
from npu_model.isa.instruction import Instruction
from npu_model.tile.lanewise import LanewiseCalls, Layout, Repeats
from npu_model.tile.masks import Extent, Mask
from npu_model.tile.recorder import InRegister, Number, element_bytes


class VectorCalls(LanewiseCalls):
    def add(self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = a + b` over `count` elements of UB. The other vector calls take the same form.

        With `repeats=`, `count` is instead the mask of each repeat, and `block_strides=` and
        `repeat_strides=` may give one stride for each tensor, in 32-byte blocks. By default
        blocks and repeats follow each other without a gap. A mask is a count of leading lanes,
        a bit for each lane as `[low word, high word]`, or None for `set_vector_mask`'s.
        """
        self._vector(vector.ADD, (dst, a, b), count, form)

    def sub(self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = a - b`."""
        self._vector(vector.SUB, (dst, a, b), count, form)

    def mul(self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = a * b`."""
        self._vector(vector.MUL, (dst, a, b), count, form)

    def div(self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = a / b`."""
        self._vector(vector.DIV, (dst, a, b), count, form)

    def max(self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst` is the larger of `a` and `b`."""
        self._vector(vector.MAX, (dst, a, b), count, form)

    def min(self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst` is the smaller of `a` and `b`."""
        self._vector(vector.MIN, (dst, a, b), count, form)

    def mul_add_dst(
        self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """`dst += a * b`. A float32 `dst` also takes float16 sources."""
        row = vector.MUL_ADD_DST_WIDENING if _differ(dst, a) else vector.MUL_ADD_DST
        self._vector(row, (dst, a, b), count, form)

    def fused_mul_add(
        self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """`dst = a * dst + b`."""
        self._vector(vector.FUSED_MUL_ADD, (dst, a, b), count, form)

    def and_(self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = a & b`."""
        self._vector(vector.AND, (dst, a, b), count, form)

    def or_(self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = a | b`."""
        self._vector(vector.OR, (dst, a, b), count, form)

    def not_(self, dst: Tensor, a: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = ~a`."""
        self._vector(vector.NOT, (dst, a), count, form)

    def adds(self, dst: Tensor, a: Tensor, s: Number, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = a + s`, for a number or a `Scalar`, which is first rounded to the type of `a`."""
        self._vector(vector.ADDS, (dst, a), count, form, s)

    def muls(self, dst: Tensor, a: Tensor, s: Number, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = a * s`."""
        self._vector(vector.MULS, (dst, a), count, form, s)

    def maxs(self, dst: Tensor, a: Tensor, s: Number, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst` is the larger of `a` and `s`."""
        self._vector(vector.MAXS, (dst, a), count, form, s)

    def mins(self, dst: Tensor, a: Tensor, s: Number, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst` is the smaller of `a` and `s`."""
        self._vector(vector.MINS, (dst, a), count, form, s)

    def axpy(self, dst: Tensor, a: Tensor, s: Number, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst += a * s`. A float32 `dst` also takes a float16 source."""
        row = vector.AXPY_WIDENING if _differ(dst, a) else vector.AXPY
        self._vector(row, (dst, a), count, form, s)

    def divs(
        self,
        dst: Tensor,
        a: Tensor | Number,
        b: Tensor | Number,
        count: Mask,
        **form: Unpack[Repeats],
    ) -> None:
        """`dst = a / b`, where one of the two is a scalar. Only the 950 has it."""
        if isinstance(a, Tensor) and not isinstance(b, Tensor):
            self._vector(vector.DIVS, (dst, a), count, form, b)
        elif isinstance(b, Tensor) and not isinstance(a, Tensor):
            self._vector(vector.DIVS_SCALAR_FIRST, (dst, b), count, form, a)
        else:
            raise TypeError("divs takes one tensor and one scalar; use div for two tensors")

    def shift_left(
        self, dst: Tensor, a: Tensor, shift: Number, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """`dst = a << shift`, except that a signed value keeps its sign bit. The 310P lacks it."""
        self._shift(vector.SHIFT_LEFT, dst, a, shift, count, form)

    def shift_right(
        self,
        dst: Tensor,
        a: Tensor,
        shift: Number,
        count: Mask,
        *,
        round_en: bool = False,
        **form: Unpack[Repeats],
    ) -> None:
        """`dst = a >> shift`. The 310P lacks it.

        With `round_en`, which needs A2 and `repeats=`, signed values round half up.
        """
        if one_of("round_en", round_en, (False, True)) and not form:
            raise TypeError("shift_right takes round_en only together with repeats")
        row = vector.SHIFT_RIGHT_ROUNDING if round_en else vector.SHIFT_RIGHT
        self._shift(row, dst, a, shift, count, form)

    def leaky_relu(
        self, dst: Tensor, a: Tensor, slope: Number, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """`dst = a if a >= 0 else a * slope`, for float16 and float32."""
        self._vector(vector.LEAKY_RELU, (dst, a), count, form, slope)

    def abs(self, dst: Tensor, a: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = |a|`."""
        self._vector(vector.ABS, (dst, a), count, form)

    def relu(self, dst: Tensor, a: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst` is the larger of `a` and 0."""
        self._vector(vector.RELU, (dst, a), count, form)

    def exp(self, dst: Tensor, a: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = exp(a)`, as `Arithmetic.exp` has it."""
        self._vector(vector.EXP, (dst, a), count, form)

    def ln(self, dst: Tensor, a: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst` is the natural logarithm of `a`."""
        self._vector(vector.LN, (dst, a), count, form)

    def sqrt(self, dst: Tensor, a: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = sqrt(a)`."""
        self._vector(vector.SQRT, (dst, a), count, form)

    def rsqrt(self, dst: Tensor, a: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = 1 / sqrt(a)`; on the 310P and A2, good to about 8 bits only."""
        self._vector(vector.RSQRT, (dst, a), count, form, attributes=self._precision)

    def reciprocal(self, dst: Tensor, a: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = 1 / a`; on the 310P and A2, good to about 8 bits only."""
        self._vector(vector.RECIPROCAL, (dst, a), count, form, attributes=self._precision)

    def copy(self, dst: Tensor, a: Tensor, count: Mask, **form: Unpack[Repeats]) -> None:
        """`dst = a`, on the vector unit. The 310P lacks it, and A2 has it only with `repeats=`.

        In counter mode, unlike other calls, it keeps its repeats and copies `count` in each.
        """
        row = vector.COPY if form else vector.COPY_COUNT
        extent = self._extent_of(row, (dst, a), count, form)
        if form and extent.count is not None:
            each = Extent(checked_size("repeats", form["repeats"]), extent.count)
            layout = Layout((dst, a), form, each)
            del layout.fields["mask"]
        else:
            layout = Layout((dst, a), form, extent)
        self._record_lanes(row, layout.accesses, layout)

    def duplicate(
        self, dst: Tensor, s: Number | Tensor, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """Fills `dst` with `s`. On the 950, `s` may be a tensor, whose first element is taken."""
        if not isinstance(s, Tensor):
            self._vector(vector.DUPLICATE, (dst,), count, form, s)
            return
        row = vector.DUPLICATE_ELEMENT
        layout = Layout((dst,), form, self._extent_of(row, (dst,), count, form))
        self._record_lanes(row, (*layout.accesses, broadcast(s, *layout.extent[:2])), layout)

    def create_vec_index(
        self, dst: Tensor, first: Number, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """Writes `first, first + 1, ...`. Lanes that a mask leaves out are counted too."""
        row = vector.CREATE_VEC_INDEX
        layout = Layout((dst,), form, self._extent_of(row, (dst,), count, form))
        with self._within(listed=False):
            accesses = (*layout.accesses, self._scalar_operand(first, dst.dtype, layout))
        self._record_lanes(row, accesses, layout, fields={"mask": layout.extent.lanes})

    @property
    def _precision(self) -> dict[str, bool]:
        return {"coarse": self.chip.family != "950"}

    def _shift(
        self, row: Instruction, dst: Tensor, a: Tensor, shift: Number, count: Mask, form: Repeats
    ) -> None:
        field = f"shift of {8 * element_bytes(row, dst, a)}-bit values"
        known = {} if isinstance(shift, InRegister | float) else {field: shift}
        self._vector(row, (dst, a), count, form, shift, fields=known)


def _differ(dst: Tensor, a: Tensor) -> bool:
    return isinstance(dst, Tensor) and isinstance(a, Tensor) and dst.dtype != a.dtype
