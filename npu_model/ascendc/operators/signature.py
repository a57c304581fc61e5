"""The types and formats of a launch's tensors, and the macros that show them to its kernel."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from npu_model.ascendc.operators import lists
from npu_model.ascendc.operators.op_def import Operand
from npu_model.ascendc.operators.template_keys import FIRST_INPUT, FIRST_OUTPUT
from npu_model.ascendc.operators.type_codes import DATA_TYPES, codes, type_with_code


class TensorType(NamedTuple):
    """`number` is as in ASCENDC_TPL_INPUT and ASCENDC_TPL_OUTPUT, where that is known."""

    name: str
    number: int | None
    type_code: int
    format_code: int


Signature = Sequence[TensorType]


def _number(place: int, inputs: int) -> int:
    return FIRST_INPUT + place if place < inputs else FIRST_OUTPUT + place - inputs


def of_operands(operands: Sequence[Operand], inputs: int) -> Signature:
    return [
        TensorType(each.parameter.name, _number(place, inputs), each.type_code, each.format_code)
        for place, each in enumerate(operands)
    ]


def of_arguments(arguments: Mapping[str, Any], inputs: list[str], outputs: list[str]) -> Signature:
    """By the arrays' own types, under the kernel's names for them and then under the OpDef's."""
    own, declared, names = [], [], inputs + outputs
    for place, (name, value) in enumerate(arguments.items()):
        first = value[0] if lists.is_list(value) and value else value
        for known in DATA_TYPES:
            if hasattr(first, "dtype") and known.numpy == np.dtype(first.dtype).name:
                own.append(TensorType(name, None, known.code, codes()["FORMAT_ND"]))
                if place < len(names):
                    number = _number(place, len(inputs))
                    declared.append(own[-1]._replace(name=names[place], number=number))
    return own + declared


def macros(signature: Signature) -> dict[str, str]:
    found = {}
    for name, _, type_code, format_code in signature:
        name = name.upper()
        found[f"ORIG_DTYPE_{name}"] = str(type_code)
        if f"FORMAT_{name}" not in codes():
            found[f"FORMAT_{name}"] = str(format_code)
        if known := type_with_code(type_code):
            found[f"DTYPE_{name}"] = known.cpp
        elif type_code == codes()["DT_INT4"]:
            found[f"DTYPE_{name}"] = "int4b_t"
    return found


def by_number(signature: Signature) -> dict[tuple[str, int], int]:
    """As `TemplateKeys` takes it."""
    return {
        (sort, each.number): code
        for each in signature
        if each.number is not None
        for sort, code in (("DATATYPE", each.type_code), ("FORMAT", each.format_code))
    }
