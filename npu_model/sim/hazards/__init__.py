"""Finds what can go wrong in a program, from its addresses and flags alone."""

from npu_model.sim.hazards.checker import check
from npu_model.sim.hazards.findings import Findings, Hazard

__all__ = ["Findings", "Hazard", "check"]
