"""The text form that all reports share."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Section(NamedTuple):
    """A paragraph, or the title of a table. A table with no rows is left out."""

    text: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()


class Report(abc.ABC):
    """A result that prints as tables and converts to plain data."""

    @abc.abstractmethod
    def sections(self) -> list[Section]: ...

    @abc.abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    def __repr__(self) -> str:
        return render(self.sections())


def render(sections: Iterable[Section]) -> str:
    return "\n\n".join(
        "\n".join([section.text, *_table_lines(section)])
        for section in sections
        if section.rows or not section.header
    )


def size_text(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024 or unit == "GiB":
            break
        size_bytes /= 1024
    return f"{size_bytes:,.0f} B" if unit == "B" else f"{size_bytes:,.1f} {unit}"


def _table_lines(section: Section) -> list[str]:
    """Columns of numbers go to the right, the rest to the left."""
    columns = []
    for cells in zip(section.header, *section.rows, strict=True):
        numeric = all(cell[:1].isdigit() or cell in ("-", "nan", "inf") for cell in cells[1:])
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    return [f"  {'  '.join(row)}".rstrip() for row in zip(*columns, strict=True)]
