"""Softmax as the Ascend 950's SoftmaxV2 computes it."""

from softmax_jax.tiling import Problem, Tiling, default_tiling

__all__ = ["Problem", "Tiling", "default_tiling"]
