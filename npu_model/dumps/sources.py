"""Tells a file's format, and finds the arrays of a file or a folder."""

import codecs
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from npu_model.dumps.binary import NPY_MAGIC, read_npy, read_npz, read_raw, read_safetensors
from npu_model.dumps.dump_tensor import (
    TEXT_SUFFIXES,
    arrays_by_desc,
    calls_by_desc,
    starts_with_dump_tensors,
)
from npu_model.dumps.forms import Form, Values
from npu_model.dumps.guards import (
    MAX_ARRAYS,
    MAX_UNPACKED_BYTES,
    Unreadable,
    first_bytes,
    is_hidden,
    listing,
    natural_order,
    reading,
    require_within,
)
from npu_model.dumps.pt import read_pt

_ONE_CALL = re.compile(r"(desc_\d+)\[(\d{1,9})\]")
_BY_SUFFIX = {
    ".npy": "npy",
    ".npz": "npz",
    ".pt": "pt",
    ".pth": "pt",
    ".safetensors": "safetensors",
    ".bin": "raw",
    **dict.fromkeys(TEXT_SUFFIXES, "text"),
}

_SUFFIXES = (".bin", ".npy", ".npz", ".pt", ".pth", ".safetensors")

_OTHER_TEXT = (".json", ".csv", ".tsv", ".md", ".yaml", ".yml", ".toml", ".xml", ".html", ".py")
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f\x7f]")
_PRINTABLE_RUN = re.compile(rb"[\t-\r -~]{32,}")
_PRINTABLE_RUN_IN_UTF16 = re.compile(rb"(?:[\t-\r -~]\x00){16}")
_SNIFFED_BYTES, _BYTES_IN_A_FLOAT = 4096, 4
_IS_TEXT = (
    "it is text, not raw values, and has no DumpTensor call; save the values as .npy or .bin "
    "(msprobe writes them with the task tensor, not statistics)"
)

_TEST_KIT = re.compile(
    r"(?P<case>.+?)(?P<mode>(?:_(?:fail|dyn|cst|bin|geir))*)"
    r"_(?P<name>(?:input|output|golden|xpu_golden)_\d+|tiling_data)"
)


class Source(NamedTuple):
    """Where one array is. A file that holds just one is not read until it is asked for."""

    path: Path
    format: str
    array: Values | Unreadable | None = None
    name: str = ""

    @property
    def cause(self) -> str:
        """Why it cannot be read, if that is known without reading it."""
        if not isinstance(self.array, Unreadable):
            return ""
        return f"{self.name}: {self.array.cause}" if self.name else self.array.cause

    @property
    def is_array(self) -> bool:
        """A .pt file may also hold other objects, such as a device or a configuration."""
        return not isinstance(self.array, Unreadable) or self.array.is_array

    def read(self, form: Form) -> Values:
        """The array as the file has it. Only a raw file needs `form`."""
        if isinstance(self.array, Unreadable):
            raise ValueError(self.cause)
        if self.array is not None:
            return self.array
        if self.format == "raw":
            # Bytes that happen to be text are sound int8 or float8 values.
            if (form.dtype is None or form.dtype.itemsize > 1) and _is_text(self.path):
                raise ValueError(_IS_TEXT)
            return read_raw(self.path, form)
        with self.path.open("rb") as file:
            return read_npy(file, self.path.stat().st_size)


def find_sources(path: Path, case: str | None) -> dict[str, Source]:
    """The arrays of a folder or a file, or the one that FILE:NAME picks."""
    whole, _, name = str(path).rpartition(":")
    if whole and not path.exists() and Path(whole).exists():
        return {name: named_source(Path(whole), name)}
    if not path.is_dir():
        if case is not None:
            raise ValueError(f"case is for a folder; got the file {path}")
        return _in_file(path.stem, path)
    with reading(path):
        files = _named_files(path, case)
    sources: dict[str, Source] = {}
    total = 0
    for stem, file in files:
        for name, source in _in_file(stem, file).items():
            if name in sources and not (source.is_array and sources[name].is_array):
                sources[name] = source if source.is_array else sources[name]
                continue
            total += (
                file.stat().st_size if source.array is None else getattr(source.array, "nbytes", 0)
            )
            with reading(path):
                require_within(total, MAX_UNPACKED_BYTES)
                if name in sources:
                    first = sources[name].path.name
                    raise ValueError(f"{first} and {file.name} both hold {name!r}; keep one")
            sources[name] = source
    return sources


