"""Names the dump files of a folder."""

import re
from pathlib import Path

from npu_model.dumps.dump_tensor import TEXT_SUFFIXES, starts_with_dump_tensors
from npu_model.dumps.guards import MAX_ARRAYS, require_within
from npu_model.dumps.names import is_hidden, listing, natural_order

SUFFIXES = (".bin", ".npy", ".npz", ".pt", ".pth", ".safetensors")

_TEST_KIT = re.compile(
    r"(?P<case>.+?)(?P<mode>(?:_(?:fail|dyn|cst|bin|geir))*)"
    r"_(?P<name>(?:input|output|golden|xpu_golden)_\d+|tiling_data)"
)


def named_files(folder: Path, case: str | None) -> list[tuple[str, Path]]:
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
    # The dumps made on a failure are second copies of the others.
    failed = {found["name"] for found in kept.values() if "_fail" in found["mode"]}
    named = [(path.stem, path) for path in paths if path not in matches] + [
        (found["name"], path)
        for path, found in kept.items()
        if found["name"] != "tiling_data"
        and ("_fail" in found["mode"] or found["name"] not in failed)
    ]
    if not named:
        raise ValueError(f"it holds no {', '.join(SUFFIXES)} file; name the folder that has them")
    return named


def _is_dump(path: Path) -> bool:
    if is_hidden(path.name) or path.is_dir():
        return False
    if path.suffix.lower() in TEXT_SUFFIXES:
        return path.is_file() and starts_with_dump_tensors(path)
    return path.suffix.lower() in SUFFIXES
