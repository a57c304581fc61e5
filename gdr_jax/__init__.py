"""The gated delta rule: fast for training, and exact as the Ascend 310P kernel computes it."""

from gdr_jax import stages
from gdr_jax.exact import reference
from gdr_jax.fast import chunk_gated_delta_rule, recurrent_gated_delta_rule
from gdr_jax.kernel import KERNEL
from gdr_jax.program import build_program
from gdr_jax.tiling import Problem, Tiling, default_tiling
from gdr_jax.variant import Variant

__all__ = [
    "KERNEL",
    "Problem",
    "Tiling",
    "Variant",
    "build_program",
    "chunk_gated_delta_rule",
    "default_tiling",
    "recurrent_gated_delta_rule",
    "reference",
    "stages",
]
