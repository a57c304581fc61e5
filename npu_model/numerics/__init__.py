"""A chip's arithmetic as a value, with operations that keep their bits under XLA."""

from npu_model.numerics.arithmetic import EXACT, FLOAT32, FLOAT64, Arithmetic
from npu_model.numerics.backend import SelfCheck, self_check

__all__ = ["EXACT", "FLOAT32", "FLOAT64", "Arithmetic", "SelfCheck", "self_check"]
