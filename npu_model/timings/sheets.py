"""Reads a CSV file or a workbook, however it was saved: its header, its rows and their cells.

A cell that cannot be read becomes its row's `flaw`, and the other rows are still used.
"""

import ast
import codecs
import contextlib
import csv
import functools
import io
import itertools
import json
import math
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

MAX_BYTES = 2**27
MAX_ROWS = 500_000
_ROWS_ABOVE_HEADER = 100
_SEPARATORS = ",;\t|"
# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an .xls or encrypted workbook; save it as CSV or .xlsx",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"SQLite format": "a database; export it as CSV",
}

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


class Sheet(NamedTuple):
    """Columns are named by `key_of`. A workbook has no separator."""

    columns: list[str]
    rows: Iterator[list[str]]
    separator: str


@functools.lru_cache(maxsize=1024)
def key_of(name: str) -> str:
    """A name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower()).replace("μ", "u")


def find_sheet(data: bytes, is_header: Callable[[list[str]], bool]) -> Sheet | None:
    """The rows under the first header, without empty rows and repeats of that header."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES // 2**20} MiB; split it")
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise ValueError(f"it is {what}")
    find = _in_workbook if data.startswith(b"PK\x03\x04") else _in_text
    return find(data, is_header)


def _in_text(data: bytes, is_header: Callable[[list[str]], bool]) -> Sheet | None:
    text = _decoded(data).replace("\ufeff", "").rstrip("\x1a\0")
    lines = io.StringIO(text, newline=None).readlines()
    for number, line in enumerate(lines[:_ROWS_ABOVE_HEADER]):
        for separator in _SEPARATORS:
            if is_header(columns := [key_of(cell) for cell in line.split(separator)]):
                # Read again as CSV, since a quoted name may hold the separator.
                records = _records(lines, number, separator)
                columns = [key_of(cell) for cell in next(records)]
                if not is_header(columns):
                    raise ValueError(
                        f"line {number + 1} is quoted as one cell; split it into columns "
                        "(in Excel: Data, Text to Columns) and save it again"
                    )
                return Sheet(columns, _data_rows(records, columns), separator)
    return None


def _decoded(data: bytes) -> str:
    encodings = [name for mark, name in _MARKS.items() if data.startswith(mark)][:1]
    if not encodings and 4 * data[:400].count(0) > len(data[:400]):
        encodings = ["utf-16-le" if data[1:400:2].count(0) > data[:400:2].count(0) else "utf-16-be"]
    # Excel's plain CSV is in the system's code page, taken to be Chinese or else Western.
    for encoding in encodings or ["utf-8", "gb2312"]:
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode(encoding)
    if encodings:
        raise ValueError(f"it starts as {encodings[0].upper()} text but is cut short or damaged")
    return data.decode("cp1252", errors="replace")


def _records(lines: list[str], first: int, separator: str) -> Iterator[list[str]]:
    reader, start = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True), first
    try:
        for cells in reader:
            stop = first + reader.line_num
            if stop - start > 1:
                # Checked strictly, since a stray quote would silently swallow the next rows.
                own = lines[start:stop]
                list(csv.reader(own, delimiter=separator, skipinitialspace=True, strict=True))
            yield cells
            start = stop
    except csv.Error as error:
        raise ValueError(
            f"line {start + 1} has a quote that is not closed, or an overlong cell ({error})"
        ) from None


def _in_workbook(data: bytes, is_header: Callable[[list[str]], bool]) -> Sheet | None:
    for rows in map(iter, _worksheets(data)):
        for cells in itertools.islice(rows, _ROWS_ABOVE_HEADER):
            if is_header(columns := [key_of(cell) for cell in cells]):
                return Sheet(columns, _data_rows(rows, columns), "")
    return None


def _worksheets(data: bytes) -> list[list[list[str]]]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= MAX_BYTES:
            with warnings.catch_warnings(action="ignore"):
                book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
                for sheet in book.worksheets:
                    # The stated extent is often wrong, and rows past it would be lost.
                    sheet.reset_dimensions()
                return [
                    [["" if cell is None else str(cell) for cell in row] for row in sheet.values]
                    for sheet in book.worksheets
                ]
    except Exception as error:  # openpyxl has no error class of its own
        raise ValueError(f"it is a zip file but no sound .xlsx workbook ({error})") from None
    raise ValueError(f"it unpacks to over the limit of {MAX_BYTES // 2**20} MiB; split it")


def _data_rows(records: Iterable[list[str]], columns: list[str]) -> Iterator[list[str]]:
    count = 0
    for record in records:
        cells = [unicodedata.normalize("NFKC", cell).strip() for cell in record]
        while cells and not cells[-1]:
            cells.pop()
        if all(key_of(cell) == name for cell, name in zip(cells, columns, strict=False)):
            continue
        if (count := count + 1) > MAX_ROWS:
            raise ValueError(f"it has over the limit of {MAX_ROWS:,} rows; split it")
        yield cells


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
