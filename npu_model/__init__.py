"""A model of Ascend NPUs that runs, times and checks tile programs. No chip is needed.

Names are imported on first use, so that importing the package does not load jax.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npu_model import compare, dumps, tile
    from npu_model.chips import Chip, get_chip
    from npu_model.kernel import Kernel
    from npu_model.numerics import EXACT, FLOAT32, FLOAT64, Arithmetic, self_check
    from npu_model.precision import intermediates
    from npu_model.replaying import Replay, replay
    from npu_model.sim.estimate import Estimate, estimate
    from npu_model.sim.executor import execute
    from npu_model.sim.hazards import Hazard, check
    from npu_model.tile import Program

_MODULES = {
    "chips": ("Chip", "get_chip"),
    "kernel": ("Kernel",),
    "numerics": ("EXACT", "FLOAT32", "FLOAT64", "Arithmetic", "self_check"),
    "precision": ("intermediates",),
    "replaying": ("Replay", "replay"),
    "sim.estimate": ("Estimate", "estimate"),
    "sim.executor": ("execute",),
    "sim.hazards": ("Hazard", "check"),
    "tile": ("Program",),
}

__all__ = [
    "EXACT",
    "FLOAT32",
    "FLOAT64",
    "Arithmetic",
    "Chip",
    "Estimate",
    "Hazard",
    "Kernel",
    "Program",
    "Replay",
    "check",
    "compare",
    "dumps",
    "estimate",
    "execute",
    "get_chip",
    "intermediates",
    "replay",
    "self_check",
    "tile",
]


def __getattr__(name: str) -> Any:
    if name in ("compare", "dumps", "tile"):
        return importlib.import_module(f"npu_model.{name}")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"npu_model.{module}"), name)
    raise AttributeError(f"module 'npu_model' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
