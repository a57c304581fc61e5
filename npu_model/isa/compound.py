"""Lane-wise calls that follow their arithmetic with a ReLU, a conversion, or both."""

from jax import Array

from npu_model.isa.cast import dequantise
from npu_model.isa.instruction import (
    NEVER,
    Context,
    Instruction,
    Meaning,
    VectorCost,
    everywhere,
    register,
)
from npu_model.isa.types import FLOATS
from npu_model.isa.vector import (
    BINARY,
    DST,
    SRC0,
    SRC1,
    UPDATED,
    add,
    lanewise,
    mul,
    relu,
    scale_and_add,
    sub,
)
from npu_model.numerics import conversion


def add_relu(x: Context, a: Array, b: Array) -> Array:
    return relu(x, x.stored(add(x, a, b), a.dtype))


def sub_relu(x: Context, a: Array, b: Array) -> Array:
    return relu(x, x.stored(sub(x, a, b), a.dtype))


def mul_add_relu(x: Context, dst: Array, a: Array, b: Array) -> Array:
    return relu(x, x.stored(scale_and_add(x, dst, a, b)))


def add_deq_relu(x: Context, a: Array, b: Array, scale: Array) -> Array:
    return relu(x, x.stored(dequantise(x, a + b, scale)))


def _then_cast(name: str, first: Meaning, types: str) -> Instruction:
    def meaning(x: Context, a: Array, b: Array) -> Array:
        result = x.stored(first(x, a, b), a.dtype)
        return result if x.dtype in FLOATS else conversion.to_integer(result, x.dtype, "ties_even")

    return lanewise(name, _BINARY, (DST, *_WIDER), everywhere(types), meaning, count_only="")


# The manual gives all of these the rate of Add.
_BINARY = VectorCost("binary", banked=True)
_WIDER = SRC0._replace(type="U"), SRC1._replace(type="U")
_NARROWED = "int8/float16 int8/int16 float16/float32"

ADD_RELU = lanewise("add_relu", _BINARY, BINARY, everywhere("float16 float32 int16"), add_relu)
SUB_RELU = lanewise("sub_relu", _BINARY, BINARY, dict(ADD_RELU.types), sub_relu)
ADD_RELU_CAST = _then_cast("add_relu_cast", add_relu, _NARROWED)
SUB_RELU_CAST = _then_cast("sub_relu_cast", sub_relu, _NARROWED)
MUL_CAST = _then_cast("mul_cast", mul, "int8/float16 uint8/float16")
MUL_ADD_RELU = lanewise(
    "mul_add_relu",
    VectorCost("fused_mul_add"),
    (UPDATED, SRC0, SRC1),
    everywhere("float16 float32"),
    mul_add_relu,
)
ADD_DEQ_RELU = lanewise(
    "add_deq_relu",
    VectorCost("fused_mul_add"),
    (DST, *(source._replace(overlap=NEVER) for source in _WIDER), register("scale")),
    everywhere("float16/int32"),
    add_deq_relu,
)
