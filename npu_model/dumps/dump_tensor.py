"""The text that AscendC's DumpTensor prints, picked out of a log."""

import codecs
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_model.dumps.folders import natural_order
from npu_model.dumps.forms import Shape, Values, as_dtype
from npu_model.dumps.guards import PathLike, first_bytes, reading, require_within

MAX_TEXT_BYTES = 2**28
MAX_RECORD_CHARACTERS = 2**24

_HEADER = re.compile(r"DumpTensor\s*:\s*desc\s*=")
_FIELD = re.compile(r"\b(desc|data_type|position|dump_size)\s*=\s*(\w{1,32})")
_CORE = re.compile(r"DumpHead\s*:\s*(?:block_id\s*=\s*)?([\w-]+)|\[(AI[CV]) Block (\d+)")
_COLOURS = re.compile(r"\x1b\[[\d;]*+[mK]")
_VALUE_LINE = re.compile(r"[-+\d.,\[\]()\seinfad]++", re.IGNORECASE | re.ASCII)
_WORDS = re.compile(r"[a-z]{2,}", re.IGNORECASE)
_SEPARATORS = "[],"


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
        lines = _COLOURS.sub("", _decode(Path(path).read_bytes())).splitlines()
        starts = [number for number, line in enumerate(lines) if _HEADER.search(line)]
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


def arrays_by_desc(path: PathLike) -> dict[str, Values]:
    """The calls of each desc, core by core: stacked if their shapes agree, else end to end."""
    groups: dict[int, list[Values]] = {}
    for record in sorted(load_dump_tensors(path), key=lambda r: (r.desc, natural_order(r.core))):
        groups.setdefault(record.desc, []).append(record.values)
    arrays = {}
    for desc, parts in groups.items():
        if len({part.dtype for part in parts}) > 1:
            raise ValueError(f"in {path}, desc {desc} has several types; give each its own desc")
        joined = np.concatenate([part.ravel() for part in parts])
        if len({part.shape for part in parts}) == 1:
            joined = np.stack(parts) if len(parts) > 1 else parts[0]
        arrays[f"desc_{desc}"] = joined
    return arrays


def _decode(data: bytes) -> str:
    # Windows PowerShell redirects output as UTF-16.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def _record(lines: Sequence[str], core: str) -> DumpTensor:
    header, *rest = _without_prefix(lines)
    # A terminal may have wrapped the header too.
    while rest and len(header) < 256 and _continues(header, rest[0]):
        header += rest.pop(0)
    fields = dict(_FIELD.findall(header))
    if not (fields.get("desc", "").isdecimal() and "data_type" in fields):
        raise ValueError("its header lacks a whole-number desc or a data_type")
    text, reshaped = _bracketed(rest)
    shape = _shape(text)
    tokens = (
        [token.strip() for token in re.sub(r"[\[\]]", "", text).split(",")] if shape[-1] else []
    )
    # Where the given shape has more places than there are values, the rest print as "-".
    while tokens and tokens[-1] == "-":
        tokens.pop()
    stated = int(fields.get("dump_size", len(tokens)))
    if len(tokens) != stated and not (reshaped and len(tokens) < stated):
        raise ValueError(f"it has {len(tokens)} values, but its dump_size is {stated}")
    values = _numbers(tokens, as_dtype(fields["data_type"]))
    if len(values) == math.prod(shape):
        values = values.reshape(shape)
    return DumpTensor(int(fields["desc"]), core, fields.get("position", ""), values)


def _without_prefix(lines: Sequence[str]) -> list[str]:
    """Strips what a logger puts before each line, taken to be the header's but for its digits."""
    found = _HEADER.search(lines[0])
    assert found
    prefix = lines[0][: found.start()].strip()
    if not prefix or len(prefix) > 256:
        return list(lines)
    pattern = re.compile(r"\s*+" + r"\d++".join(map(re.escape, re.split(r"\d+", prefix))))
    return [line[start.end() :] if (start := pattern.match(line)) else line for line in lines]


def _continues(header: str, line: str) -> bool:
    if re.search(r"dump_size\s*=\s*\d", header):
        return line.strip().isdecimal() and len(header) % 10 == 0
    return bool(re.fullmatch(r"[\w=, ]+", line))


def _bracketed(lines: Sequence[str]) -> tuple[str, bool]:
    """The values as one line, and whether a note said that shape and count disagree."""
    kept: list[str] = []
    depth, size, reshaped = 0, 0, False
    for line in lines:
        reshaped |= "shape is [" in line
        if not _holds_values(line) or not (kept or line.lstrip().startswith("[")):
            continue
        kept.append(line)
        size += len(line)
        require_within(size, MAX_RECORD_CHARACTERS, "characters")
        depth += line.count("[") - line.count("]")
        if depth <= 0:
            break
    else:
        raise ValueError("its values are missing or have no closing ']'; the log may be truncated")
    width = max(map(len, kept))
    for line, following in itertools.pairwise(kept):
        # Only a line that ran into the terminal's edge may end within a number.
        broken = line.strip()[-1] not in _SEPARATORS and following.strip()[0] not in _SEPARATORS
        if broken and len(line) < width:
            raise ValueError(f"no comma follows {line.strip()[-20:]!r}")
    return "".join(kept).strip(), reshaped


def _holds_values(line: str) -> bool:
    return bool(line.strip() and _VALUE_LINE.fullmatch(line)) and all(
        word.lower() in "nan infinity" for word in _WORDS.findall(line)
    )


def _shape(text: str) -> Shape:
    """The sizes that the brackets show. They must nest evenly."""
    outline = re.sub(r"[^\[\],]+", "x", re.sub(r"\s+", "", text))
    if outline == "[]":
        return (0,)
    sizes, unit = [], "x"
    for _ in range(min(len(outline) - len(outline.lstrip("[")), 8)):
        count = outline.count(unit, 0, outline.find(f"{unit}]") + len(unit))
        sizes.append(count)
        unit = f"[{','.join([unit] * count)}]"
    if unit != outline:
        raise ValueError("its rows differ in length, or a comma or a bracket is out of place")
    return tuple(reversed(sizes))


def _numbers(tokens: Sequence[str], dtype: np.dtype[Any]) -> Values:
    if "..." in tokens:
        raise ValueError("some of its values were replaced by '...'")
    if dtype.kind in "iub":
        return np.array([int(token) for token in tokens], dtype)
    with np.errstate(all="ignore"):
        return np.array([float(token) for token in tokens]).astype(dtype)
