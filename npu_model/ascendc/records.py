"""Reads the forms that record.cpp writes.

A form is what calls have in common that differ only in their addresses and scalars. Those follow
separately, as one 64-bit value each.
"""

import io
import struct
from typing import Any, NamedTuple

import numpy as np

from npu_model.isa.types import FLOATS, INTEGERS, DType

# In the order of `ElementType` in scalars.h and of `Hardware` in language.h.
ELEMENT_TYPES: tuple[DType | None, ...] = (*FLOATS, *INTEGERS, np.dtype(np.float64), None)
MEMORIES = ("GM", "UB", "L1", "L0A", "L0B", "L0C", "BT", "FB")


class TensorArgument(NamedTuple):
    """It lies `value` elements and `odd_bytes` into its buffer, or its allocation of GM."""

    owner: int
    dtype: DType | None
    in_gm: bool
    bypasses_l2: bool
    odd_bytes: int
    value: int  # the place among the call's values


class ScalarArgument(NamedTuple):
    dtype: DType
    value: int


class Form(NamedTuple):
    method: str
    arguments: dict[str, Any]
    site: int
    tensors: list[TensorArgument]
    values: int  # how many each call has


class _Reader:
    def __init__(self, text: bytes) -> None:
        self._text, self._stream = text, io.BytesIO(text)
        self.tensors: list[TensorArgument] = []
        self.values = 0

    def unpacked(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"={layout}", self._stream.read(struct.calcsize(f"={layout}")))

    def word(self) -> str:
        size = self._text.index(0, self._stream.tell()) - self._stream.tell()
        return self._stream.read(size + 1)[:-1].decode(errors="replace")

    def has_more_than(self, size: int) -> bool:
        return len(self._text) - self._stream.tell() > size

    def argument(self, tag: str) -> Any:
        match tag:
            case "o":
                owner, dtype, *rest = self.unpacked("iB??B")
                self.tensors.append(
                    TensorArgument._make([owner, ELEMENT_TYPES[dtype], *rest, self.values])
                )
                self.values += 1
                return self.tensors[-1]
            case "s":
                self.values += 1
                return ScalarArgument(self.argument("y"), self.values - 1)
            case "O" | "N" | "W":
                item = {"O": "o", "N": "q", "W": "Q"}[tag]
                return tuple(self.argument(item) for _ in range(*self.unpacked("i")))
            case "y":
                return ELEMENT_TYPES[self.unpacked("B")[0]]
            case "t":
                return self.word()
            case "-":
                return None
        return self.unpacked(tag)[0]


def read_form(text: bytes) -> Form:
    reader, arguments = _Reader(text), {}
    method = reader.word()
    while reader.has_more_than(struct.calcsize("i")):
        keyword = reader.word()
        arguments[keyword] = reader.argument(reader.unpacked("c")[0].decode())
    # A store through a raw pointer is recorded after the fact, and so names its own site.
    site = arguments.pop("site", *reader.unpacked("i"))
    return Form(method, arguments, site, reader.tensors, reader.values)
