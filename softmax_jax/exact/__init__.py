"""The 950 kernel's algorithm on arrays, with every sum in its order."""

from softmax_jax.exact.api import softmax
from softmax_jax.exact.stages import STAGES

__all__ = ["STAGES", "softmax"]
