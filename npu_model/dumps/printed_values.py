"""Finds a bracketed list of numbers among the lines of a log, and reads it."""

import itertools
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from npu_model.dumps.forms import Shape, Values
from npu_model.dumps.guards import require_within

MAX_CHARACTERS = 2**23

_MAX_AXES = 8
_SEPARATORS = "[],"
# A line may start or end within a number, so any piece of one will do.
_PIECE = r"\s*+[-+\d.einfa]*+\s*+"
_PIECES = re.compile(rf"(?:{_PIECE}[\[\],])++{_PIECE}", re.IGNORECASE | re.ASCII)
_LONE_NUMBER = re.compile(r"\s*+(?:-?\d++\.?\d*+|-?nan|-?inf)\s*+", re.ASCII)
_WORD = re.compile(r"[a-z]{2,}", re.IGNORECASE)
_SEVERAL_NUMBERS = re.compile(r"\d,\s?-?[\d.]++,\s?-?\d")


def read_values(lines: Iterable[str], dtype: np.dtype[Any], *, counted: bool) -> Values:
    """The first list, in the shape of its brackets. Other lines, even within it, are skipped.

    Args:
        lines: The log, from before the opening bracket.
        dtype: The type to round to.
        counted: Whether the caller will notice values that were lost with a skipped line.
    """
    text = " ".join(_joined(lines, counted).split())
    for mark in _SEPARATORS:
        text = text.replace(f" {mark}", mark).replace(f"{mark} ", mark)
    text = text.replace(",]", "]").replace("][", "],[").rstrip(",")
    shape = _shape(text)
    tokens = re.findall(r"[^\[\],]+", text)
    # Where a shape has more places than there are values, the rest print as "-".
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
    """Only a line that ran into the terminal's edge may end within a number."""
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
