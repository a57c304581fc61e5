"""The files of a model's folder: its JSON, and single tensors out of its safetensors files."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MOST_JSON_BYTES = 2**28  # the index of a model with 200,000 tensors takes a tenth of this
STORED_TYPES = ("F32", "BF16", "F16", "F64")


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ValueError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in UTF-8, UTF-16 or UTF-32."""
    _require_file(path)
    if (size := path.stat().st_size) > MOST_JSON_BYTES:
        raise ValueError(f"{path} must hold at most {MOST_JSON_BYTES} bytes; got {size}")
    if not size:
        raise ValueError(f"{path} is empty; download or write it again")
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object; got {type(contents).__name__}")
    return contents


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    _require_file(path)
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short or is not a safetensors file: {error}") from None


def _indexed_files(index: Path) -> dict[str, Path]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise ValueError(f"{index} must have a weight_map from tensor names to file names")
    for name, file in files.items():
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{index} must place {name} in a file of its folder; got {file!r}")
    return {name: index.parent / file for name, file in files.items()}


def find_tensors(folder: Path) -> dict[str, Path]:
    """The file of each tensor. As in transformers, a single file comes before an index."""
    if (folder / SINGLE_FILE).exists():
        paths = [folder / SINGLE_FILE]
    elif (folder / INDEX).exists():
        return _indexed_files(folder / INDEX)
    else:
        paths = sorted(folder.glob("[!.]*.safetensors"))
    if not paths:
        raise FileNotFoundError(f"{folder} holds no .safetensors file; no other format is read")
    files: dict[str, Path] = {}
    for path in paths:
        with _opened(path) as file:
            names = file.keys()
        if twice := sorted(files.keys() & names):
            raise ValueError(f"{twice[0]} is in both {files[twice[0]]} and {path}; remove one")
        files |= dict.fromkeys(names, path)
    return files


def read_tensor(path: Path, name: str, shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    """One tensor in its stored type. Before it is read, its shape must be one of `shapes`."""
    with _opened(path) as file:
        if name not in set(file.keys()):
            raise ValueError(f"{path} lacks {name}, which the index places there")
        header = file.get_slice(name)
        if header.get_dtype() not in STORED_TYPES:
            raise ValueError(
                f"{name} must have type {', '.join(STORED_TYPES)}; got {header.get_dtype()} "
                f"(quantized checkpoints are not read)"
            )
        if tuple(header.get_shape()) not in shapes:
            raise ValueError(
                f"{name} must have shape {list(shapes[0])} to match config.json; "
                f"got {header.get_shape()} in {path}"
            )
        tensor: np.ndarray = file.get_tensor(name)
        return tensor
