"""The programs for rows that time a user's own kernels.

A table never makes code run. A row gets a program only if its `op` names one of the kernels that
the caller has passed in.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from npu_model.arguments import one_of
from npu_model.ascendc import Source
from npu_model.chips import Chip
from npu_model.kernel import MAX_TILINGS, Kernel, as_kernel, version_of
from npu_model.tile import Program
from npu_model.timings.measurement import Measurement, tensors_of, type_of
from npu_model.timings.source_rows import program_of

Kernels = Mapping[str, Kernel | Source]
Build = Callable[[Measurement, Chip], Program]


def builders_of(kernels: Kernels | None) -> dict[str, Build]:
    """For each `op`, in lower case as in a row, what builds its program."""
    if not isinstance(kernels, Mapping | None):
        raise TypeError(f"kernels must map ops to kernels; got a {type(kernels).__name__}")
    return {
        str(op).lower(): functools.partial(program_of, kernel)
        if isinstance(kernel, Source)
        else functools.partial(_of_kernel, as_kernel(kernel))
        for op, kernel in (kernels or {}).items()
    }


def _of_kernel(kernel: Kernel, row: Measurement, chip: Chip) -> Program:
    """`shape` and `dtype` set the problem's fields; `params` and `cores` set the tiling's."""
    problem, params = _problem(kernel, row), dict(row.params)
    options = version_of(kernel, params.pop("variant", None)).program
    known = list(itertools.islice(kernel.tilings(problem, chip), MAX_TILINGS if params else 1))
    # Other fields suit a template or a scheduler best if they come from a tiling that has it.
    kinds = {name: value for name, value in params.items() if isinstance(value, str)}
    alike = (x for x in known if all(getattr(x, k, None) == v for k, v in kinds.items()))
    tiling = next(alike, known[0])
    if row.cores and hasattr(tiling, "cores"):
        params.setdefault("cores", row.cores)
    tiling = _changed(f"params of {kernel.name}", tiling, params)
    return kernel.build_program(problem, chip=chip, tiling=tiling, **options)


def _problem(kernel: Kernel, row: Measurement) -> Any:
    if not kernel.cases:
        raise ValueError(f"{kernel.name} needs a case, whose sizes a row changes")
    inputs = next(iter(kernel.cases.values()))()
    if "input_types" in row.shape:
        arrays = [name for name, x in inputs.items() if np.ndim(x)]
        if len(given := tensors_of(row, "input")) != len(arrays):
            raise ValueError(
                f"it has {len(given)} inputs and {kernel.name} takes {', '.join(arrays)}"
            )
        return kernel.problem_of(inputs | dict(zip(arrays, given, strict=True)))
    problem = kernel.problem_of(inputs)
    changes = {
        field: value
        for name, value in row.shape.items()
        for field in kernel.size_aliases.get(name, (name,))
    }
    for name, value in (("dtype", row.dtype), ("out_dtype", row.out_dtype)):
        if value and hasattr(problem, name):
            changes.setdefault(name, type_of(value))
    return _changed(f"shape of {kernel.name}", problem, changes)


def _changed(what: str, record: Any, changes: Mapping[str, Any]) -> Any:
    if not changes:
        return record
    if not dataclasses.is_dataclass(record) or isinstance(record, type):
        raise ValueError(f"the {what} can set nothing; got {', '.join(changes)}")
    fields, values = {name.lower(): name for name in vars(record)}, {}
    for key, value in changes.items():
        name = fields[one_of(f"each key in the {what}", key.lower(), fields)]
        if isinstance(getattr(record, name), tuple):
            value = tuple(value) if isinstance(value, list | tuple) else (value,)
        elif type(getattr(record, name)) is int and type(value) is not int:
            raise TypeError(f"{name} in the {what} must be a whole number; got {value!r}")
        values[name] = value
    return dataclasses.replace(record, **values)
