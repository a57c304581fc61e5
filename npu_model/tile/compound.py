"""Lane-wise calls that follow their arithmetic with a ReLU, a conversion, or both."""

from typing import Unpack

from npu_model.ir.tensor import Tensor, broadcast
from npu_model.isa import compound
from npu_model.tile.cast import CastCalls
from npu_model.tile.lanewise import Layout, Repeats
from npu_model.tile.masks import Mask


class CompoundCalls(CastCalls):
    def add_relu(
        self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """`dst = max(a + b, 0)`."""
        self._vector(compound.ADD_RELU, (dst, a, b), count, form)

    def sub_relu(
        self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """`dst = max(a - b, 0)`."""
        self._vector(compound.SUB_RELU, (dst, a, b), count, form)

    def mul_add_relu(
        self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """`dst = max(a * dst + b, 0)`."""
        self._vector(compound.MUL_ADD_RELU, (dst, a, b), count, form)

    def add_relu_cast(
        self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """`add_relu`, then a cast from float32 to float16, or from float16 or int16 to int8."""
        self._vector(compound.ADD_RELU_CAST, (dst, a, b), count, form)

    def sub_relu_cast(
        self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """`sub_relu`, then the cast of `add_relu_cast`."""
        self._vector(compound.SUB_RELU_CAST, (dst, a, b), count, form)

    def mul_cast(
        self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """`a * b` in float16, then a cast to int8 or uint8."""
        self._vector(compound.MUL_CAST, (dst, a, b), count, form)

    def add_deq_relu(
        self, dst: Tensor, a: Tensor, b: Tensor, count: Mask, **form: Unpack[Repeats]
    ) -> None:
        """`max((a + b) * scale, 0)` from int32 to float16, with the scale of `set_deq_scale`."""
        row, tensors = compound.ADD_DEQ_RELU, (dst, a, b)
        layout = Layout(tensors, form, self._extent_of(row, tensors, count, form))
        scale = broadcast(self._deq_scale(), *layout.extent[:2])
        self._record_lanes(row, [*layout.accesses, scale], layout)
