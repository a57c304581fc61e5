"""Binary files of arrays: raw .bin, NumPy's .npy and .npz, and .safetensors.

A raw file has no header, and is little-endian unless the type says otherwise.
"""

import io
import json
import math
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import safetensors
from numpy.lib import format as formats
from numpy.typing import ArrayLike

from npu_model.arguments import one_of
from npu_model.dumps.forms import (
    BFLOAT16,
    LAYOUTS,
    Form,
    Shape,
    Values,
    arrange,
    as_dtype,
    describe,
    fits,
    stored_shape,
)
from npu_model.dumps.guards import (
    MAX_UNPACKED_BYTES,
    Unreadable,
    checked_members,
    first_bytes,
    reading,
)
from npu_model.files import PathLike, atomic_writer

NPY_MAGIC = b"\x93NUMPY"

_MAX_HEADER_BYTES = 10_000
_HOW_TO_SAVE = "save the inputs with numpy.savez(path, name=array, ...)"
_TYPES_BY_SIZE = {
    2: "float16 or bfloat16",
    4: "float32 or int32",
    8: "float64 or int64",
    1: "int8 or uint8",
}
_SAFETENSORS_TYPES = {
    **{name: name for name in ("F16", "BF16", "F32", "F64", "BOOL")},
    **{f"F8_{name}": f"F8_{name}" for name in ("E4M3", "E5M2", "E8M0", "E4M3FNUZ", "E5M2FNUZ")},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read_raw(path: Path, form: Form) -> Values:
    size = path.stat().st_size
    if form.dtype is None:
        raise ValueError(
            "a raw file does not say its type; give a dtype (on the command line, --dtype fp16 or "
            f"--array NAME=FILE:fp16). {_advice(size, form)}"
        )
    itemsize, shape = form.dtype.itemsize, stored_shape(form, form.dtype.itemsize)
    if size == 0 and -1 in shape:
        raise ValueError("it is empty")
    if size % itemsize or not fits(size // itemsize, form, itemsize):
        needed = f"{'a multiple of ' * (-1 in shape)}{abs(math.prod(shape)) * itemsize:,}"
        raise ValueError(
            f"{form.dtype.name} of {describe(form)} takes {needed} bytes. {_advice(size, form)}"
        )
    stored_type = form.dtype.newbyteorder("<") if form.dtype.byteorder == "=" else form.dtype
    return arrange(_in_native_order(np.fromfile(path, stored_type)), form)


def _in_native_order(array: Values) -> Values:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _advice(size: int, form: Form) -> str:
    """Lists the types and shapes that would fit `size` bytes, the closest to `form` first."""
    if size == 0:
        return "The file is empty."
    counts = {itemsize: size // itemsize for itemsize in _TYPES_BY_SIZE if size % itemsize == 0}
    own = form.dtype.itemsize if form.dtype else 2
    found = [(itemsize, form) for itemsize, n in counts.items() if fits(n, form, itemsize)]
    if form.shape and own in counts and not fits(counts[own], form, own):
        found += [
            (own, near) for near in _near(form.shape, counts[own]) if fits(counts[own], near, own)
        ]
    found += [(itemsize, Form()) for itemsize in counts if itemsize > 1 or len(counts) == 1]
    readings = (
        f"{_TYPES_BY_SIZE[itemsize]} of "
        + (f"shape ({counts[itemsize]},)" if fitting.shape is None else describe(fitting))
        for itemsize, fitting in found
    )
    return (
        f"The file has {size:,} bytes, which would fit: {'; '.join(dict.fromkeys(readings))}. "
        "If none is right, it may be truncated."
    )


def _near(shape: Shape, count: int) -> Iterator[Form]:
    """The same shape in other layouts, then with one size changed."""
    yield Form(shape=shape)
    if min(shape) < 1:
        return
    if len(shape) > 1:
        yield from (Form(shape=shape, layout=layout) for layout in LAYOUTS)
        if (pitch := count // math.prod(shape[:-1])) > shape[-1]:
            yield Form(shape=shape, row_pitch=pitch)
    for axis, size in enumerate(shape):
        other = count * size // math.prod(shape)
        yield Form(shape=(*shape[:axis], other, *shape[axis + 1 :]))


def read_npy(file: IO[bytes], size_bytes: int, name: str = "it") -> Values:
    """The array, in native byte order. NumPy's raw two-byte type is bfloat16."""
    # NumPy allocates whatever a header claims, for itself and for the array, so check both first.
    header = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    if not header.getvalue().startswith(NPY_MAGIC):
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
    return array.view(BFLOAT16) if dtype == np.dtype("V2") else _in_native_order(array)


def read_npz(path: Path) -> dict[str, Values | Unreadable]:
    """Every array of an archive, by name."""
    if not first_bytes(path).startswith(b"PK"):
        raise ValueError(f"{path} is not an .npz archive; {_HOW_TO_SAVE}")
    with reading(path), zipfile.ZipFile(path) as archive:
        arrays: dict[str, Values | Unreadable] = {}
        for member in checked_members(archive, MAX_UNPACKED_BYTES):
            if not member.filename.endswith(".npy"):
                continue
            if (name := Path(member.filename).stem) in arrays:
                raise ValueError(f"it holds two arrays called {name!r}; keep one")
            with archive.open(member) as file:
                try:
                    arrays[name] = read_npy(file, member.file_size, member.filename)
                except (ValueError, EOFError) as error:
                    arrays[name] = Unreadable(str(error))
        if not arrays:
            raise ValueError(f"it holds no .npy arrays; {_HOW_TO_SAVE}")
        return arrays


def read_safetensors(path: Path) -> dict[str, Values | Unreadable]:
    # The library checks the header against the file, but gives NumPy no float8 tensors.
    try:
        with safetensors.safe_open(path, "numpy") as checked:
            names = checked.keys()
    except safetensors.SafetensorError as error:
        raise EOFError(str(error)[:200]) from None
    arrays: dict[str, Values | Unreadable] = {}
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
        for name in names:
            stored, shape = header[name]["dtype"], header[name]["shape"]
            if stored not in _SAFETENSORS_TYPES:
                arrays[name] = Unreadable(f"{name} is {stored}, which is not read; save it as F32")
                continue
            file.seek(start + header[name]["data_offsets"][0])
            dtype = as_dtype(_SAFETENSORS_TYPES[stored])
            arrays[name] = np.fromfile(file, dtype, math.prod(shape)).reshape(shape)
    return arrays


def save(path: PathLike, array: ArrayLike) -> None:
    """Writes `array` whole or not at all, row-major and little-endian.

    Args:
        path: Ends in `.bin` for the values alone, or in `.npy`. There bfloat16 is stored as raw
            two-byte values, as `numpy.save` does, and `load` reads it back as bfloat16. float8
            is stored as uint8, so `load` needs its `dtype`.
        array: Real numbers or booleans, from NumPy or JAX.
    """
    suffix = one_of("the file's suffix", Path(path).suffix.lower(), (".bin", ".npy"))
    values = np.asarray(array)
    values = values.astype(as_dtype(values.dtype).newbyteorder("<"), order="C", copy=False)
    if values.dtype.name.startswith("float8"):
        values = values.view(np.uint8)
    with atomic_writer(path) as file:
        if suffix == ".npy":
            # Not numpy.save, which does not notice if a full disk cuts its last block short.
            formats.write_array_header_1_0(file, formats.header_data_from_array_1_0(values))
        file.write(values.reshape(-1).view(np.uint8).data)
