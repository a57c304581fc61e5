"""NumPy's .npz archives."""

import math
import os
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

MAX_UNPACKED_BYTES = 2**32

_HOW = "save the inputs with numpy.savez(path, name=array, ...)"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, tokenize.TokenError)


def load_npz(path: str | os.PathLike[str]) -> dict[str, npt.NDArray[Any]]:
    """Every array of an archive, in native byte order. NumPy's raw two-byte type is bfloat16."""
    _require_zip(Path(path))
    try:
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.infolist() if _is_array(m.filename)]
            if (size := sum(member.file_size for member in members)) > MAX_UNPACKED_BYTES:
                raise ValueError(
                    f"it unpacks to {size:,} bytes; the limit is {MAX_UNPACKED_BYTES:,}"
                )
            if not members:
                raise ValueError(f"it holds no .npy arrays; {_HOW}")
            names = [Path(member.filename).stem for member in members]
            if doubled := {name for name in names if names.count(name) > 1}:
                raise ValueError(f"it holds two arrays called {doubled.pop()!r}; keep one")
            return {name: _read(archive, m) for name, m in zip(names, members, strict=True)}
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is truncated or damaged ({error}); save or copy it again"
        ) from None
    except (ValueError, RuntimeError, OSError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _require_zip(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; give the path of an .npz file")
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file; give the path of an .npz file")
    with path.open("rb") as file:
        start = file.read(8)
    if not start:
        raise ValueError(f"{path} is empty; {_HOW}")
    if not start.startswith(b"PK"):
        kind = "a single .npy array" if start.startswith(b"\x93NUMPY") else "not an .npz archive"
        raise ValueError(f"{path} is {kind}; {_HOW}")


def _is_array(name: str) -> bool:
    # macOS adds a "._" twin for each file that it zips.
    return name.endswith(".npy") and not Path(name).name.startswith("._")


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> npt.NDArray[Any]:
    formats = np.lib.format
    with archive.open(member) as file:
        old = formats.read_magic(file) == (1, 0)
        shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(
            file
        )
        if dtype.hasobject:
            raise ValueError(
                f"{member.filename} holds pickled objects, which are never loaded; save plain "
                "arrays, and leave out any that is None"
            )
        # Checked before reading, since NumPy allocates whatever the header claims.
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise EOFError(f"{member.filename} is too short for its shape {shape}")
        file.seek(0)
        array: npt.NDArray[Any] = formats.read_array(file, allow_pickle=False)
    if dtype == np.dtype("V2"):
        array = array.view(ml_dtypes.bfloat16)
    native: npt.NDArray[Any] = array.astype(array.dtype.newbyteorder("="), copy=False)
    return native
