"""The cells of an .xlsx workbook as text, marked where the text alone would mislead."""

import io
import re
import warnings
import zipfile
from typing import Any

from npu_model.timings.cells import GroupedNumber, StoredNumber, UnsolvedFormula

Rows = list[list[str]]

_FORMULA = re.compile(rb"<(?:\w+:)?f[ >/]")
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
_GROUPED_FORMAT = re.compile(r"[#0?]\\?[, ][#0?]")


def worksheets(data: bytes, max_bytes: int) -> dict[str, Rows]:
    """The rows of each sheet, by its title. `max_bytes` limits the unpacked size."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive, warnings.catch_warnings(action="ignore"):
            if sum(member.file_size for member in archive.infolist()) <= max_bytes:
                pairs = zip(_sheets(data, results=True), _sheets(data, results=False), strict=True)
                return {
                    shown.title: _rows(shown, typed, archive.read(shown._worksheet_path))
                    for shown, typed in pairs
                }
    except Exception as error:  # openpyxl has no error class of its own
        raise ValueError(f"it is a zip file but no sound .xlsx workbook ({error})") from None
    raise ValueError(f"it unpacks to over the limit of {max_bytes // 2**20} MiB; split it")


def _sheets(data: bytes, *, results: bool) -> list[Any]:
    """openpyxl gives either the formulas or their stored results, never both."""
    import openpyxl

    sheets = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=results).worksheets
    for sheet in sheets:
        # The stated extent is often wrong, and rows past it would be lost.
        sheet.reset_dimensions()
    return sheets


def _rows(shown: Any, typed: Any, xml: bytes) -> Rows:
    from openpyxl.utils import column_index_from_string

    both = zip(shown, typed, strict=True) if _FORMULA.search(xml) else ((x, x) for x in shown)
    rows = [list(map(_text, results, formulas)) for results, formulas in both]
    # A cell that is merged downwards is shown in each of its rows, but stored only in the first.
    # openpyxl lists merged cells only if it holds the whole workbook in memory.
    for letters, top, bottom in _MERGED.findall(xml):
        column, merged = (
            column_index_from_string(letters.decode()) - 1,
            rows[int(top) - 1 : int(bottom)],
        )
        if merged and column < len(merged[0]):
            for row in filter(any, merged[1:]):
                row.extend([""] * (column + 1 - len(row)))
                row[column] = merged[0][column]
    return rows


def _text(result: Any, formula: Any) -> str:
    # Programs that write a formula store no result, or 0. Only a spreadsheet computes it.
    if formula.data_type == "f" and result.data_type == "n" and not result.value:
        return UnsolvedFormula(getattr(formula.value, "text", formula.value))
    if type(result.value) in (int, float):
        is_grouped = abs(result.value) >= 1000 and _GROUPED_FORMAT.search(result.number_format)
        return (GroupedNumber if is_grouped else StoredNumber)(result.value)
    return "" if result.value is None else str(result.value)
