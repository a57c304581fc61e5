"""Refuses a call that is too large to run, before any memory is spent on it.

Small inputs can have huge results, as an outer product does, so the results are counted too.
"""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from npu_model.kernel.operands import MAX_VALUES, check_size

# A little under what diagnose was measured to take for each value of a dump.
_BYTES_PER_DUMPED_VALUE = 180
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class ValueCounts(NamedTuple):
    """How many values a run of a reference makes.

    Attributes:
        results: The outputs and the final states, with any padding that the reference adds.
        stages: The intermediates and the results, if all of them are kept.
    """

    results: int = 0
    stages: int = 0


def check_results(counts: ValueCounts) -> None:
    if counts.results > MAX_VALUES:
        raise ValueError(
            f"the outputs and states may hold at most {MAX_VALUES:,} values; these sizes give "
            f"{counts.results:,}: use fewer rows or sequences. A kernel's time alone can be had "
            "from estimate, which needs no values"
        )


def check_dump(values: int) -> None:
    check_size("observed", values)
    check_memory(f"judging {values:,} dumped values", _BYTES_PER_DUMPED_VALUE * values)


def check_memory(what: str, size_bytes: int) -> None:
    """Without this, the system would kill the process after minutes, with no message."""
    if size_bytes > (allowed := allowed_bytes()):
        raise ValueError(
            f"{what} needs about {size_bytes / 2**30:,.1f} GiB of memory, and this process may use "
            f"{allowed / 2**30:,.1f} GiB: use a part of the data, or allow more memory"
        )


def allowed_bytes() -> float:
    """The least of the machine's memory, its container's limit and this process's own limits."""
    limits = [float("inf")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_bytes()))
    # Windows has neither of these.
    with contextlib.suppress(ImportError):
        import resource

        limits += [resource.getrlimit(x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limit for limit in limits if limit > 0)
