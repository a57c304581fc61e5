import functools
from pathlib import Path

import numpy as np

from npu_model import ascendc

KERNELS = Path(__file__).parent / "kernels"
ROWS = np.arange(1, 1 + 64 * 64, dtype=np.float32).reshape(64, 64)


@functools.cache
def kernel(entry, chip="910B3"):
    return ascendc.load(KERNELS / "kernels.cpp", entry, chip=chip)


def floats(*shape):
    return ascendc.empty(shape, "float32")


def line(comment, file="kernels.cpp"):
    lines = (KERNELS / file).read_text().splitlines()
    (number,) = (n for n, text in enumerate(lines, start=1) if text.endswith(f"// {comment}"))
    return f"{file}:{number}"
