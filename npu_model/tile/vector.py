"""The vector unit's calls that work lane by lane, under AscendC's names and in its units."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from npu_model.arguments import whole_number
from npu_model.ir.index import Int
from npu_model.ir.tensor import Tensor, broadcast, rows_of
from npu_model.isa import vector
from npu_model.isa.instruction import Instruction
from npu_model.isa.types import BLOCK_BYTES, REPEAT_BYTES
from npu_model.tile.masks import MaskCalls
from npu_model.tile.recorder import Number, element_bytes


class Repeats(TypedDict, total=False):
    """The keywords of a vector call's repeated form. `Builder.add` describes them."""

    repeats: Int
    block_strides: Sequence[int]
    repeat_strides: Sequence[int]


class VectorCalls(MaskCalls):
    def add(self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst = a + b` over `count` elements of UB. The other vector calls take the same form.

        With `repeats=`, `count` is instead the mask of each repeat, and `block_strides=` and
        `repeat_strides=` may give one stride for each tensor, in 32-byte blocks. By default
        blocks and repeats follow each other without a gap.
        """
        self._vector(vector.ADD, (dst, a, b), count, form)

    def sub(self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst = a - b`."""
        self._vector(vector.SUB, (dst, a, b), count, form)

    def mul(self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst = a * b`."""
        self._vector(vector.MUL, (dst, a, b), count, form)

    def div(self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst = a / b`."""
        self._vector(vector.DIV, (dst, a, b), count, form)

    def max(self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst` is the larger of `a` and `b`."""
        self._vector(vector.MAX, (dst, a, b), count, form)

    def min(self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst` is the smaller of `a` and `b`."""
        self._vector(vector.MIN, (dst, a, b), count, form)

    def mul_add_dst(
        self, dst: Tensor, a: Tensor, b: Tensor, count: Int, **form: Unpack[Repeats]
    ) -> None:
        """`dst += a * b`."""
        self._vector(vector.MUL_ADD_DST, (dst, a, b), count, form)

    def adds(self, dst: Tensor, a: Tensor, s: Number, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst = a + s`, for a number or a `Scalar`, which is first rounded to the type of `a`."""
        self._vector(vector.ADDS, (dst, a), count, form, s)

    def muls(self, dst: Tensor, a: Tensor, s: Number, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst = a * s`."""
        self._vector(vector.MULS, (dst, a), count, form, s)

    def maxs(self, dst: Tensor, a: Tensor, s: Number, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst` is the larger of `a` and `s`."""
        self._vector(vector.MAXS, (dst, a), count, form, s)

    def mins(self, dst: Tensor, a: Tensor, s: Number, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst` is the smaller of `a` and `s`."""
        self._vector(vector.MINS, (dst, a), count, form, s)

    def axpy(self, dst: Tensor, a: Tensor, s: Number, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst += a * s`."""
        self._vector(vector.AXPY, (dst, a), count, form, s)

    def leaky_relu(
        self, dst: Tensor, a: Tensor, slope: Number, count: Int, **form: Unpack[Repeats]
    ) -> None:
        """`dst = a if a >= 0 else a * slope`, for float16 and float32."""
        self._vector(vector.LEAKY_RELU, (dst, a), count, form, slope)

    def copy(self, dst: Tensor, a: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst = a`, on the vector unit. The 310P lacks it."""
        self._vector(vector.COPY, (dst, a), count, form)

    def abs(self, dst: Tensor, a: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst = |a|`."""
        self._vector(vector.ABS, (dst, a), count, form)

    def exp(self, dst: Tensor, a: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst = exp(a)`, as `Arithmetic.exp` has it."""
        self._vector(vector.EXP, (dst, a), count, form)

    def sqrt(self, dst: Tensor, a: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """`dst = sqrt(a)`."""
        self._vector(vector.SQRT, (dst, a), count, form)

    def cast(self, dst: Tensor, a: Tensor, count: Int, **form: Unpack[Repeats]) -> None:
        """Converts between fp32 and a 16-bit float, to nearest even."""
        self._vector(vector.CAST, (dst, a), count, form)

    def duplicate(self, dst: Tensor, s: Number, count: Int, **form: Unpack[Repeats]) -> None:
        """Fills `dst` with `s`."""
        self._vector(vector.DUPLICATE, (dst,), count, form, s)

    def create_vec_index(self, dst: Tensor, first: Int, count: int) -> None:
        """Writes the int32 values `first, first + 1, ...`."""
        lanes = REPEAT_BYTES // element_bytes(vector.CREATE_VEC_INDEX, dst)
        self._record(
            vector.CREATE_VEC_INDEX,
            rows_of(dst, 0, lanes, REPEAT_BYTES),
            fields={"first": first},
            count=whole_number("count", count, least=0),
        )

    def _vector(
        self,
        instruction: Instruction,
        tensors: Sequence[Tensor],
        count: Int,
        form: Repeats,
        scalar: Number | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        if unknown := form.keys() - Repeats.__annotations__.keys():
            raise TypeError(f"{instruction.name} has no argument {unknown.pop()!r}")
        if form and "repeats" not in form:
            raise TypeError(f"{instruction.name} takes strides only together with repeats")
        full = REPEAT_BYTES // element_bytes(instruction, *tensors)
        repeats, lanes, bits, total = (
            self._extent(instruction, count, form["repeats"], full)
            if form
            else self._counted(count, full)
        )
        packed = [full * tensor.dtype.itemsize // BLOCK_BYTES for tensor in tensors]
        steps = checked_strides("repeat_strides", form.get("repeat_strides", packed), len(tensors))
        gaps = checked_strides(
            "block_strides", form.get("block_strides", [1] * len(steps)), len(steps)
        )
        accesses = [
            rows_of(tensor, repeats, lanes, step * BLOCK_BYTES, gap * BLOCK_BYTES)
            for tensor, step, gap in zip(tensors, steps, gaps, strict=True)
        ]
        if scalar is not None:
            accesses.append(broadcast(self._in_register(scalar, tensors[-1].dtype), repeats, lanes))
        fields = {"mask": lanes, "repeats": repeats, "repeat_strides": steps, "block_strides": gaps}
        self._record(
            instruction,
            *accesses,
            fields=fields if form else None,
            count=total,
            attributes=attributes,
            mask=bits,
        )


def checked_strides(name: str, strides: Sequence[int], operands: int) -> list[int]:
    if not isinstance(strides, Sequence) or len(strides) != operands:
        raise ValueError(f"{name} must list {operands} strides, dst first; got {strides!r}")
    return [whole_number(name, stride, least=0) for stride in strides]
