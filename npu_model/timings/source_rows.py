"""The program for a row that times AscendC source: the calls of one launch on tensors of zeros."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from npu_model.arguments import whole_number
from npu_model.ascendc import Launch, Source, empty
from npu_model.ascendc.operators.source import OperatorSource
from npu_model.chips import Chip
from npu_model.tile import Program
from npu_model.timings.measurement import Measurement, tensors_of, type_of, zeros

_STANDARD_ERROR = 2


def program_of(source: Source, row: Measurement, chip: Chip) -> Program:
    """`shape` gives the tensors by name, `params` the other arguments, and `cores` the blocks."""
    params = dict(row.params)
    macros = _macros(params.pop("define", {}))
    source = _variant(source, chip, tuple(macros.items()))
    if isinstance(source, OperatorSource) and source.layout:
        return _called(source, row, params).program
    if source.has_main and not (row.shape or params):
        return _only_launch(source).program
    if "input_types" in row.shape:
        tensors = [*tensors_of(row, "input"), *tensors_of(row, "output")]
        if len(tensors) != len(source.parameters):
            raise ValueError(
                f"the profile gives {len(tensors)} tensors, and the kernel takes "
                f"{', '.join(source.parameters)}; give those in a table of your own"
            )
        given = dict(zip(source.parameters, tensors, strict=True))
    else:
        given = {name: _tensor(name, value, row.dtype) for name, value in row.shape.items()}
    return source.launch(given | params, row.cores or 1, output=_STANDARD_ERROR).program


@functools.lru_cache(maxsize=8)
def _variant(source: Source, chip: Chip, macros: tuple[tuple[str, str], ...]) -> Source:
    """A source keeps what it has read and built, so rows share one."""
    return dataclasses.replace(source, chip=chip, define={**source.define, **dict(macros)})


def _called(source: OperatorSource, row: Measurement, attributes: Mapping[str, Any]) -> Launch:
    """An operator's own tiling function picks the tiling and the blocks."""
    inputs, outputs = (
        [each.name for each in side] for side in (source.op_def.inputs, source.op_def.outputs)
    )
    if "input_types" in row.shape:
        given: dict[str, Any] = {}
        for names, side in ((inputs, "input"), (outputs, "output")):
            if len(tensors := tensors_of(row, side)) != len(names):
                raise ValueError(
                    f"the profile gives {len(tensors)} {side}s, and the operator has "
                    f"{', '.join(names)}; give those in a table of your own"
                )
            given |= dict(zip(names, tensors, strict=True))
    else:
        given = {name: _tensor(name, value, row.dtype) for name, value in row.shape.items()}
    given = {name: x if name in inputs else empty(x.shape, x.dtype) for name, x in given.items()}
    return source.call(given, attributes, output=_STANDARD_ERROR)


def _macros(define: Any) -> dict[str, str]:
    """Whole numbers only, since any other text from a table would be compiled as code."""
    if not isinstance(define, Mapping) or not all(str(name).isidentifier() for name in define):
        raise ValueError(f"define must map names of macros to whole numbers; got {define!r}")
    return {name: str(whole_number(f"the macro {name}", x, least=0)) for name, x in define.items()}


def _only_launch(source: Source) -> Launch:
    ran = source.run(output=_STANDARD_ERROR)
    if len(ran.launches) != 1:
        raise ValueError(
            f"the main of {source.path.name} makes {len(ran.launches)} launches, and a row is "
            "one; give the kernel's arguments in shape and params"
        )
    return ran.launches[0]


def _tensor(name: str, value: Any, dtype: str) -> Any:
    """A list of sizes, which may start with a type of its own."""
    if isinstance(value, list) and value and isinstance(value[0], str):
        return zeros(name, value[1:], value[0])
    return zeros(name, value, type_of(dtype))
