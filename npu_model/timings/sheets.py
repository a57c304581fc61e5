"""Finds the headers and rows of a CSV file or a workbook, however it was saved."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from npu_model.text import decode
from npu_model.timings.cells import key_of
from npu_model.timings.workbooks import worksheets

MAX_BYTES = 2**27
MAX_ROWS = 500_000
_ROWS_ABOVE_HEADER = 100
_SEPARATORS = ",;\t|"
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an .xls or encrypted workbook; save it as CSV or .xlsx",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"SQLite format": "a database; export it as CSV",
}

# Every header names a type or a shape. Looking for these first saves splitting every line.
_MAY_BE_HEADER = re.compile("type|shape", re.IGNORECASE)
_DATA = re.compile(r'\{|"*[\d.,;]+"*$')

IsHeader = Callable[[list[str]], bool]


class Sheet(NamedTuple):
    """The rows under one header. Columns are named by `key_of`. A workbook has no separator."""

    columns: list[str]
    rows: list[list[str]]
    separator: str


class _Record(NamedTuple):
    place: str
    cells: list[str]
    separator: str


def find_sheets(data: bytes, is_header: IsHeader, encoding: str | None) -> list[Sheet]:
    """Each header with the rows under it. Files that were joined end to end have several."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES // 2**20} MiB; split it")
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise ValueError(f"it is {what}")
    if data.startswith(b"PK\x03\x04"):
        return _split(_in_workbook(data, is_header), is_header)
    text, guessed = decode(data, encoding)
    sheets = _split(_in_text(text, is_header), is_header)
    if sheets and guessed:
        warnings.warn(
            f"the table is not Unicode text and was read as {guessed}; if its labels look wrong, "
            "give --encoding (in Python, encoding=)",
            stacklevel=3,
        )
    return sheets


def _in_text(text: str, is_header: IsHeader) -> Iterator[_Record]:
    lines = io.StringIO(text.replace("\ufeff", "").rstrip("\x1a\0"), newline=None).readlines()
    number, separator = 0, ""
    while number < (len(lines) if separator else min(len(lines), _ROWS_ABOVE_HEADER)):
        if found := _header_separator(lines, number, is_header, is_first=not separator):
            separator = found
        if not separator:
            number += 1
            continue
        cells, end = _record_at(lines, number, separator)
        yield _Record(f"line {number + 1}", cells, separator)
        number = end


def _header_separator(lines: list[str], number: int, is_header: IsHeader, *, is_first: bool) -> str:
    """The separator that makes this line a header, or ""."""
    if not (is_first or _MAY_BE_HEADER.search(lines[number])):
        return ""
    for separator in _SEPARATORS:
        if is_header([key_of(cell) for cell in lines[number].split(separator)]):
            # Read again as CSV, since a quoted cell may hold the separator.
            cells, _ = _record_at(lines, number, separator)
            if is_header([key_of(cell) for cell in cells]):
                return separator
            if is_first:
                raise ValueError(
                    f"line {number + 1} is quoted as one cell; split it into columns "
                    "(in Excel: Data, Text to Columns) and save it again"
                )
    return ""


def _record_at(lines: list[str], start: int, separator: str) -> tuple[list[str], int]:
    """The cells of the record that starts at this line, and the line after its end."""
    rest = map(lines.__getitem__, range(start, len(lines)))
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True)
    try:
        cells, end = next(reader), start + reader.line_num
        if end - start > 1:
            # Checked strictly, since a stray quote would silently swallow the next rows.
            own = lines[start:end]
            list(csv.reader(own, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise ValueError(
            f"line {start + 1} has a quote that is not closed, or an overlong cell ({error})"
        ) from None
    return cells, end


def _in_workbook(data: bytes, is_header: IsHeader) -> Iterator[_Record]:
    tables = [
        (title, rows)
        for title, rows in worksheets(data, MAX_BYTES).items()
        if any(_is_header(cells, is_header) for cells in rows[:_ROWS_ABOVE_HEADER])
    ]
    if len(tables) > 1:
        warnings.warn(
            f"only the sheet {tables[0][0]!r} was read; to read {tables[1][0]!r}, move it to the "
            "front or save it as a file of its own",
            stacklevel=5,
        )
    for _, rows in tables[:1]:
        yield from (_Record(f"row {n}", cells, "") for n, cells in enumerate(rows, start=1))


def _is_header(cells: list[str], is_header: IsHeader) -> bool:
    return is_header([key_of(cell) for cell in cells])


def _split(records: Iterable[_Record], is_header: IsHeader) -> list[Sheet]:
    """Starts a sheet at each new header, and leaves out empty rows and those above the first."""
    sheets: list[Sheet] = []
    count = 0
    for place, record, separator in records:
        # A workbook's cells are subclasses of str, which strip() would lose.
        cells = [cell.strip() if type(cell) is str else cell for cell in record]
        if (not sheets or _MAY_BE_HEADER.search("".join(cells))) and _is_header(cells, is_header):
            if sheets and _follows_a_row(cells, sheets[-1].columns):
                raise ValueError(
                    f"{place} holds both a row and a header, as when a file without a last line "
                    "break is joined to another; start the header on a new line"
                )
            sheet = Sheet([key_of(cell) for cell in cells], [], separator)
            if not sheets or (sheet.columns, separator) != (
                sheets[-1].columns,
                sheets[-1].separator,
            ):
                sheets.append(sheet)
            continue
        while cells and not cells[-1]:
            cells.pop()
        if sheets and cells:
            if (count := count + 1) > MAX_ROWS:
                raise ValueError(f"it has over the limit of {MAX_ROWS:,} rows; split it")
            sheets[-1].rows.append(cells)
    return sheets


def _follows_a_row(header: list[str], columns: list[str]) -> bool:
    first = itertools.islice(header, len(columns))
    return len(header) > len(columns) and any(map(_DATA.match, first))
