"""The cases recorded from the vendor's code."""

import functools
import json

import ml_dtypes
import numpy as np

from npu_model import get_chip
from tests.datasets import load_arrays, read_text

TYPES = {
    "f32": ("float32", None),
    "f16": ("float16", None),
    "bf16": ("bfloat16", None),
    "f16_f32": ("float16", "float32"),
}


@functools.cache
def recorded(name, full=False):
    return json.loads(read_text(f"softmax/{name}.json", full=full))


@functools.cache
def archive(name, full=False):
    return load_arrays(f"softmax/{name}", full=full)


def chip_of(case):
    return get_chip("950PR", ub_bytes=case["ub"], vector_cores=case["cores"])


def arrays_of(case, full=False):
    """x, y and the denominator of one of `softmax_cases`."""
    stored = (archive(case["file"], full)[f"{case['id']}_{name}"] for name in ("x", "y", "sum"))
    return [x.view(ml_dtypes.bfloat16) if x.dtype == np.uint16 else x for x in stored]
