"""Finds test data.

Default tests read only tests/data, so they give the same result everywhere. A slow test may also
read the full data set in `../shared/data`, and is skipped where that is absent.
"""

import gzip
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
DATA, FULL_DATA = ROOT / "tests" / "data", ROOT.parent / "shared" / "data"

in_slow_test = ContextVar("in_slow_test", default=False)


def data_path(name, *, full=False):
    """The file `name` or its gzipped copy in tests/data, or else in the full data set.

    `full` goes straight to the full data set, for a file of which tests/data holds only a part.
    """
    for path in () if full else (DATA / name, DATA / f"{name}.gz"):
        if path.exists():
            return path
    if not in_slow_test.get():
        pytest.fail(f"only a slow test may read {name} from the full data set")
    if not (FULL_DATA / name).exists():
        pytest.skip(f"{name} is in the full data set, and {FULL_DATA} does not have it")
    return FULL_DATA / name


def load_arrays(name, *, full=False):
    with np.load(data_path(name, full=full)) as archive:
        return dict(archive)


def read_text(name, *, full=False):
    path = data_path(name, full=full)
    data = path.read_bytes()
    return (gzip.decompress(data) if path.suffix == ".gz" else data).decode()
