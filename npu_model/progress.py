"""A progress bar that appears only on a terminal, and only once the work has proved slow."""

import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

QUIET_SECONDS = 1.0


def track(items: Collection[T], description: str) -> Iterator[T]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    progress = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task, begun = progress.add_task(description, total=len(items)), time.monotonic()
    try:
        for item in items:
            if time.monotonic() - begun >= QUIET_SECONDS:
                progress.start()
            yield item
            progress.advance(task)
    finally:
        if progress.live.is_started:
            progress.stop()
