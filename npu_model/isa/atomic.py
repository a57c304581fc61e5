"""The atomic mode, in which a copy into GM is combined with what is there."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from npu_model.isa.instruction import (
    UPDATE,
    Context,
    FixedCost,
    Instruction,
    Meaning,
    Mode,
    everywhere,
    is_float,
)
from npu_model.isa.types import FAMILIES

ATOMIC = Mode("atomic mode", "set_atomic_none", harmful=True, reset_by_init=FAMILIES)
ATOMIC_TYPES = everywhere("int8 int16 float16 bfloat16 int32 float32") | {
    "310P": "int16 float16 float32"
}


def setter(name: str, mode: Mode | None, *families: str) -> Instruction:
    """A call by which the scalar unit writes one of its core's registers."""
    types = dict.fromkeys(families, "")
    return Instruction(name, "S", FixedCost("issue_cycles"), types=types, mode=mode)


SET_ATOMIC_ADD = setter("set_atomic_add", ATOMIC, *ATOMIC_TYPES)
SET_ATOMIC_MAX = setter("set_atomic_max", ATOMIC, "A2", "950")
SET_ATOMIC_MIN = setter("set_atomic_min", ATOMIC, "A2", "950")
SET_ATOMIC_NONE = setter("set_atomic_none", ATOMIC, *ATOMIC_TYPES)


@dataclasses.dataclass(frozen=True)
class _Combined:
    """A meaning that joins another's result to the old value. Equal ones share their code."""

    copy: Meaning

    def __call__(self, x: Context, old: Array, *sources: Array) -> Array:
        new, how = x.stored(self.copy(x, *sources)), x.attributes["atomic"]
        if how == "add":
            return x.arithmetic.add(old, new) if is_float(old) else old + new
        if is_float(old):
            old, new = x.arithmetic.widen(old), x.arithmetic.widen(new)
        return jnp.maximum(old, new) if how == "max" else jnp.minimum(old, new)


def atomic_form(row: Instruction) -> Instruction:
    """The same copy with its destination in GM updated, for the types that have atomics."""
    assert row.meaning is not None
    dst, *sources = row.parameters
    types: Mapping[str, str] = {
        family: " ".join(
            t for t in listed.split() if t.split("/")[0] in ATOMIC_TYPES[family].split()
        )
        for family, listed in row.types.items()
    }
    return dataclasses.replace(
        row,
        parameters=(dst._replace(role=UPDATE, memories=("GM",)), *sources),
        types=types,
        meaning=_Combined(row.meaning),
        attributes={**row.attributes, "atomic": ("add", "max", "min")},
    )
