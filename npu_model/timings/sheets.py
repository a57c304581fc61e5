"""Finds a table's header and rows in a file, however it was saved."""

import codecs
import contextlib
import csv
import functools
import io
import itertools
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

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
                # A stray quote would swallow the next rows without a word.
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
