"""The text that AscendC's DumpTensor prints, picked out of a log.

Each call prints a header line and then a bracketed list of numbers. Other output may fall between
the lines, and a terminal may have wrapped them.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_model.dumps.forms import Shape, Values, as_dtype
from npu_model.dumps.guards import (
    Unreadable,
    first_bytes,
    natural_order,
    reading,
    require_within,
    warn_left_out,
)
from npu_model.files import PathLike
from npu_model.text import ascii_part

MAX_TEXT_BYTES, MAX_LINES, MAX_CALLS = 2**28, 2**22, 2**18
TEXT_SUFFIXES = (".txt", ".log", ".out")

_SNIFFED_BYTES, _LONGEST_PREFIX = 2**20, 256
# A line that only mentions DumpTensor has no number there. A wrapped one may have it on the next.
_HEADER = re.compile(r"DumpTensor\s*+:\s*+desc\s*+=\s*+(?=\d|$)")
_FIELD = re.compile(r"\b(desc|data_type|position|dump_size)\s*+=\s*+(\w{1,32})")
_CORE = re.compile(r"DumpHead: ?(?:block_id ?= ?)?([\w-]{1,32})|\[(AI[CV]) Block (\d{1,9})")
_COLOURS = re.compile(r"\x1b\[[\d;]*+[mK]")
_SHAPE_NOTE = re.compile(r"shape is \[([\d, ]{1,99})\]")
# Six decimals lose the small values of the first, and NumPy has no type for the others.
_READ_AS_FLOAT32 = re.compile(r".*e8m0.*|.*hifloat8.*|.*(?:float4|fp4).*", re.IGNORECASE)

MAX_CHARACTERS = 2**23

_MAX_AXES, _LINES_TO_NOTE = 8, 16
_MISSING = "its values are missing or have no closing ']'; the log may be truncated"
_SEPARATORS = "[],"
# A wrapped line may start or end in the middle of a number, so this matches any part of one.
_PIECE = r"\s*+[-+\d.einfa]*+\s*+"
_PIECES = re.compile(rf"(?:{_PIECE}[\[\],])++{_PIECE}", re.IGNORECASE | re.ASCII)
_LONE_NUMBER = re.compile(r"\s*+(?:-?\d++\.?\d*+|-?nan|-?inf)\s*+", re.ASCII)
_SIX_DECIMALS = re.compile(r"\.\d{6}[,\]]")
_OTHER_NUMBER = re.compile(r"[\[,](?![-+]?(?:\d++\.\d{6}|nan|inf|)[,\]]|\[)|^\[\]$", re.IGNORECASE)
_INTEGER = re.compile(r"[\[,][-+]?\d++[,\]]")
_WORD = re.compile(r"[a-z]{2,}", re.IGNORECASE)
_SEVERAL_NUMBERS = re.compile(r"\d,\s?-?[\d.]++,\s?-?\d")


class DumpTensor(NamedTuple):
    """One DumpTensor call. `core` is as the log names it, such as "AIV-0", or "" if it does not."""

    desc: int
    core: str
    position: str
    values: Values


class _Call(NamedTuple):
    desc: int
    core: str
    position: str
    values: Values | Unreadable


def load_dump_tensors(path: PathLike) -> list[DumpTensor]:
    """Every DumpTensor call in a log, in its order. A damaged one is left out, with a warning.

    Values have the type that their header states. They were printed with six decimals, so compare
    them within 5e-7, never by bits.
    """
    calls = _calls(path)
    causes = [call.values.cause for call in calls if isinstance(call.values, Unreadable)]
    if len(causes) == len(calls):
        raise ValueError(f"cannot read {path}: {causes[0]}")
    if causes:
        warn_left_out(path, causes)
    return [DumpTensor(*x[:3], x.values) for x in calls if not isinstance(x.values, Unreadable)]


def calls_by_desc(path: PathLike) -> dict[str, list[Values | Unreadable]]:
    """Each desc's calls, by core and then as printed."""
    calls: dict[str, list[Values | Unreadable]] = {}
    for call in sorted(_calls(path), key=lambda call: (call.desc, natural_order(call.core))):
        calls.setdefault(f"desc_{call.desc}", []).append(call.values)
    return calls


