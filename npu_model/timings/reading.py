"""Checks the cells of a row as the builders of its program need them."""

import re
from typing import Any

from npu_model.arguments import one_of, whole_number
from npu_model.chips import Chip, get_chip

_TYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "hf32": "float32"}
_MOST_OF_A_SIZE = 2**40
# Where a table gives only a family and its cube cores, as in "A2-20".
_BY_CORES = {("A2", 20): "910B3", ("A2", 24): "910B2"}


def type_of(name: str) -> str:
    return _TYPES[one_of("the type", name, _TYPES)]


def sizes(name: str, values: Any, *, count: int | None = None) -> tuple[int, ...]:
    if not isinstance(values, list | tuple) or count not in (None, len(values)):
        raise ValueError(f"{name} must list {count or 'its'} sizes; got {values!r}")
    return tuple(
        whole_number(f"each size in {name}", x, least=1, most=_MOST_OF_A_SIZE) for x in values
    )


def chip_named(name: str) -> Chip:
    """A chip by its name, which may end in its number of cube cores. Never a file."""
    if not name:
        raise ValueError("the row names no chip; give one")
    if not re.fullmatch(r"[\w -]+", name):
        raise ValueError(f"the chip must be a name such as 910B3; got {name!r}")
    if match := re.fullmatch(r"(.+)-(\d\d)", name.strip().upper()):
        base, cores = match[1], int(match[2])
        return get_chip(_BY_CORES.get((base, cores), base), cube_cores=cores)
    return get_chip(name)
