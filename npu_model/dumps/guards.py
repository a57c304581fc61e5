"""What all readers share: size limits, errors that name the file, and lists of names."""

import contextlib
import os
import re
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from npu_model.files import PathLike

MAX_UNPACKED_BYTES = 2**32
MAX_ARRAYS = 2**16

# Against zip bombs: real data hardly compresses, so a file may unpack to over _SMALL_BYTES only if
# that is within _MAX_GROWTH times its size.
_SMALL_BYTES, _MAX_GROWTH = 2**29, 100

_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, SyntaxError, tokenize.TokenError)

_SHOWN = 12


class Unreadable(NamedTuple):
    """Stands for one item of a file that cannot be read, so that the other items still load."""

    cause: str
    is_array: bool = True


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turns whatever a bad file raises into a ValueError that names it."""
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is truncated or damaged ({error}); save or copy it again"
        ) from None
    except (ValueError, RuntimeError, OverflowError, OSError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def first_bytes(path: Path) -> bytes:
    """The start of a regular file. A pipe or a device might never end, so it is refused."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; give the path of a dump")
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file; give the path of a dump")
    with path.open("rb") as file:
        return file.read(16)


def warn_left_out(path: PathLike, causes: Collection[str]) -> None:
    more = f" ({len(causes) - 1} more were left out too)" if len(causes) > 1 else ""
    warnings.warn(f"part of {path} was left out: {next(iter(causes))}{more}", stacklevel=3)


def require_within(size: int, limit: int, unit: str = "bytes") -> None:
    if size > limit:
        raise ValueError(f"it holds {size:,} {unit}; the limit is {limit:,}")


def require_plausible(size_bytes: int, path: PathLike) -> None:
    """Refuses a small file that asks for a great deal of memory."""
    if size_bytes > max(_SMALL_BYTES, _MAX_GROWTH * (stored := os.path.getsize(path))):
        raise ValueError(
            f"its {stored:,} bytes would grow to {size_bytes:,}; if that is right, save it "
            "uncompressed, and with contiguous tensors"
        )


def checked_members(archive: zipfile.ZipFile, limit: int) -> list[zipfile.ZipInfo]:
    """An archive's files, once it is known that they unpack in bounded memory."""
    members = archive.infolist()
    require_within(len(members), MAX_ARRAYS, "files")
    size = sum(member.file_size for member in members)
    require_within(size, limit, "bytes once unpacked")
    require_plausible(size, str(archive.filename))
    # With other methods, zipfile does not limit how much one read unpacks.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise ValueError("it is compressed by a method other than deflate; zip it again plainly")
    return [member for member in members if not is_hidden(member.filename)]


def natural_order(text: str) -> list[tuple[str, int]]:
    """A sort key that puts 2 before 10."""
    return [(word, int(digits or -1)) for word, digits in re.findall(r"(\D*)(\d{0,18})", text)]


def is_hidden(name: str) -> bool:
    """macOS adds a hidden "._" file beside each one that it zips or copies."""
    return Path(name).name.startswith(".")


def listing(names: Collection[str]) -> str:
    more = f", ... ({len(names)} in all)" if len(names) > _SHOWN else ""
    return ", ".join(list(names)[:_SHOWN]) + more