def arrays_by_desc(path: PathLike) -> dict[str, Values | Unreadable]:
    """The calls of each desc: stacked if their shapes agree, else end to end."""
    return {name: _together(name, calls) for name, calls in calls_by_desc(path).items()}


def _together(name: str, calls: list[Values | Unreadable]) -> Values | Unreadable:
    if len(calls) == 1:
        return calls[0]
    alone = f"pick one call, as in {name}[0]"
    parts = []
    for call in calls:
        if isinstance(call, Unreadable):
            return Unreadable(f"{call.cause}. To read the other calls, {alone}")
        parts.append(call)
    if len({part.dtype for part in parts}) > 1:
        return Unreadable(f"{name} has several types; give each its own desc, or {alone}")
    if len({part.shape for part in parts}) == 1:
        return np.stack(parts)
    return np.concatenate([part.ravel() for part in parts])


def starts_with_dump_tensors(path: Path) -> bool:
    """Whether a call shows early in the file."""
    with path.open("rb") as file:
        return bool(_HEADER.search(ascii_part(file.read(_SNIFFED_BYTES))))


def _calls(path: PathLike) -> list[_Call]:
    first_bytes(Path(path))
    with reading(path):
        require_within(Path(path).stat().st_size, MAX_TEXT_BYTES, "bytes of text")
        lines = _lines(ascii_part(Path(path).read_bytes()))
        starts = [number for number, line in enumerate(lines) if _HEADER.search(line)]
        require_within(len(starts), MAX_CALLS, "DumpTensor calls")
        calls, core = [], ""
        for before, start, end in zip([-1, *starts], starts, [*starts[1:], None], strict=False):
            for line in lines[before + 1 : start + 1]:
                if found := _CORE.search(line):
                    core = found[1] or f"{found[2]}-{found[3]}"
            fields, rest = _header(lines[start:end])
            if not fields.get("desc", "").isdecimal():
                continue
            values: Values | Unreadable
            try:
                values = _values(fields, rest)
            except ValueError as error:
                values = Unreadable(f"the DumpTensor at line {start + 1}: {str(error)[:200]}")
            calls.append(_Call(int(fields["desc"]), core, fields.get("position", ""), values))
        if not calls:
            raise ValueError("it has no line with 'DumpTensor: desc=' and a number")
        return calls


def _lines(text: str) -> list[str]:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    require_within(text.count("\n"), MAX_LINES, "lines")
    # A byte-order mark, or a special space, is no ASCII.
    return [_COLOURS.sub("", line).strip("\ufffd") for line in text.split("\n")]


