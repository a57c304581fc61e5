"""Precision studies: emulation, intermediates, budgets and sweeps. `plots` loads matplotlib."""

from npu_model.precision.budget import ErrorBudget, error_budget, rounding_sites
from npu_model.precision.emulation import emulate
from npu_model.precision.stages import intermediates, stage_errors
from npu_model.precision.sweeps import Sweep, sweep

__all__ = [
    "ErrorBudget",
    "Sweep",
    "emulate",
    "error_budget",
    "intermediates",
    "rounding_sites",
    "stage_errors",
    "sweep",
]
