"""The kernel's steps for one chunk of one head, each with the kernel's order of roundings.

Every stage is differentiable and maps over any leading axes. C is the chunk's length.
Where the kernel has two forms of a step, `on_cube` or `method` picks one.
"""

from gdr_jax.stages.coefficients import decay_matrix, prefix_sum
from gdr_jax.stages.inverse import block_inverse, row_inverse
from gdr_jax.stages.products import hi_lo_split
from gdr_jax.stages.updates import chunk_output, corrected_keys, new_values, next_state, scores
from npu_model.numerics.series import taylor_exp

__all__ = [
    "block_inverse",
    "chunk_output",
    "corrected_keys",
    "decay_matrix",
    "hi_lo_split",
    "new_values",
    "next_state",
    "prefix_sum",
    "row_inverse",
    "scores",
    "taylor_exp",
]