def _header(lines: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """A call's fields, and the lines after them."""
    first, *rest = _without_prefix(lines)
    header, bracket, after = first.partition("[")
    rest = [bracket + after, *rest] if bracket else rest
    # A terminal may have wrapped the header too.
    for line in rest[:8]:
        if re.search(r"dump_size\s*=\s*\d", header) or not re.fullmatch(r"[\w=, ]+", line):
            break
        header, rest = header + line, rest[1:]
    return dict(_FIELD.findall(header)), rest


def _values(fields: dict[str, str], lines: list[str]) -> Values:
    """The one list that fits a call's header. The program may have printed lists of its own."""
    note = _SHAPE_NOTE.search("".join(line[:200] for line in lines[:_LINES_TO_NOTE]))
    dtype, counts = _type(fields), _counts(fields, lines, note)
    # Keyed by whether a list has DumpTensor's usual form.
    fitting: dict[bool, dict[bytes, Values]] = {True: {}, False: {}}
    errors: dict[bool, str] = {}
    for is_next, kept, damage in _lists(lines, counted=bool(counts)):
        text = _compact("".join(kept))
        is_usual = "float" not in dtype.name or not _OTHER_NUMBER.search(text)
        try:
            if damage:
                raise ValueError(damage)
            _check_breaks(kept)
            values = _parsed(text, dtype)
            if counts and values.size not in counts:
                stated = fields["dump_size"]
                raise ValueError(f"it has {values.size} values, but its dump_size is {stated}")
            # Old releases, whose headers have no dump_size, print whole floats without decimals.
            may_be_whole = (note or not counts) and not _SIX_DECIMALS.search(text)
            if not (is_usual or (is_next and (may_be_whole or not _INTEGER.search(text)))):
                raise ValueError(f"the list {text[:40]!r} lacks DumpTensor's six decimals")
            fitting[is_usual or bool(may_be_whole and "." not in text)][values.tobytes()] = values
        except (ValueError, OverflowError) as error:
            errors.setdefault(is_usual or bool(_SIX_DECIMALS.search(text)), str(error))
    # A damaged list in the usual form outweighs a whole one in another form.
    found = fitting[True] or ({} if True in errors else fitting[False])
    if len(found) > 1:
        raise ValueError("several lists after it could be its values; delete the other ones")
    if not found:
        raise ValueError(errors.get(True) or errors.get(False) or _MISSING)
    return next(iter(found.values()))


def _type(fields: dict[str, str]) -> np.dtype[Any]:
    if (name := fields.get("data_type")) is None:
        raise ValueError("its header has no data_type; the log may be truncated")
    try:
        return as_dtype("float32" if _READ_AS_FLOAT32.fullmatch(name) else name)
    except ValueError:
        raise ValueError(f"its type, {name}, is not read; cast it to float first") from None


def _counts(fields: dict[str, str], lines: list[str], note: re.Match[str] | None) -> set[int]:
    """How many values the call may have printed; empty if its header does not say."""
    if (stated := fields.get("dump_size")) is None:
        return set()
    if not stated.isdecimal():
        raise ValueError(f"its dump_size is {stated}, which is no number")
    counts = {int(stated)}
    # The next line may hold the last digits of a wrapped dump_size.
    if lines and re.fullmatch(r"\d{1,9}", lines[0].strip()):
        counts.add(int(stated + lines[0].strip()))
    # If the shape given to DumpTensor has fewer elements, a note says so and only those follow.
    if note:
        counts = {min(n, math.prod(map(int, re.findall(r"\d+", note[1])))) for n in counts}
    return counts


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


def _lists(lines: list[str], *, counted: bool) -> Iterator[tuple[bool, list[str], str]]:
    """For each list: whether it follows the header at once, its lines, and any damage.

    Other lines, even within a list, are skipped. Unless the values are `counted`, a skipped line
    that seems to hold some is damage.
    """
    kept: list[str] = []
    is_next, damage = True, ""
    depth = size = 0
    for line in lines:
        starts = line.lstrip().startswith("[")
        if (kept or starts) and size + len(line) > MAX_CHARACTERS:
            damage = f"it is over the limit of {MAX_CHARACTERS:,} characters"
            break
        if not ((kept or starts) and _holds_values(line)):
            if kept and not counted and _SEVERAL_NUMBERS.search(line):
                damage = f"its values are mixed with other text in {line[:60]!r}"
            is_next &= bool(kept) or not line.strip() or bool(_SHAPE_NOTE.search(line))
            continue
        kept.append(line)
        size += len(line)
        depth += line.count("[") - line.count("]")
        if depth <= 0:
            yield is_next, kept, damage
            kept, is_next, damage, depth, size = [], False, "", 0, 0
    if kept or damage:
        yield is_next, kept, damage or _MISSING


def _compact(text: str) -> str:
    text = " ".join(text.split())
    for mark in _SEPARATORS:
        text = text.replace(f" {mark}", mark).replace(f"{mark} ", mark)
    return text.replace(",]", "]").replace("][", "],[").rstrip(",")


def _parsed(text: str, dtype: np.dtype[Any]) -> Values:
    """A list's values, in the shape of its brackets."""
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
            printed = np.array([float(token) for token in tokens])
            values = printed.astype(dtype)
            if dtype.itemsize == 1 and not np.allclose(
                values.astype(float), printed, 0, 1e-6, True
            ):
                raise ValueError(f"some of its values are not values of {dtype}")
    return values.reshape(shape) if len(values) == math.prod(shape) else values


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
