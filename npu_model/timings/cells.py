"""The cells of one row of a table, read as labels, numbers, types and JSON objects.

A cell that cannot be read becomes its row's `flaw`, and the other rows are still used.
"""

import ast
import functools
import json
import math
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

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
_WIDE_FORMS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | dict.fromkeys(
    (0xA0, 0x2007, 0x2009, 0x202F, 0x3000), ord(" ")
)
# Any other word, such as None, may be meant as a label.
_NO_LABEL = ("N/A", "#N/A")
_SPLIT_LETTER = re.compile(".[\u0300-\u036f\u1160-\u11ff\u3099\u309a]+")
_SHOWN = 60


class StoredNumber(str):
    """A workbook's number, in Python's spelling whatever the locale of the workbook."""


class GroupedNumber(StoredNumber):
    """A workbook's number that is shown with marks between its thousands."""


class UnsolvedFormula(str):
    """A workbook's formula that was saved without its result."""


@functools.lru_cache(maxsize=1024)
def key_of(name: str) -> str:
    """A name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower()).replace("μ", "u")


def _in_ascii(text: str) -> str:
    """Replaces full-width characters and special spaces. NFKC would also turn 10³ into 103."""
    return text if text.isascii() else text.translate(_WIDE_FORMS)


def is_absent(text: str) -> bool:
    return text.lower() in _ABSENT


def decimal_mark(numbers: Collection[str], separator: str) -> str:
    """The table's decimal mark, from the numbers that allow only one; "" if that is unclear."""
    proved = {next(iter(found)) for text in numbers if len(found := _readings(text)) == 1}
    if proved:
        return proved.pop() if len(proved) == 1 else ""
    return "," if separator == ";" and any("," in text for text in numbers) else ""


def _readings(text: str) -> dict[str, float]:
    """The value of a number under each decimal mark that can read it."""
    text = re.sub("[u\u00b5\u03bc]s$", "", _in_ascii(text).lower()).strip()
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

    def cell(self, *names: str) -> str:
        """The first of these columns that has a value, as the file has it."""
        for name in names:
            if (text := self._typed(name)) and not is_absent(_in_ascii(text)):
                return text
        return ""

    def text(self, *names: str) -> str:
        """A keyword, which may have been typed in full-width letters."""
        return _in_ascii(self.cell(*names))

    def label(self, *names: str) -> str:
        """A name that the user chose. It stays as it was typed."""
        found = (str(self._typed(name)) for name in names)
        label = next((text for text in found if text and text not in _NO_LABEL), "")
        # macOS stores é as e and an accent. Labels that were typed alike must compare equal.
        return _SPLIT_LETTER.sub(lambda letter: unicodedata.normalize("NFC", letter[0]), label)

    def is_blank(self, *names: str) -> bool:
        return not any(self._cells.get(key_of(name)) for name in names)

    def _typed(self, name: str) -> str:
        if not isinstance(text := self._cells.get(key_of(name), ""), UnsolvedFormula):
            return text
        self.flaws.append(
            f"{name} is the formula {text[:_SHOWN]}, which was saved without a result or with 0; "
            "recalculate and save the workbook in Excel, or type the value"
        )
        return ""

    def refuse(self, name: str, expected: str, text: str) -> None:
        shown = text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
        self.flaws.append(f"{name} must be {expected}; got {shown!r}")

    def number(self, *names: str) -> float | None:
        if not (cell := self.cell(*names)):
            return None
        found = _readings(text := _in_ascii(cell))
        if isinstance(cell, StoredNumber):
            found.pop(",", None)
        elif len(set(found.values())) > 1:
            # "1.234" or "1,234". A point is never read as a thousands mark, since programs write
            # decimal points in any locale.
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

    def record(self, name: str, *, lower: bool = True) -> dict[str, Any]:
        """A JSON object, by default in lower case. Python's spelling of one is read too."""
        if not (text := self.text(name)):
            return {}
        plain = (text.lower() if lower else text).translate(_CURLY_QUOTES)
        for parse in (_json_value, _python_literal):
            try:
                if isinstance(value := json.loads(json.dumps(parse(plain), allow_nan=False)), dict):
                    return {key.strip(): _whole(x) for key, x in value.items() if x is not None}
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
        self.refuse(name, "a JSON object with each key once", text)
        return {}


def _json_value(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError
    return record


def _python_literal(text: str) -> Any:
    if "\\" in text:
        raise ValueError
    spelled = re.sub(r"\b(true|false|none)\b", lambda m: m[0].title(), text)
    tree = ast.parse(spelled, mode="eval").body
    value = ast.literal_eval(tree)
    if isinstance(tree, ast.Dict) and len(value) < len(tree.keys):
        raise ValueError
    return value


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
