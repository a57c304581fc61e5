"""A progress bar that appears only on a terminal, and only once the work has proved slow."""

import contextlib
import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

QUIET_SECONDS = 1.0


@contextlib.contextmanager
def progress_bar(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Gives a function that reports more work done."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    progress = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task, begun = progress.add_task(description, total=total), time.monotonic()

    def advance(amount: float) -> None:
        progress.advance(task, amount)
        if time.monotonic() - begun >= QUIET_SECONDS:
            progress.start()

    try:
        yield advance
    finally:
        if progress.live.is_started:
            progress.stop()


def track(items: Collection[T], description: str) -> Iterator[T]:
    with progress_bar(description, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
