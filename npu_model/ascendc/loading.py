"""`load`: checks what a source is to be compiled with."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from npu_model.ascendc.operators.source import in_framework
from npu_model.ascendc.source import Source
from npu_model.chips import Chip, get_chip
from npu_model.files import PathLike


def load(
    path: PathLike,
    entry: str | None = None,
    *,
    chip: Chip | str = "910B3",
    include: Iterable[PathLike] = (),
    define: Mapping[str, object] = {},
) -> Source:
    """Loads AscendC source. Launching or running it runs it as native code, with your rights.

    Args:
        path: The file that holds the kernel or includes it, or an operator's folder, which holds
            op_kernel and op_host. An operator's source also has `call`.
        entry: The kernel to launch, if there are several; for a template, as "add<half, 2>".
        chip: The chip to model.
        include: Further folders of headers, as the compiler's -I.
        define: Macros and their values, as its -D.
    """
    source, modelled = Path(path), get_chip(chip)
    folders = tuple(map(Path, [include] if isinstance(include, str | os.PathLike) else include))
    for folder in folders:
        if not folder.is_dir():
            raise NotADirectoryError(f"include must list folders; {folder} is none")
    if entry is not None and not re.fullmatch(r"[\w:]+\s*(<[^;{}\n]*>)?", entry):
        raise ValueError(f"entry must be a kernel's name, as add or add<half>; got {entry!r}")
    macros = _macros(define)
    _require_source(source)
    return in_framework(Source(source, entry, modelled, folders, macros))


def _macros(define: Mapping[str, object]) -> dict[str, str]:
    if not isinstance(define, Mapping):
        raise TypeError(f"define must map names to values; got a {type(define).__name__}")
    macros = {}
    for name, value in define.items():
        text = str(int(value) if isinstance(value, bool) else 1 if value is None else value)
        if not re.fullmatch(r"[A-Za-z_]\w*(\([\w, .]*\))?", name) or re.search(r"[\r\n]|\\$", text):
            raise ValueError(f"define takes a macro's name and one line; got {name!r}: {value!r}")
        macros[name] = text
    return macros


def _require_source(path: Path) -> None:
    if re.search(r'["\r\n]', str(path.absolute())):
        raise ValueError(f"C++ cannot include a path with a quote or a line break; got {path}")
    if path.is_dir():
        return
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} must be a source file or an operator's folder")
    with path.open("rb") as file:
        start = file.read(4096)
    if b"\0" in start:
        raise ValueError(
            f"{path} is not text that a compiler reads; if it is UTF-16, save it as UTF-8"
        )