def named_source(path: Path, name: str) -> Source:
    """One array of a folder or a file. `desc_7[0]` is the first call of that desc."""
    sources, picked = find_sources(path, None), _ONE_CALL.fullmatch(name)
    if name in sources:
        return sources[name]
    if not (picked and picked[1] in sources and sources[picked[1]].format == "text"):
        raise ValueError(f"{path} has no array {name!r}; name one of {listing(sources)}")
    log = sources[picked[1]].path
    calls, number = calls_by_desc(log)[picked[1]], int(picked[2])
    if number >= len(calls):
        raise ValueError(f"{log} has calls 0 to {len(calls) - 1} of {picked[1]}; got {name}")
    return Source(log, "text", calls[number], name)


def _in_file(stem: str, path: Path) -> dict[str, Source]:
    start = first_bytes(path)
    with reading(path):
        require_within(path.stat().st_size, MAX_UNPACKED_BYTES)
        kind = _format(path, start)
        if kind in ("raw", "npy"):
            return {stem: Source(path, kind)}
    if kind == "npz":
        arrays = read_npz(path)
    elif kind == "text":
        arrays = arrays_by_desc(path)
    else:
        with reading(path):
            arrays = read_pt(path) if kind == "pt" else read_safetensors(path)
    sources = {name or stem: Source(path, kind, array, name) for name, array in arrays.items()}
    if not any(source.is_array for source in sources.values()):
        causes = (source.cause for source in sources.values())
        raise ValueError(f"cannot read {path}: {next(causes, 'it holds no tensors')}")
    return sources


def _format(path: Path, start: bytes) -> str:
    """Trusts the content over the suffix, since torch files are often called .bin."""
    if start.startswith(NPY_MAGIC):
        return "npy"
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        # A torch.save that failed leaves a zip without its pickle.
        is_damaged = path.suffix == ".pt" and not any(name.endswith(".npy") for name in names)
        return "pt" if is_damaged or any(name.endswith("/data.pkl") for name in names) else "npz"
    if start.startswith(b"version https://"):
        raise ValueError("it is a Git LFS pointer; fetch the file with git lfs pull")
    kind = _BY_SUFFIX.get(path.suffix.lower())
    if kind is None:
        if starts_with_dump_tensors(path):
            return "text"
        if path.suffix.lower() in _OTHER_TEXT or _is_text(path):
            raise ValueError(_IS_TEXT)
        return "raw"
    if kind == "raw" and _is_text(path) and starts_with_dump_tensors(path):
        return "text"
    if not start and kind != "raw":
        raise ValueError("it is empty")
    return kind


def _is_text(path: Path) -> bool:
    """Raw values seldom lack control bytes and have 32 printable ones in a row, unless constant."""
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return bool(_PRINTABLE_RUN_IN_UTF16.search(start))
    if _CONTROL_BYTES.search(start):
        return False
    return any(len(set(run)) > _BYTES_IN_A_FLOAT for run in _PRINTABLE_RUN.findall(start))


def _named_files(folder: Path, case: str | None) -> list[tuple[str, Path]]:
    """Each dump's name and path. A name is the file's stem, or ops-test-kit's `input_0`."""
    paths = sorted(filter(_is_dump, folder.iterdir()), key=lambda path: natural_order(path.name))
    require_within(len(paths), MAX_ARRAYS, "files")
    matches = {path: found for path in paths if (found := _TEST_KIT.fullmatch(path.stem))}
    cases = dict.fromkeys(found["case"] for found in matches.values())
    if case is None and len(cases) > 1:
        raise ValueError(f"it holds several cases; choose one of {listing(cases)}")
    if case is not None and case not in cases:
        raise ValueError(f"it has no case {case!r}; its cases are: {listing(cases) or 'none'}")
    kept = {p: m for p, m in matches.items() if case in (None, m["case"])}
    # On a failure, ops-test-kit dumps the arrays a second time. Only those copies are kept.
    failed = {found["name"] for found in kept.values() if "_fail" in found["mode"]}
    named = [(path.stem, path) for path in paths if path not in matches] + [
        (found["name"], path)
        for path, found in kept.items()
        if found["name"] != "tiling_data"
        and ("_fail" in found["mode"] or found["name"] not in failed)
    ]
    if not named:
        raise ValueError(f"it holds no {', '.join(_SUFFIXES)} file; name the folder that has them")
    return named


def _is_dump(path: Path) -> bool:
    if is_hidden(path.name) or path.is_dir():
        return False
    if path.suffix.lower() in TEXT_SUFFIXES:
        return path.is_file() and starts_with_dump_tensors(path)
    return path.suffix.lower() in _SUFFIXES
