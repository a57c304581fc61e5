"""The text that AscendC's DumpTensor prints, picked out of a log.

Each call prints a header line and then a bracketed list of numbers. Other output may fall between
the lines, and a terminal may have wrapped them.
"""

import codecs
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_model.dumps.forms import Shape, Values, as_dtype
from npu_model.dumps.guards import first_bytes, natural_order, reading, require_within
from npu_model.files import PathLike

MAX_TEXT_BYTES, MAX_LINES, MAX_CALLS = 2**28, 2**22, 2**18
TEXT_SUFFIXES = (".txt", ".log", ".out")

_SNIFFED_BYTES, _LONGEST_PREFIX = 2**20, 256
_HEADER = re.compile(r"DumpTensor\s*+:\s*+desc\s*+=")
_FIELD = re.compile(r"\b(desc|data_type|position|dump_size)\s*+=\s*+(\w{1,32})")
_CORE = re.compile(r"DumpHead: ?(?:block_id ?= ?)?([\w-]{1,32})|\[(AI[CV]) Block (\d{1,9})")
_COLOURS = re.compile(r"\x1b\[[\d;]*+[mK]")

MAX_CHARACTERS = 2**23

_MAX_AXES = 8
_SEPARATORS = "[],"
# A wrapped line may start or end in the middle of a number, so this matches any part of one.
_PIECE = r"\s*+[-+\d.einfa]*+\s*+"
_PIECES = re.compile(rf"(?:{_PIECE}[\[\],])++{_PIECE}", re.IGNORECASE | re.ASCII)
_LONE_NUMBER = re.compile(r"\s*+(?:-?\d++\.?\d*+|-?nan|-?inf)\s*+", re.ASCII)
_WORD = re.compile(r"[a-z]{2,}", re.IGNORECASE)
_SEVERAL_NUMBERS = re.compile(r"\d,\s?-?[\d.]++,\s?-?\d")


class DumpTensor(NamedTuple):
    """One DumpTensor call. `core` is as the log names it, such as "AIV-0", or "" if it does not."""

    desc: int
    core: str
    position: str
    values: Values


def load_dump_tensors(path: PathLike) -> list[DumpTensor]:
    """Every DumpTensor call in a log, in its order.

    Values have the type that their header states. They were printed with six decimals, so compare
    them within 5e-7, never by bits.
    """
    first_bytes(Path(path))
    with reading(path):
        require_within(Path(path).stat().st_size, MAX_TEXT_BYTES, "bytes of text")
        lines = _lines(_decode(Path(path).read_bytes()))
        starts = [number for number, line in enumerate(lines) if _HEADER.search(line)]
        require_within(len(starts), MAX_CALLS, "DumpTensor calls")
        if not starts:
            raise ValueError("it has no line with 'DumpTensor: desc='")
        records, core = [], ""
        for before, start, end in zip([-1, *starts], starts, [*starts[1:], None], strict=False):
            for line in lines[before + 1 : start + 1]:
                if found := _CORE.search(line):
                    core = found[1] or f"{found[2]}-{found[3]}"
            try:
                records.append(_record(lines[start:end], core))
            except (ValueError, OverflowError) as error:
                raise ValueError(
                    f"the DumpTensor at line {start + 1}: {str(error)[:200]}"
                ) from None
        return records


def calls_by_desc(path: PathLike) -> dict[str, list[Values]]:
    """Each desc's calls, by core and then as printed."""
    calls: dict[str, list[Values]] = {}
    for record in sorted(load_dump_tensors(path), key=lambda r: (r.desc, natural_order(r.core))):
        calls.setdefault(f"desc_{record.desc}", []).append(record.values)
    return calls


def arrays_by_desc(path: PathLike) -> dict[str, Values]:
    """The calls of each desc: stacked if their shapes agree, else end to end."""
    arrays = {}
    for name, parts in calls_by_desc(path).items():
        if len({part.dtype for part in parts}) > 1:
            raise ValueError(f"in {path}, {name} has several types; give each its own desc")
        joined = np.concatenate([part.ravel() for part in parts])
        if len({part.shape for part in parts}) == 1:
            joined = np.stack(parts) if len(parts) > 1 else parts[0]
        arrays[name] = joined
    return arrays


def starts_with_dump_tensors(path: Path) -> bool:
    """Whether a call shows early in the file."""
    with path.open("rb") as file:
        return bool(_HEADER.search(_decode(file.read(_SNIFFED_BYTES))))


def _decode(data: bytes) -> str:
    # Windows PowerShell redirects output as UTF-16.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def _lines(text: str) -> list[str]:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    require_within(text.count("\n"), MAX_LINES, "lines")
    return [_COLOURS.sub("", line) for line in text.split("\n")]


