"""Every row of the instruction table, gathered from the modules of its families."""

import importlib
import pkgutil

from npu_model import isa
from npu_model.isa.instruction import Instruction

_FAMILIES = [
    importlib.import_module(f"{isa.__name__}.{module.name}")
    for module in pkgutil.iter_modules(isa.__path__)
    if module.name != "table"
]
# By the name under which the code knows each.
ROWS = {
    name: row
    for family in _FAMILIES
    for name, row in vars(family).items()
    if isinstance(row, Instruction)
}
