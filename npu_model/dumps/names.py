"""Sorts, filters and lists the names of files and arrays."""

import re
from collections.abc import Collection
from pathlib import Path

_SHOWN = 12


def natural_order(text: str) -> list[tuple[str, int]]:
    """A sort key that puts 2 before 10."""
    return [(word, int(digits or -1)) for word, digits in re.findall(r"(\D*)(\d{0,18})", text)]


def is_hidden(name: str) -> bool:
    """macOS adds a "._" twin for each file that it zips or copies."""
    return Path(name).name.startswith(".")


def listing(names: Collection[str]) -> str:
    more = f", ... ({len(names)} in all)" if len(names) > _SHOWN else ""
    return ", ".join(list(names)[:_SHOWN]) + more
