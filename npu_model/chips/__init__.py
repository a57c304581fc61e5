"""The modelled chips, as data."""

from npu_model.chips.catalog import chip_names
from npu_model.chips.chip import Chip, Constant
from npu_model.chips.files import get_chip

__all__ = ["Chip", "Constant", "chip_names", "get_chip"]
