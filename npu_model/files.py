"""Writes files and folders whole or not at all: as a hidden draft, which is then renamed."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]

_PICTURE_FORMATS = ("png", "svg", "pdf")

# The temporary files and folders that are being written.
_drafts: set[Path] = set()


def require_writable(path: PathLike) -> Path:
    """The file that `path` leads to, or an error if it could not be written."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder; name a file")
    return Path(path) if _is_stream(path) else _in_writable_folder(path)


def picture_format(path: PathLike) -> str:
    """The format that a plot's name asks for, or an error if it could not be written."""
    require_writable(path)
    if (suffix := Path(path).suffix.lower().lstrip(".")) not in _PICTURE_FORMATS:
        raise ValueError(f"a plot's file must end in .{', .'.join(_PICTURE_FORMATS)}; got {path}")
    return suffix


@contextlib.contextmanager
def atomic_writer(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an error."""
    target = require_writable(path)
    if _is_stream(path):
        with _writing(path), target.open("wb") as stream:
            yield stream
        return
    with _writing(path), _draft_of(target) as draft:
        with draft.open("xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(target, draft)
            yield file
        draft.replace(target)


@contextlib.contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """A folder that appears at `path` only if the block ends without an error."""
    target = _in_writable_folder(path)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise FileExistsError(f"cannot write {path}: it exists; name a new or an empty folder")
    if target == Path.cwd() or os.path.ismount(target):
        raise ValueError(
            f"cannot replace {path}, the working folder or a mount point; name a new folder in it"
        )
    with _writing(path), _draft_of(target) as draft:
        draft.mkdir()
        yield draft
        if target.exists():
            target.rmdir()
        draft.rename(target)


def discard_drafts() -> None:
    """Removes whatever is half written, for a process that is about to exit without unwinding."""
    for draft in list(_drafts):
        # Moved first, or another thread could put a half-deleted folder in its final place.
        moved = draft.with_suffix(".old.part")
        with contextlib.suppress(OSError):
            draft.rename(moved)
        _discard(moved)


def _discard(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with contextlib.suppress(OSError):
        draft.unlink()


def _is_stream(path: PathLike) -> bool:
    """A device or a pipe must be written, not replaced."""
    return Path(path).exists() and not Path(path).is_file()


def _in_writable_folder(path: PathLike) -> Path:
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write {path}: its folder is read-only")
    return target


@contextlib.contextmanager
def _draft_of(target: Path) -> Iterator[Path]:
    draft = target.with_name(f".npu-model-{secrets.token_hex(8)}.part")
    _drafts.add(draft)
    try:
        yield draft
    finally:
        _discard(draft)
        _drafts.remove(draft)


@contextlib.contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    """Makes an OSError name `path` rather than its draft, which the user never sees."""
    try:
        yield
    except OSError as error:
        first = error.__cause__ if isinstance(error.__cause__, OSError) else error
        raise type(error)(f"cannot write {path}: {first.strerror or first}") from first
