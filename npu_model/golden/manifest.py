"""A folder of cases, each with `input`, `golden` and `output` folders, and its manifest."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from npu_model import dumps
from npu_model.arguments import one_of
from npu_model.dumps.forms import Values
from npu_model.files import PathLike

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
FORMATS = ("bin", "npy")
MAX_MANIFEST_BYTES = 2**24
_NAME = re.compile(r"\w[\w.-]{0,99}")


def safe_name(name: Any) -> str:
    """A name that stays inside its folder."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError(
            f"a case's or an array's name must be letters, digits and _.-; got {name!r}"
        )
    return name


def form_of(array: Values) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": list(array.shape)}


def save_arrays(folder: Path, arrays: Mapping[str, Any], file_format: str) -> dict[str, Any]:
    """Writes each array under its name, and returns their entries for the manifest."""
    one_of("file_format", file_format, FORMATS)
    folder.mkdir(parents=True)
    for name, array in arrays.items():
        dumps.save(folder / f"{safe_name(name)}.{file_format}", array)
    return {name: form_of(np.asarray(array)) for name, array in arrays.items()}


def forms_of(entries: Mapping[str, Any]) -> dict[str, dumps.Form]:
    return {
        safe_name(n): dumps.Form(entry["dtype"], entry["shape"]) for n, entry in entries.items()
    }


def load_arrays(folder: Path, forms: Mapping[str, dumps.Form]) -> dict[str, Values]:
    arrays = dumps.load_all(folder, expected=forms, only=forms)
    if missing := [name for name in forms if name not in arrays]:
        raise FileNotFoundError(f"{folder} lacks {', '.join(missing)}; write the folder again")
    return arrays


def has_files(folder: Path) -> bool:
    return folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir())


def write_manifest(folder: Path, kind: str, fields: Mapping[str, Any]) -> None:
    manifest = {"format_version": FORMAT_VERSION, "kind": kind, **fields}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2, default=str) + "\n", "utf-8")


def read_manifest(folder: PathLike, kind: str) -> dict[str, Any]:
    path = Path(folder) / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no {MANIFEST}; name a folder made by golden")
    if (size := path.stat().st_size) > MAX_MANIFEST_BYTES:
        raise ValueError(f"{path} has {size:,} bytes; the limit is {MAX_MANIFEST_BYTES:,}")
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); write the folder again") from None
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} must have format_version {FORMAT_VERSION}; got {version!r}")
    if manifest.get("kind") != kind:
        raise ValueError(f"{path} must be of the kind {kind!r}; got {manifest.get('kind')!r}")
    return dict(manifest)


@contextlib.contextmanager
def reading_fields(folder: PathLike) -> Iterator[None]:
    """Turns the errors of a manifest that was edited wrongly into one that names it."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{Path(folder) / MANIFEST} is damaged: {cause}; write it again") from None
