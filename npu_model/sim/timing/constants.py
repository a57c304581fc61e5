"""A chip's rates and delays as one vector, which the cost formulas index."""

import functools

import numpy as np

from npu_model.chips import Chip, chip_names, get_chip
from npu_model.ir.arrays import Floats

ZERO, ONE = 0, 1
# Sizes and counts shape a program and its traffic instead, and so have no derivative.
_TIMING_SUFFIXES = ("_cycles", "_per_cycle", "_per_s", "_us", "_mhz", "_share", "_factor")


@functools.cache
def places() -> dict[str, int]:
    """Where each timing constant of any family lies in the vector."""
    names = {constant.name for name in chip_names() for constant in get_chip(name).constants}
    timing = sorted(name for name in names if name.endswith(_TIMING_SUFFIXES))
    return {name: place for place, name in enumerate(timing, start=ONE + 1)}


def timing_names(chip: Chip) -> list[str]:
    return [name for name in places() if name in chip]


def vector_of(chip: Chip) -> Floats:
    """A constant that the chip lacks is 1. Nothing that the chip can run depends on it."""
    values = dict.fromkeys(places(), 1.0) | {name: chip[name] for name in timing_names(chip)}
    return np.array([0, 1, *values.values()], np.float64)
