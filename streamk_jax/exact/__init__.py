"""Both kernels' algorithms on arrays, with every rounding where the kernel has it."""

from streamk_jax.exact.api import matmul, matmul_leaky_relu
from streamk_jax.exact.general import ROUTE, dot_general
from streamk_jax.exact.stages import FUSED_STAGES, STAGES

__all__ = ["FUSED_STAGES", "ROUTE", "STAGES", "dot_general", "matmul", "matmul_leaky_relu"]
