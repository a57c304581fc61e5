"""The scalar unit: arithmetic in its registers, and single reads and writes of memory."""

import dataclasses
from typing import NoReturn

from numpy.typing import DTypeLike

from npu_model.ir.index import Int
from npu_model.ir.tensor import Tensor, broadcast
from npu_model.isa import scalar
from npu_model.isa.instruction import Instruction
from npu_model.isa.types import FLOAT32, FLOATS, DType, as_dtype
from npu_model.tile.recorder import InRegister, Number, Recorder


@dataclasses.dataclass(frozen=True, eq=False)
class Scalar(InRegister):
    """A value in a register: an fp32 number, or an integer of the type that it was read from.

    `+ - *` record operations, as do `/`, `sqrt` and `exp` in fp32. `+=` and the like write in
    place. Its value is not known while the program is recorded, so it cannot be compared.
    """

    _builder: "ScalarCalls"
    __array_ufunc__ = None

    def __add__(self, other: Number) -> "Scalar":
        return self._builder._compute(scalar.SCALAR_ADD, self, other)

    def __sub__(self, other: Number) -> "Scalar":
        return self._builder._compute(scalar.SCALAR_SUB, self, other)

    def __mul__(self, other: Number) -> "Scalar":
        return self._builder._compute(scalar.SCALAR_MUL, self, other)

    def __truediv__(self, other: Number) -> "Scalar":
        return self._builder._compute(scalar.SCALAR_DIV, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Number) -> "Scalar":
        return self._builder._compute(scalar.SCALAR_SUB, other, self)

    def __rtruediv__(self, other: Number) -> "Scalar":
        return self._builder._compute(scalar.SCALAR_DIV, other, self)

    def __iadd__(self, other: Number) -> "Scalar":
        return self._builder._compute(scalar.SCALAR_ADD, self, other, into=self)

    def __isub__(self, other: Number) -> "Scalar":
        return self._builder._compute(scalar.SCALAR_SUB, self, other, into=self)

    def __imul__(self, other: Number) -> "Scalar":
        return self._builder._compute(scalar.SCALAR_MUL, self, other, into=self)

    def __itruediv__(self, other: Number) -> "Scalar":
        return self._builder._compute(scalar.SCALAR_DIV, self, other, into=self)

    def __neg__(self) -> "Scalar":
        return self * -1

    def sqrt(self) -> "Scalar":
        """The square root, in a new register."""
        return self._builder._compute(scalar.SCALAR_SQRT, self)

    def exp(self) -> "Scalar":
        """The scalar unit has no exp: this is 12 Taylor terms, then repeated squaring."""
        return self._builder._compute(scalar.SCALAR_EXP, self)

    def astype(self, dtype: DTypeLike) -> "Scalar":
        """As float32 or an integer type, as C++ converts: a float is cut towards zero."""
        register = self._builder._new_register(_register_type(as_dtype(dtype)))
        self._builder._record(scalar.SCALAR_MOVE, broadcast(register), broadcast(self._register))
        return Scalar(register, self._builder)

    def _no_value(self, *_: object) -> NoReturn:
        raise TypeError(
            "a program cannot branch on data, nor compare a Scalar or use it as a plain number; "
            "control flow may depend on shapes only: use maxs, or compare and select, on a tensor"
        )

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _no_value
    __float__ = _no_value
    __hash__ = object.__hash__


class ScalarCalls(Recorder):
    def argument(self, name: str, default: float | None = None) -> Scalar:
        """An fp32 number that the kernel is launched with, taken from `inputs[name]`."""
        self._take_name(name)
        self._arguments[name] = len(self._registers), default
        return Scalar(self._new_register(FLOAT32), self)

    def scalar(self, value: Number) -> Scalar:
        """A new register, set to `value` at this point; for sums that a loop builds with `+=`."""
        return self._compute(scalar.SCALAR_MOVE, value)

    def get_value(self, tensor: Tensor, index: Int = 0) -> Scalar:
        """Reads one element of UB or GM. A 16-bit float is widened."""
        element = _element(tensor, index)
        register = self._new_register(_register_type(element.dtype))
        self._record(scalar.GET_VALUE, broadcast(register), broadcast(element))
        return Scalar(register, self)

    def set_value(self, tensor: Tensor, index: Int, value: Number) -> None:
        """Writes one element of UB or GM, rounding `value` to the tensor's type."""
        element = _element(tensor, index)
        source = self._in_register(value, _register_type(element.dtype))
        self._record(scalar.SET_VALUE, broadcast(element), broadcast(source))

    def _compute(
        self, instruction: Instruction, *values: Number, into: Scalar | None = None
    ) -> Scalar:
        dtype = next((x._register.dtype for x in values if isinstance(x, Scalar)), FLOAT32)
        sources = [broadcast(self._in_register(value, dtype)) for value in values]
        result = Scalar(self._new_register(dtype), self) if into is None else into
        self._record(instruction, broadcast(result._register), *sources)
        return result


def _element(tensor: Tensor, index: Int) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"a scalar access takes a tensor; got {tensor!r}")
    return tensor[index]


def _register_type(dtype: DType) -> DType:
    return FLOAT32 if dtype in FLOATS else dtype
