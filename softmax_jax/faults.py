"""Known wrong versions of the kernel and of calls to it, for recognising a bad dump.

Example:
    >>> FAULTS["last_bin_dropped"].stage
    'bin_sums'
"""

import functools
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from jax import Array

from npu_model.faults import Fault
from npu_model.numerics import EXACT, Arithmetic
from softmax_jax.mistakes import MISTAKES
from softmax_jax.reference import run_stages
from softmax_jax.tiling import Tiling


def _wrong_outputs(
    name: str,
    inputs: Mapping[str, Any],
    *,
    tiling: Tiling | None = None,
    arithmetic: Arithmetic = EXACT,
) -> dict[str, Array]:
    return run_stages(**inputs, tiling=tiling, arithmetic=arithmetic, names=["y"], fault=name)


FAULTS: Mapping[str, Fault] = MappingProxyType(
    {
        name: Fault(name, description, stage, functools.partial(_wrong_outputs, name))
        for name, (stage, description, _) in MISTAKES.items()
    }
)
