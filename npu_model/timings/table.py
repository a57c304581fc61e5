"""`read_table`: a table of timings, in this library's own format or the profiler's."""

import collections
import dataclasses
import os
import re
from typing import Any

from npu_model.files import PathLike
from npu_model.isa.types import PIPES
from npu_model.timings import op_summary
from npu_model.timings.cells import Row, StoredNumber, decimal_mark, is_absent, key_of
from npu_model.timings.measurement import Measurement
from npu_model.timings.sheets import MAX_BYTES, Sheet, find_sheets

# The columns of this library's own format.
_REQUIRED = ("op", "shape")
_LABELS = ("id", "source", "chip", "kernel", "dtype", "out_dtype", "params", "pipes_us", "l2")
_NUMBERS = ("cores", "time_us", "min_us", "max_us")

_SUMMARIES = ("total", "totals", "sum", "mean", "average", "合计", "总计", "平均")

_TIME_COLUMN = re.compile(r"(?:time|taskduration|duration)(\w{0,2}|\w*sec(?:ond)?s?|cycles)")

_MAX_SIZE = 2**63 - 1
# The keys that each operation's shape needs, and how deep in lists their sizes lie.
_PRODUCT, _TENSOR, _ELEMENTWISE = {"m": 0, "k": 0, "n": 0}, {"x": 1}, {"inputs": 2, "out": 1}
_SHAPES = {
    **dict.fromkeys(("matmul", "matmul_act"), _PRODUCT),
    **dict.fromkeys(("softmax", "load"), _TENSOR),
    **dict.fromkeys(("add", "mul", "cast", "relu"), _ELEMENTWISE),
}
_FORMS = ("a whole number above 0", "a list of sizes above 0", "a list of lists of sizes above 0")


def read_table(path: PathLike, *, encoding: str | None = None) -> list[Measurement]:
    """Every row of a table of timings, in order. A row that cannot be used has a `flaw`.

    In a profile, the concurrent tasks of one operator make one row.

    Args:
        path: A CSV file or an .xlsx workbook, in this library's format or as the profiler's
            `op_summary.csv`. It may hold up to 128 MiB and 500,000 rows.
        encoding: The encoding of a CSV file, such as "gbk". By default it is detected, with a
            warning if the file is not Unicode.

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
        sheets = find_sheets(data, lambda c: _is_own_format(c) or _is_profile(c), encoding)
        if not sheets:
            raise ValueError(
                "no header names the columns op and shape, or the OP Type and Task Duration(us) "
                "of a profile. Of the profiler's files, give op_summary.csv or kernel_details.csv. "
                "Columns may be separated by commas, semicolons, tabs or bars"
            )
        return _with_unique_ids([row for sheet in sheets for row in _measurements(sheet)])
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror or error}") from None
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _is_own_format(columns: list[str]) -> bool:
    return all(name in columns for name in _REQUIRED)


def _is_profile(columns: list[str]) -> bool:
    named = any(key_of(name) in columns for name in op_summary.OP_TYPE)
    others = (op_summary.INPUT_SHAPES, *op_summary.DURATION)
    return named and any(key_of(name) in columns for name in others)


def _measurements(sheet: Sheet) -> list[Measurement]:
    own = _is_own_format(sheet.columns)
    read_row = _measurement if own else op_summary.measurement
    numbers = set(map(key_of, _NUMBERS if own else op_summary.NUMBERS))
    used = numbers | set(map(key_of, (*_REQUIRED, *(_LABELS if own else op_summary.LABELS))))
    _check_columns(sheet.columns, used)
    records = [
        ({k: text for k, text in zip(sheet.columns, cells, strict=False) if k in used}, len(cells))
        for cells in sheet.rows
    ]
    figures = {
        text
        for cells, _ in records
        for key, text in cells.items()
        if key in numbers and not isinstance(text, StoredNumber)
    }
    mark, found = decimal_mark(figures, sheet.separator), []
    for cells, width in records:
        row = Row(cells, mark)
        if width > len(sheet.columns):
            row.flaws.append(
                f"it has {width} cells under {len(sheet.columns)} columns; put quotes around a "
                "cell that holds the separator"
            )
        read = read_row(row)
        if _is_summary(row):
            # Its time would be counted a second time in the table's total.
            read = Measurement(id=read.id)
            row.flaws[:] = ["op is empty: the row is a total or a note, not a launch"]
        found.append((dataclasses.replace(read, flaw="; ".join(dict.fromkeys(row.flaws))), row))
    return [read for read, _ in found] if own else op_summary.joined(found)


def _is_summary(row: Row) -> bool:
    operation = ("op", *op_summary.OP_TYPE)
    if not row.is_blank("shape", op_summary.INPUT_SHAPES):
        return False
    return row.is_blank(*operation) or key_of(row.text(*operation)) in _SUMMARIES


def _check_columns(columns: list[str], used: set[str]) -> None:
    for name in columns:
        if name in used and columns.count(name) > 1:
            raise ValueError(f"it has {columns.count(name)} columns named {name}; keep one")
    times = map(_TIME_COLUMN.fullmatch, columns)
    units = [time[1] for time in times if time]
    if units and "us" not in units:
        raise ValueError(
            f"its times are in {units[0] or 'no stated unit'}; give microseconds, in a column "
            "named time_us or Task Duration(us)"
        )


def _with_unique_ids(rows: list[Measurement]) -> list[Measurement]:
    """A row without an id gets its number, and the second "x" becomes "x#2".

    An id that the table has is never given to another row.
    """
    typed, given = {row.id for row in rows}, set()
    counts: collections.Counter[str] = collections.Counter()
    for index, row in enumerate(rows):
        name = base = row.id or str(index + 1)
        while name in given or (name != row.id and name in typed):
            counts[base] += 1
            name = f"{base}#{counts[base] + 1}"
        given.add(name)
        rows[index] = row if name == row.id else dataclasses.replace(row, id=name)
    return rows


def _measurement(row: Row) -> Measurement:
    """A row of this library's own format."""
    op = row.text("op").lower()
    if not op:
        row.flaws.append("op is empty")
    # The names of a user's own arguments keep their case.
    lower = op in (*_SHAPES, "gdr", "gdr_stage")
    params = row.record("params", lower=lower)
    return Measurement(
        id=row.label("id"),
        source=row.label("source"),
        chip=row.text("chip"),
        cores=row.count("cores"),
        op=op,
        kernel=row.label("kernel"),
        dtype=row.dtype(row.text("dtype")),
        out_dtype=row.dtype(row.text("out_dtype")),
        shape=_shape(row, op, lower=lower),
        params={key: _memories_in_capitals(x) for key, x in params.items()} if lower else params,
        time_us=row.duration("time_us"),
        pipes_us=_pipes(row),
        l2=row.text("l2").lower(),
    )


