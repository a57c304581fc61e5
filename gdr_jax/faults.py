"""Known wrong versions of the kernel and of calls to it, for recognising a bad dump.

Example:
    >>> FAULTS["scratch_overflow"].stage
    'T'
"""

from collections.abc import Mapping
from typing import Any

from jax import Array

from gdr_jax.exact import run_stages
from gdr_jax.exact.mistakes import MISTAKES
from gdr_jax.tiling import Tiling
from npu_model.kernel.faults import fault_table
from npu_model.numerics import EXACT, Arithmetic


def _wrong_outputs(
    name: str,
    inputs: Mapping[str, Any],
    *,
    tiling: Tiling | None = None,
    arithmetic: Arithmetic = EXACT,
) -> dict[str, Array]:
    names = ("out", "final_state")
    return run_stages(**inputs, tiling=tiling, arithmetic=arithmetic, names=names, fault=name)


FAULTS = fault_table(MISTAKES, _wrong_outputs)
