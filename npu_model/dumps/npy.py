"""NumPy's .npy files."""

import io
import math
import warnings
from typing import IO

import numpy as np

from npu_model.dumps.forms import BFLOAT16, Values
from npu_model.dumps.raw import in_native_order

MAGIC = b"\x93NUMPY"

_MAX_HEADER_BYTES = 10_000


def read_npy(file: IO[bytes], size_bytes: int, name: str = "it") -> Values:
    """The array, in native byte order. NumPy's raw two-byte type is bfloat16."""
    formats = np.lib.format
    # NumPy allocates whatever a header claims, for itself and for the array, so check both first.
    header = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    if not header.getvalue().startswith(MAGIC):
        raise ValueError(f"{name} is not an .npy file; if it holds raw values, name it .bin")
    with warnings.catch_warnings(action="ignore"):
        try:
            old = formats.read_magic(header) == (1, 0)
            read_header = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
            shape, _, dtype = read_header(header)
        except (ValueError, TypeError, LookupError, MemoryError) as error:
            raise EOFError(f"{name} has a bad header: {str(error)[:80]}") from None
        if dtype.hasobject:
            raise ValueError(
                f"{name} holds pickled objects, which are never loaded; save plain arrays, and "
                "leave out any that is None"
            )
        needed = math.prod(shape) * max(dtype.itemsize, 1)
        if min(shape, default=0) < 0 or header.tell() + needed > size_bytes:
            raise EOFError(f"{name} is too short for its shape {shape}")
        if header.tell() + needed < size_bytes:
            raise EOFError(f"{name} is too long for one array of shape {shape}")
        file.seek(0)
        array: Values = formats.read_array(file, allow_pickle=False)
    return array.view(BFLOAT16) if dtype == np.dtype("V2") else in_native_order(array)
