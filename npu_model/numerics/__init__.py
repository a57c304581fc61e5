"""A chip's arithmetic as a value, with operations that keep their bits under XLA."""

from npu_model.numerics.arithmetic import EXACT, FLOAT32, FLOAT64, Arithmetic
from npu_model.numerics.backend import SelfCheck, self_check
from npu_model.numerics.rounding import Rounding, round_to_format
from npu_model.numerics.sites import change_sites

__all__ = [
    "EXACT",
    "FLOAT32",
    "FLOAT64",
    "Arithmetic",
    "Rounding",
    "SelfCheck",
    "change_sites",
    "round_to_format",
    "self_check",
]
