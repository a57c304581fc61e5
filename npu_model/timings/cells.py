"""Reads the cells of one row. What cannot be read becomes the row's flaw."""

import ast
import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from npu_model.timings.sheets import key_of

_ABSENT = {"", "-", "--", "\u2013", "\u2014", "n/a", "#n/a", "na", "<na>", "nan", "none", "null"}
_DTYPES = {
    "f16": ("f16", "fp16", "float16", "half"),
    "bf16": ("bf16", "bfloat16"),
    "f32": ("f32", "fp32", "float32", "float"),
    "hf32": ("hf32",),
}
_GROUPED = r"[1-9]\d{{0,2}}(?:[{0} '\u2019]\d{{3}})+"
_NUMBERS = {
    mark: re.compile(rf"\+?(?:{_GROUPED.format(other)}|\d*)(?:[{mark}]\d*)?(?:e[+-]?\d+)?")
    for mark, other in (".,", ",.")
}
_CURLY_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")
_SHOWN = 60


def is_absent(text: str) -> bool:
    return text.lower() in _ABSENT


def decimal_mark(numbers: Collection[str], separator: str) -> str:
    """The mark by which "1,234" and "1.234" are read, or "" if the table does not tell."""
    proved = {next(iter(found)) for text in numbers if len(found := _readings(text)) == 1}
    if proved:
        return proved.pop() if len(proved) == 1 else ""
    return "," if separator == ";" and any("," in text for text in numbers) else ""


def _readings(text: str) -> dict[str, float]:
    """The value of a number under each decimal mark that can read it."""
    text = text.lower().removesuffix("us").removesuffix("μs").strip()
    found = {}
    for mark, pattern in _NUMBERS.items():
        if re.match(r"\+?[.,]?\d", text) and pattern.fullmatch(text):
            found[mark] = float(re.sub(rf"[^\de+\-{mark}]", "", text).replace(mark, "."))
    return found


class Row:
    """A row's cells under their columns' keys. A reader returns an empty value for a bad cell."""

    def __init__(self, cells: Mapping[str, str], decimal: str) -> None:
        self._cells, self._decimal = cells, decimal
        self.flaws: list[str] = []

    def text(self, *names: str) -> str:
        """The first of these columns that has a value."""
        found = (self._cells.get(key_of(name), "") for name in names)
        return next((text for text in found if not is_absent(text)), "")

    def refuse(self, name: str, expected: str, text: str) -> None:
        shown = text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
        self.flaws.append(f"{name} must be {expected}; got {shown!r}")

    def number(self, *names: str) -> float | None:
        if not (text := self.text(*names)):
            return None
        found = _readings(text)
        if len(set(found.values())) > 1:
            # Programs write a point whatever the locale, so a point never proves to group digits.
            mark = self._decimal or "."
            if mark not in text and not (self._decimal == "." and "," in text):
                self.refuse(names[0], "written without a mark between thousands", text)
                return None
            found = {mark: found[mark]}
        value = next(iter(found.values()), math.inf)
        if not math.isfinite(value):
            self.refuse(names[0], "a number of 0 or more", text)
            return None
        return value

    def duration(self, *names: str) -> float | None:
        if (value := self.number(*names)) == 0:
            self.refuse(names[0], "above 0", self.text(*names))
        return value or None

    def count(self, *names: str) -> int | None:
        """A whole number; 0 stands for "not stated"."""
        if (value := self.number(*names)) and not value.is_integer():
            self.refuse(names[0], "a whole number", self.text(*names))
            return None
        return int(value) if value else None

    def dtype(self, text: str) -> str:
        name = text.strip().lower().removeprefix("dt_").removeprefix("torch.")
        short = next((short for short, names in _DTYPES.items() if name in names), "")
        if not short and not is_absent(name):
            self.flaws.append(f"type {text[:_SHOWN]} is not modelled, only {', '.join(_DTYPES)}")
        return short

    def record(self, name: str) -> dict[str, Any]:
        """A JSON object, in lower case. Python's spelling of one is read too."""
        if not (text := self.text(name)):
            return {}
        plain = text.translate(_CURLY_QUOTES).lower()
        for parse in (json.loads, _python_literal):
            try:
                if isinstance(value := json.loads(json.dumps(parse(plain), allow_nan=False)), dict):
                    return {key.strip(): _whole(x) for key, x in value.items() if x is not None}
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
        self.refuse(name, "a JSON object", text)
        return {}


def _python_literal(text: str) -> Any:
    if "\\" in text:
        raise ValueError
    return ast.literal_eval(re.sub(r"\b(true|false|none)\b", lambda m: m[0].title(), text))


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
