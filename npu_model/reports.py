"""The text and notebook forms that all reports share."""

import abc
import dataclasses
import html
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len

# The screen that a command's default output should fit.
SCREEN_COLUMNS, SCREEN_LINES = 100, 40

_ITEMS_SHOWN = 8
_NARROWEST_WRAP = 30
# A user's label may hold control characters, which would move the cursor or break a row.
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0))}


class Section(NamedTuple):
    """A paragraph, or the title of a table. A table with no rows is left out.

    With `wraps`, the table's last column is broken into lines that fit the screen.
    """

    text: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    wraps: bool = False


class Report(abc.ABC):
    """A result that prints as tables and converts to plain data."""

    @abc.abstractmethod
    def sections(self) -> list[Section]: ...

    @abc.abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    def __repr__(self) -> str:
        return render(self.sections())

    def _repr_html_(self) -> str:
        return render_html(self.sections())


def render(sections: Iterable[Section]) -> str:
    return "\n\n".join(
        "\n".join([section.text, *_table_lines(section)])
        for section in sections
        if section.rows or not section.header
    )


def wrapped(*paragraphs: str, indent: str = "", columns: int = SCREEN_COLUMNS) -> str:
    """The paragraphs, each broken at spaces into lines that fit. Empty ones are left out."""
    return "\n".join(
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(
            paragraph.replace("\n", " ").translate(_ESCAPES),
            columns,
            subsequent_indent=indent,
            break_on_hyphens=False,
            break_long_words=False,
        )
    )


def first_rows(rows: Sequence[Sequence[str]], most: int | None) -> Sequence[Sequence[str]]:
    """At most `most` rows of a table. If some are cut, the last row says how many."""
    if most is None or len(rows) <= most:
        return rows
    rest = f"({len(rows) - most + 1:,} more)"
    return [*rows[: most - 1], (rest, *[""] * (len(rows[0]) - 1))]


def first_items(lines: Sequence[str], most: int | None) -> Sequence[str]:
    """The same for the items of a list."""
    if most is None or len(lines) <= most:
        return lines
    return [*lines[: most - 1], f"- and {len(lines) - most + 1:,} more"]


def columns_of(text: str) -> int:
    """The width of its longest line on a terminal, where a Chinese character takes two columns."""
    return max(map(cell_len, text.splitlines()), default=0)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def render_html(sections: Iterable[Section]) -> str:
    """The same for a notebook. Names in a report may be a user's, so all text stays text."""
    parts = []
    for section in sections:
        if section.rows or not section.header:
            parts.append(f'<p style="white-space: pre-wrap">{html.escape(section.text)}</p>')
        if section.rows:
            sides = ["right" if _is_numeric(x) else "left" for x in zip(*section.rows, strict=True)]
            head = _html_row("th", section.header, sides)
            body = "".join(_html_row("td", row, sides) for row in section.rows)
            parts.append(f"<table><thead>{head}</thead><tbody>{body}</tbody></table>")
    # MathJax would otherwise typeset what stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _html_row(tag: str, cells: Sequence[str], sides: Sequence[str]) -> str:
    pairs = zip(cells, sides, strict=True)
    row = (f'<{tag} style="text-align: {side}">{html.escape(x)}</{tag}>' for x, side in pairs)
    return f"<tr>{''.join(row)}</tr>"


def _is_numeric(cells: Sequence[str]) -> bool:
    return all(cell[:1].isdigit() or cell in ("-", "nan", "inf") for cell in cells if cell)


def size_text(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024 or unit == "GiB":
            break
        size_bytes /= 1024
    return f"{size_bytes:,.0f} B" if unit == "B" else f"{size_bytes:,.1f} {unit}"


def _table_lines(section: Section) -> list[str]:
    """Columns of numbers go to the right, the rest to the left."""
    rows = [section.header, *section.rows] if section.header else []
    table = [[cell.translate(_ESCAPES) for cell in row] for row in rows]
    columns = list(zip(*table, strict=True))
    widths = [max(map(columns_of, cells)) for cells in columns]
    to_right = [_is_numeric(cells[1:]) for cells in columns]
    before_last = 2 + sum(width + 2 for width in widths[:-1])
    lines = []
    for row in table:
        *cells, last = map(_padded, row, widths, to_right)
        if section.wraps:
            room = max(SCREEN_COLUMNS - before_last, _NARROWEST_WRAP)
            last = wrapped(row[-1], columns=room).replace("\n", "\n" + " " * before_last)
        lines.append(f"  {'  '.join([*cells, last])}".rstrip())
    return lines


def _padded(cell: str, width: int, to_right: bool) -> str:
    spaces = " " * (width - cell_len(cell))
    return spaces + cell if to_right else cell + spaces


def as_plain(record: Any) -> Any:
    """A dataclass as a dict; anything else as it is."""
    return vars(record).copy() if dataclasses.is_dataclass(record) else record


def fields_text(record: Any) -> str:
    """A problem, a tiling or a dict as the KEY=VALUE pairs that the command line takes."""
    if not isinstance(fields := as_plain(record), dict):
        return "none" if record is None else str(record)

    def text(value: Any) -> str:
        if not isinstance(value, tuple):
            return str(value)
        more = f",... ({len(value)} in all)" if len(value) > _ITEMS_SHOWN else ""
        return ",".join(map(str, value[:_ITEMS_SHOWN])) + more

    return " ".join(f"{name}={text(value)}" for name, value in fields.items())


def job_text(name: str, problem: Any, *tilings: Any) -> str:
    """The lines that say what a report is about."""
    lines = dict.fromkeys(f"Tiling: {fields_text(tiling)}" for tiling in tilings)
    return wrapped(f"{name}: {fields_text(problem)}", *lines, indent="  ")
