"""Finds test data: the full set beside the checkout, else the selection in tests/data."""

import gzip
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = (ROOT.parent / "shared" / "data", ROOT / "tests" / "data")


def data_path(name):
    """The file `name`, or its gzipped copy. Skips the test when neither is there."""
    for folder in FOLDERS:
        for path in (folder / name, folder / f"{name}.gz"):
            if path.exists():
                return path
    pytest.skip(f"{name} is in the full data set only")


def load_arrays(name):
    with np.load(data_path(name)) as archive:
        return dict(archive)


def read_text(name):
    path = data_path(name)
    data = path.read_bytes()
    return (gzip.decompress(data) if path.suffix == ".gz" else data).decode()
