"""`read_table`: a table of timings in either format."""

import collections
import dataclasses
import os
import re

from npu_model.timings import op_summary, published
from npu_model.timings.cells import Row, decimal_mark
from npu_model.timings.measurement import Measurement
from npu_model.timings.sheets import MAX_BYTES, Sheet, find_sheet, key_of


def read_table(path: str | os.PathLike[str]) -> list[Measurement]:
    """Every row of a table of timings, in order. A row that cannot be used has a `flaw`.

    Args:
        path: A CSV file or an .xlsx workbook, in this library's format or as the profiler's
            `op_summary.csv`. It may hold up to 128 MiB and 500,000 rows.

    Raises:
        OSError: If the file cannot be opened.
        ValueError: If it is not such a table.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must name a file; got {path!r}")
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if not data.strip():
            raise ValueError("it is empty")
        if (sheet := find_sheet(data, lambda c: _is_published(c) or _is_profile(c))) is None:
            raise ValueError(
                "no header names the columns op and shape, or the OP Type and Input Shapes of an "
                "op_summary.csv, with commas, semicolons, tabs or bars between them"
            )
        return _numbered(_measurements(sheet))
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror or error}") from None
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _is_published(columns: list[str]) -> bool:
    return all(name in columns for name in published.REQUIRED)


def _is_profile(columns: list[str]) -> bool:
    named = any(key_of(name) in columns for name in op_summary.OP_TYPE)
    return named and key_of(op_summary.INPUT_SHAPES) in columns


def _measurements(sheet: Sheet) -> list[Measurement]:
    form = published if _is_published(sheet.columns) else op_summary
    numbers = set(map(key_of, form.NUMBERS))
    used = numbers | set(map(key_of, (*form.LABELS, *published.REQUIRED)))
    _check_columns(sheet.columns, used)
    records = [
        ({k: text for k, text in zip(sheet.columns, cells, strict=False) if k in used}, len(cells))
        for cells in sheet.rows
    ]
    figures = {text for cells, _ in records for key, text in cells.items() if key in numbers}
    mark, found = decimal_mark(figures, sheet.separator), []
    for number, (cells, width) in enumerate(records, start=1):
        row = Row(cells, mark)
        if width > len(sheet.columns):
            row.flaws.append(
                f"it has {width} cells under {len(sheet.columns)} columns; put quotes around a "
                "cell that holds the separator"
            )
        read = form.measurement(row, number)
        found.append(dataclasses.replace(read, flaw="; ".join(dict.fromkeys(row.flaws))))
    return found


def _check_columns(columns: list[str], used: set[str]) -> None:
    for name in columns:
        if name in used and columns.count(name) > 1:
            raise ValueError(f"it has {columns.count(name)} columns named {name}; keep one")
    times = (re.fullmatch(r"(?:time|taskduration|duration)([umn]?s|)", name) for name in columns)
    units = [time[1] for time in times if time]
    if units and "us" not in units:
        raise ValueError(
            f"its times are in {units[0] or 'no stated unit'}; give microseconds, in a column "
            "named time_us or Task Duration(us)"
        )


def _numbered(rows: list[Measurement]) -> list[Measurement]:
    """The second row with the id "x" becomes "x#2"."""
    seen: collections.Counter[str] = collections.Counter()
    for index, row in enumerate(rows):
        seen[row.id] += 1
        if seen[row.id] > 1:
            rows[index] = dataclasses.replace(row, id=f"{row.id}#{seen[row.id]}")
    return rows
