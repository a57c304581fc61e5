"""The gated delta rule: fast for training, and exact as the Ascend 310P kernel computes it."""

import importlib
from typing import TYPE_CHECKING, Any

from gdr_jax import stages
from gdr_jax.definition import Problem
from gdr_jax.diagnosis.cases import random_inputs
from gdr_jax.exact import reference
from gdr_jax.exact.plan import Variant
from gdr_jax.fast import (
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
    recurrent_gated_delta_rule,
)
from gdr_jax.kernel import KERNEL
from gdr_jax.program import build_program
from gdr_jax.tiling.host import default_tiling
from gdr_jax.tiling.tiles import Tiling

if TYPE_CHECKING:
    from gdr_jax import nnx as nnx

__all__ = [
    "KERNEL",
    "Problem",
    "Tiling",
    "Variant",
    "build_program",
    "chunk_gated_delta_rule",
    "default_tiling",
    "fused_recurrent_gated_delta_rule",
    "random_inputs",
    "recurrent_gated_delta_rule",
    "reference",
    "stages",
]


def __getattr__(name: str) -> Any:
    # On first use, so that only the layer's users wait for flax.
    if name == "nnx":
        return importlib.import_module("gdr_jax.nnx")
    raise AttributeError(f"module 'gdr_jax' has no attribute {name!r}")
