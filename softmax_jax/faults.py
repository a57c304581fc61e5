"""Known wrong versions of the kernel and of calls to it, for recognising a bad dump.

Example:
    >>> FAULTS["last_bin_dropped"].stage
    'bin_sums'
"""

from collections.abc import Mapping
from typing import Any

from jax import Array

from npu_model.kernel.faults import fault_table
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


FAULTS = fault_table(MISTAKES, _wrong_outputs)
