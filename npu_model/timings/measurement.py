"""`Measurement`: one row of a table of timings, and checks of the fields that programs use."""

import dataclasses
import re
from typing import Any

import numpy as np

from npu_model.arguments import one_of, whole_number
from npu_model.chips import Chip, get_chip
from npu_model.isa.types import as_dtype

_TYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "hf32": "float32"}
_MAX_SIZE = 2**40
# Where a table gives only a family and its cube cores, as in "A2-20".
_BY_CORES = {("A2", 20): "910B3", ("A2", 24): "910B2"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurement:
    """One launch of a kernel, with its time if that is known.

    Attributes:
        id: The row's label or else its number, with "#2" and so on after a repeated label.
        source: Who measured it.
        chip: The chip as the table names it; "" if it does not.
        cores: Cores launched: cube cores for a matmul, else vector cores. None if not stated.
        op: The operation, such as "matmul", "softmax" or "add".
        kernel: The name of the kernel that ran it.
        dtype: "f16", "bf16", "f32", "hf32", or "" if not stated.
        out_dtype: The same, for the output.
        shape: `m`, `k`, `n` and perhaps a batch `b`; or `x` and perhaps `axis`; or `inputs`
            and `out`.
        params: What is known of the layout and the tiling.
        time_us: The measured time; None if there is none.
        pipes_us: The busy time of each measured pipe.
        flaw: Why the row cannot be read or modelled; "" if it can.
        l2: "in_model" if it was timed inside a running model, "warm" in a loop on the same
            buffers, and "cold" or "flushed" if L2 held none of its inputs.
    """

    id: str = ""
    source: str = ""
    chip: str = ""
    cores: int | None = None
    op: str = ""
    kernel: str = ""
    dtype: str = ""
    out_dtype: str = ""
    shape: dict[str, Any] = dataclasses.field(default_factory=dict)
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    time_us: float | None = None
    pipes_us: dict[str, float] = dataclasses.field(default_factory=dict)
    flaw: str = ""
    l2: str = ""


def type_of(name: str) -> str:
    return _TYPES[one_of("the type", name, _TYPES)]


def sizes(name: str, values: Any, *, count: int | None = None) -> tuple[int, ...]:
    if not isinstance(values, list | tuple) or count not in (None, len(values)):
        raise ValueError(f"{name} must list {count or 'its'} sizes; got {values!r}")
    return tuple(whole_number(f"each size in {name}", x, least=1, most=_MAX_SIZE) for x in values)


def zeros(name: str, shape: Any, dtype: str) -> Any:
    """An array that takes no memory."""
    return np.broadcast_to(np.zeros((), as_dtype(_TYPES.get(dtype, dtype))), sizes(name, shape))


def tensors_of(row: Measurement, side: str) -> list[Any]:
    """The inputs or the outputs of a profiled operator that has no program here, as zeros."""
    pairs = zip(row.shape.get(f"{side}s", ()), row.shape.get(f"{side}_types", ()), strict=True)
    return [zeros(f"each {side}", shape, dtype) for shape, dtype in pairs]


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


def with_vector_only_cores(chip: Chip) -> Chip:
    """Counts in the cores of a 310P that have no cube, on which some operators also run."""
    if "vector_only_cores" not in chip:
        return chip
    cores = max(chip.vector_cores, chip.cube_cores + chip["vector_only_cores"])
    return get_chip(chip, vector_cores=cores)
