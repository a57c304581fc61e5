"""Slips in reading a dump, which make any kernel's right results look wrong."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from npu_model.compare.metrics import nrmse
from npu_model.diagnosis.exhibit import Exhibit
from npu_model.dumps.forms import Form, arrange, fits
from npu_model.guide import Values
from npu_model.kernel import named_outputs
from npu_model.numerics.conversions import NARROW_TYPES

# As nrmse: a wrong reading is this far off, and a right bfloat16 result this near.
_FAR, _NEAR = 0.1, 0.02
ALL_TYPES = {
    "fault": "all_types_misread",
    "explanation": "the inputs and the dump hold bfloat16 and are read as float16, or the reverse; "
    "give each one's type, as in --array NAME=FILE:bf16",
}


class Misreading(NamedTuple):
    """`undo(array)` reads the same bytes rightly, or gives None if the slip is ruled out."""

    description: str
    undo: Callable[[Values], Values | None]


def _other_type(x: Values) -> Values | None:
    others = [narrow for narrow in NARROW_TYPES if narrow != x.dtype]
    return x.view(others[0]) if len(others) == 1 else None


def _from_nz(x: Values) -> Values | None:
    if x.ndim < 2 or not fits(x.size, form := Form(shape=x.shape, layout="NZ"), x.itemsize):
        return None
    return arrange(x.ravel(), form)


def _transposed(x: Values) -> Values | None:
    return x.reshape(x.mT.shape).mT if x.ndim > 1 else None


MISREADINGS = {
    "dump_type_misread": Misreading(
        "the dump holds bfloat16 and is read as float16, or the reverse; give its type, as in "
        "--array NAME=FILE:bf16",
        _other_type,
    ),
    "dump_in_nz": Misreading(
        "the dump is in the NZ layout and is read as rows; read it as --array NAME=FILE:NZ",
        _from_nz,
    ),
    "dump_transposed": Misreading(
        "the dump has its last two axes swapped; transpose it, or store it as the reference does",
        _transposed,
    ),
}


def misreading_of(wrong: Sequence[Exhibit]) -> str | None:
    """The slip without which none of these arrays would be wrong."""

    def is_cured(exhibit: Exhibit, slip: Misreading) -> bool:
        stored = slip.undo(exhibit.stored)
        # Most readings are far off, which is quicker to see than that they are wrong.
        if stored is None or _distance(exhibit, stored, exhibit.reference) > _FAR:
            return False
        return not dataclasses.replace(exhibit, stored=stored).is_wrong

    cures = (n for n, slip in MISREADINGS.items() if all(is_cured(e, slip) for e in wrong))
    return next(cures, None)


def all_types_are_misread(wrong: Sequence[Exhibit]) -> bool:
    """Whether the outputs fit the inputs once both are read as the other 16-bit type."""
    runs = wrong[0].runs
    outputs = [e for e in wrong if e.name in runs.kernel.outputs]
    if not outputs or any(_distance(e, e.stored, e.reference) < _FAR for e in outputs):
        return False

    def reread(x: Any) -> Any:
        other = _other_type(np.asarray(x)) if hasattr(x, "dtype") else None
        return x if other is None else other

    inputs = {name: reread(x) for name, x in runs.guide.inputs.items()}
    if all(inputs[name] is x for name, x in runs.guide.inputs.items()):
        return False
    try:
        truth = named_outputs(runs.kernel, runs.kernel.definition(**inputs))
    except (TypeError, ValueError):
        return False  # the kernel does not take that type
    return all(_distance(e, reread(e.stored), truth[e.name]) < _NEAR for e in outputs)


def _distance(exhibit: Exhibit, values: Values, expected: Any) -> float:
    return nrmse(values[exhibit.judged], np.asarray(expected)[exhibit.judged])
