"""Arrays, and files made from them without the code under test."""

import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from npu_model import dumps
from tests.datasets import ROOT

TORCH_FILES = ROOT / "tests" / "data" / "dumps"
BASE = np.arange(24).reshape(4, 6)


def same(actual, expected):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def unzipped(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def refused_in_little_memory(path, message, limit=2**23):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message) as caught:
            dumps.load_all(path)
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()
    assert str(path) in str(caught.value)
    assert len(str(caught.value)) < 600


def printed(array, desc=7, data_type=None):
    """A DumpTensor call's text: six decimals, and a line for each row."""

    def text(part):
        if part.ndim == 1:
            return f"[{','.join(f'{float(x):f}' for x in part)}]"
        return "[" + ",\n".join(map(text, part)) + "]"

    return (
        f"DumpTensor: desc={desc}, addr=0x40, data_type={data_type or array.dtype}, position=UB, "
        f"dump_size={array.size}\n{text(array)}\n"
    )


def head(core):
    return f"opType=MyOp, DumpHead: AIV-{core}, CoreType=AIV, block dim=8, magic=5aa5bccd\n"
