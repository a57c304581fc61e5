"""The modelled chips, as data."""

from npu_model.chips.catalog import chip_names, get_chip
from npu_model.chips.chip import Chip, Constant

__all__ = ["Chip", "Constant", "chip_names", "get_chip"]
