"""Matmul as Ascend's kernels compute it: Stream-K schedules, K splits and a fused LeakyReLU."""

from streamk_jax.definition import FusedProblem, Problem
from streamk_jax.diagnosis.cases import random_inputs
from streamk_jax.exact import dot_general, matmul, matmul_leaky_relu
from streamk_jax.kernel import FUSED_KERNEL, KERNEL
from streamk_jax.program import build_program
from streamk_jax.tiling.host import default_tiling, host_tiling
from streamk_jax.tiling.schedulers import Item
from streamk_jax.tiling.schedules import Schedule, schedule
from streamk_jax.tiling.tiles import SCHEDULERS, Tiling

__all__ = [
    "FUSED_KERNEL",
    "KERNEL",
    "SCHEDULERS",
    "FusedProblem",
    "Item",
    "Problem",
    "Schedule",
    "Tiling",
    "build_program",
    "default_tiling",
    "dot_general",
    "host_tiling",
    "matmul",
    "matmul_leaky_relu",
    "random_inputs",
    "schedule",
]
