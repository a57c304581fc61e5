from rich.cells import cell_len

COLUMNS, LINES = 100, 40


def assert_fits(text):
    """A line that is too wide counts as the lines that a terminal breaks it into."""
    widths = [cell_len(line) for line in text.splitlines()]
    assert sum(max(1, -(-each // COLUMNS)) for each in widths) <= LINES, text
    tables = [line for line in text.splitlines() if line.startswith("  ")]
    assert max(map(cell_len, tables), default=0) <= COLUMNS, text
