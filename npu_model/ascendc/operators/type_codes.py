"""The vendor's numbers and names for data types and formats."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

_HEADER = Path(__file__).parent.parent / "include/npu_model/operators/type_codes.h"


class DataType(NamedTuple):
    """One type by its names in NumPy, in an OpDef (after `DT_`) and in a kernel."""

    numpy: str
    vendor: str
    cpp: str

    @property
    def code(self) -> int:
        return codes()[f"DT_{self.vendor}"]


DATA_TYPES = (
    DataType("float32", "FLOAT", "float"),
    DataType("float16", "FLOAT16", "half"),
    DataType("bfloat16", "BF16", "bfloat16_t"),
    DataType("float64", "DOUBLE", "double"),
    DataType("bool", "BOOL", "bool"),
    *(
        DataType(f"{kind}{bits}", f"{kind}{bits}".upper(), f"{kind}{bits}_t")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    ),
)
# In these the array is stored as it is shaped. The others need a second, original shape.
PLAIN_FORMATS = ("ND", "NCHW", "NHWC", "NCDHW", "NDHWC", "HWCN", "DHWCN", "CHWN", "NCL", "NC")


@functools.cache
def codes() -> dict[str, int]:
    """The number of each `DT_` and `FORMAT_` name."""
    entries = re.findall(r"X\((\w+), (\d+)(, \d+)?\)", _HEADER.read_text())
    return {f"{'DT' if bits else 'FORMAT'}_{name}": int(code) for name, code, bits in entries}


def type_with_code(code: int) -> DataType | None:
    return next((known for known in DATA_TYPES if known.code == code), None)


def name_of(prefix: str, code: int) -> str:
    """What follows `prefix` ("DT_" or "FORMAT_") in the name of a number."""
    names = (name for name, value in codes().items() if name.startswith(prefix) and value == code)
    return next(names, str(code)).removeprefix(prefix)