def _record(lines: Sequence[str], core: str) -> DumpTensor:
    first, *rest = _without_prefix(lines)
    header, bracket, after = first.partition("[")
    rest = [bracket + after, *rest] if bracket else rest
    # A terminal may have wrapped the header too.
    for line in rest[:8]:
        if re.search(r"dump_size\s*=\s*\d", header) or not re.fullmatch(r"[\w=, ]+", line):
            break
        header, rest = header + line, rest[1:]
    fields = dict(_FIELD.findall(header))
    if not (fields.get("desc", "").isdecimal() and "data_type" in fields):
        raise ValueError("its header lacks a whole-number desc or a data_type")
    values = _read_values(rest, as_dtype(fields["data_type"]), counted="dump_size" in fields)
    stated = fields.get("dump_size", str(values.size))
    cut_short = any("shape is [" in line for line in rest) and values.size < int(stated)
    # The next line may hold the last digits of dump_size.
    if str(values.size) not in (stated, stated + rest[0].strip()) and not cut_short:
        raise ValueError(f"it has {values.size} values, but its dump_size is {stated}")
    return DumpTensor(int(fields["desc"]), core, fields.get("position", ""), values)


def _without_prefix(lines: Sequence[str]) -> list[str]:
    """Strips a logger's prefix from each line. It is the header line's, with any digits."""
    found = _HEADER.search(lines[0])
    assert found
    prefix = lines[0][: found.start()].strip()
    rest = lines[1:]
    if 0 < len(prefix) <= _LONGEST_PREFIX:
        pattern = re.compile(r"\s*+" + r"\d++".join(map(re.escape, re.split(r"\d+", prefix))))
        rest = [line[start.end() :] if (start := pattern.match(line)) else line for line in rest]
    return [lines[0][found.start() :], *rest]


def _read_values(lines: Iterable[str], dtype: np.dtype[Any], *, counted: bool) -> Values:
    """The first list, in the shape of its brackets. Other lines, even within it, are skipped.

    Args:
        lines: The log, from before the opening bracket.
        dtype: The type to round to.
        counted: Whether the caller checks the number of values. If not, a skipped line that seems
            to hold some is an error.
    """
    text = " ".join(_joined(lines, counted).split())
    for mark in _SEPARATORS:
        text = text.replace(f" {mark}", mark).replace(f"{mark} ", mark)
    text = text.replace(",]", "]").replace("][", "],[").rstrip(",")
    shape = _shape(text)
    tokens = re.findall(r"[^\[\],]+", text)
    # If a shape has more elements than were dumped, DumpTensor prints "-" for the rest.
    while tokens and tokens[-1] == "-":
        tokens.pop()
    if "..." in tokens:
        raise ValueError("some of its values were replaced by '...'")
    with np.errstate(all="ignore"):
        if dtype.kind in "iub":
            values = np.array([int(token) for token in tokens], dtype)
        else:
            values = np.array([float(token) for token in tokens]).astype(dtype)
    return values.reshape(shape) if len(values) == math.prod(shape) else values


def _joined(lines: Iterable[str], counted: bool) -> str:
    """The lines that hold values, from the opening bracket to the one that closes it."""
    kept: list[str] = []
    depth = size = 0
    for line in lines:
        if not (kept or line.lstrip().startswith("[")):
            continue
        require_within(size + len(line), MAX_CHARACTERS, "characters")
        if not _holds_values(line):
            if kept and not counted and _SEVERAL_NUMBERS.search(line):
                raise ValueError(f"its values are mixed with other text in {line[:60]!r}")
            continue
        kept.append(line)
        size += len(line)
        depth += line.count("[") - line.count("]")
        if depth <= 0:
            _check_breaks(kept)
            return "".join(kept)
    raise ValueError("its values are missing or have no closing ']'; the log may be truncated")


def _holds_values(line: str) -> bool:
    if not (_PIECES.fullmatch(line) or _LONE_NUMBER.fullmatch(line)):
        return False
    return all(word.lower() in "nan inf" for word in _WORD.findall(line))


def _check_breaks(lines: list[str]) -> None:
    """Only a line that the terminal wrapped, which is as long as any, may end within a number."""
    width = max(map(len, lines))
    for line, following in itertools.pairwise(lines):
        broken = line.strip()[-1] not in _SEPARATORS and following.strip()[0] not in _SEPARATORS
        if broken and len(line) < width:
            raise ValueError(f"no comma follows {line.strip()[-20:]!r}")


def _shape(text: str) -> Shape:
    """The sizes that the brackets show. They must nest evenly."""
    outline = re.sub(r"[^\[\],]+", "x", text)
    if outline == "[]":
        return (0,)
    sizes, unit = [], "x"
    for _ in range(min(len(outline) - len(outline.lstrip("[")), _MAX_AXES)):
        count = outline.count(unit, 0, outline.find(f"{unit}]") + len(unit))
        sizes.append(count)
        unit = f"[{','.join([unit] * count)}]"
    if unit != outline:
        raise ValueError("its rows differ in length, or a comma or a bracket is out of place")
    return tuple(reversed(sizes))
