"""Softmax as the Ascend 950's SoftmaxV2 computes it, down to the order of each sum."""

from softmax_jax import trees
from softmax_jax.definition import Problem
from softmax_jax.diagnosis.cases import random_inputs
from softmax_jax.exact import softmax
from softmax_jax.kernel import KERNEL
from softmax_jax.program import build_program
from softmax_jax.tiling.host import default_tiling
from softmax_jax.tiling.tiles import Tiling
from softmax_jax.trees import bin_fold_sum

__all__ = [
    "KERNEL",
    "Problem",
    "Tiling",
    "bin_fold_sum",
    "build_program",
    "default_tiling",
    "random_inputs",
    "softmax",
    "trees",
]
