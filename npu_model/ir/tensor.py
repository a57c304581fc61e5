"""Named regions of memory, typed addresses into them, and the elements that a call touches."""

import dataclasses
import numbers
from typing import NamedTuple, NoReturn

from numpy.typing import DTypeLike

from npu_model.ir.index import Index, Int
from npu_model.isa.types import BLOCK_BYTES, FLOAT32, DType, as_dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """A region of one memory.

    In "GM" its `role` is "input", "output", "input_output", "workspace", "dump", or "private" for
    a workspace that each group of cores has for itself.
    """

    name: str
    memory: str
    size_bytes: int
    at: int = 0
    role: str = "local"
    shape: tuple[int, ...] = ()
    dtype: DType = FLOAT32
    l2: str = "cold"  # for an input; see Builder.input
    zeroed: bool = False  # for an output: whether the host clears it before the launch

    @property
    def is_given(self) -> bool:
        return self.role in ("input", "input_output")

    @property
    def is_returned(self) -> bool:
        return self.role in ("output", "input_output", "dump")

    @property
    def starts_written(self) -> bool:
        return self.is_given or self.zeroed


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A typed address, like AscendC's LocalTensor and GlobalTensor. `t[n]` is n elements on."""

    buffer: Buffer
    dtype: DType
    offset_bytes: Int = 0

    def __getitem__(self, elements: Int) -> "Tensor":
        if not isinstance(elements, int | Index | numbers.Integral):
            raise TypeError(f"a tensor takes one flat offset in elements; got {elements!r}")
        return Tensor(self.buffer, self.dtype, self.offset_bytes + elements * self.dtype.itemsize)

    def reinterpret_cast(self, dtype: DTypeLike) -> "Tensor":
        """The same bytes as another type."""
        return Tensor(self.buffer, as_dtype(dtype), self.offset_bytes)

    def __iter__(self) -> NoReturn:
        # Python would otherwise count through __getitem__ for ever.
        raise TypeError("a tensor is an address and has no length; it cannot be iterated")

    @property
    def memory(self) -> str:
        """Where it lies: "GM", "UB", "L1" and so on."""
        return self.buffer.memory


class Access(NamedTuple):
    """The elements of one operand. Strides are in bytes. Lane `l` of repeat `r` is at

    `r * repeat_stride + (l // block) * block_stride + (l % block) * lane_stride`,

    where `block` is a power of two. In a call that takes a count, `repeats` is 0: the operand
    then has as many repeats as the count needs, and the last may be short.

    Attributes:
        group: How many of the call's lanes one element stands for, as a byte of a bit mask does
            for 8.
        exact: False if the elements touched depend on data, and these are only the most.
    """

    tensor: Tensor
    repeats: Int
    lanes: Int
    repeat_stride: Int
    block: int
    block_stride: Int
    lane_stride: Int
    group: int = 1
    exact: bool = True


def rows_of(
    tensor: Tensor, repeats: Int, lanes: Int, repeat_stride: Int, block_stride: Int = BLOCK_BYTES
) -> Access:
    """Lanes that lie side by side within each 32-byte block."""
    size = tensor.dtype.itemsize
    return Access(tensor, repeats, lanes, repeat_stride, BLOCK_BYTES // size, block_stride, size)


def every_nth(rows: Access, first: int, step: int) -> Access:
    """The same number of lanes, taken from lane `first` on at every `step`th of `rows`' places."""
    tensor, block, stride = rows.tensor[first], rows.block // step, rows.lane_stride * step
    return rows._replace(tensor=tensor, block=block, lane_stride=stride)


def start_of(tensor: Tensor) -> Int:
    """A tensor's address in its memory, in elements."""
    return (tensor.buffer.at + tensor.offset_bytes) // tensor.dtype.itemsize


def broadcast(tensor: Tensor, repeats: Int = 1, lanes: Int = 1) -> Access:
    """One element, seen by every lane."""
    return Access(tensor, repeats, lanes, 0, 1, 0, 0)