def _shape(row: Row, op: str, *, lower: bool) -> dict[str, Any]:
    known = len(row.flaws)
    shape, needed = row.record("shape", lower=lower), _SHAPES.get(op, {})
    if len(row.flaws) > known:
        return shape
    if missing := [key for key in needed if key not in shape]:
        row.flaws.append(f"the shape of {op} needs {', '.join(needed)}; it lacks {missing[0]}")
        return shape
    for key, depth in (needed | ({"b": 0} if needed is _PRODUCT and "b" in shape else {})).items():
        if not _are_sizes(shape[key], depth):
            row.refuse(f"shape's {key}", _FORMS[depth], str(shape[key]))
            return shape
    if needed is _TENSOR and "axis" in shape:
        axis, rank = shape["axis"], len(shape["x"])
        if type(axis) is not int or not -rank <= axis < rank:
            row.refuse("shape's axis", f"from {-rank} to {rank - 1}", str(axis))
    return shape


def _are_sizes(value: Any, depth: int) -> bool:
    if not depth:
        return type(value) is int and 0 < value <= _MAX_SIZE
    return isinstance(value, list) and bool(value) and all(_are_sizes(x, depth - 1) for x in value)


def _memories_in_capitals(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return re.sub(r"\b(gm|ub|l[12]|l0[abc])\b", lambda found: found[0].upper(), value)


def _pipes(row: Row) -> dict[str, float]:
    pipes = {}
    for name, time in row.record("pipes_us").items():
        if name.upper() not in PIPES:
            row.refuse("a key of pipes_us", f"one of {', '.join(PIPES)}", name)
        elif type(time) in (int, float) and 0 <= time <= _MAX_SIZE:
            pipes[name.upper()] = float(time)
        elif not is_absent(str(time)):
            row.refuse(f"pipes_us's {name.upper()}", "a number of 0 or more", str(time))
    return pipes
