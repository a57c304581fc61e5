"""An operator's declaration, and the check of a call's tensors and attributes against it."""

import dataclasses
import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from npu_model.ascendc.errors import NotModelledError
from npu_model.ascendc.operators.layout import SOC_NAMES
from npu_model.ascendc.operators.type_codes import (
    DATA_TYPES,
    PLAIN_FORMATS,
    DataType,
    codes,
    name_of,
    type_with_code,
)

OPTIONAL, REQUIRED, DYNAMIC = 1, 2, 3  # ops::Option


class Parameter(NamedTuple):
    """An input or output. Place i of every parameter's types and formats is one signature."""

    name: str
    option: int
    types: list[int]
    any_type: bool  # DataTypeList: any of them, in every signature
    formats: list[int]
    any_format: bool
    follows: str
    initial: list[float]

    def types_in(self, signature: int) -> list[int]:
        return self.types if self.any_type else self.types[signature : signature + 1] or self.types

    def formats_in(self, signature: int) -> list[int]:
        own = self.formats if self.any_format else self.formats[signature : signature + 1]
        return own or self.formats or [codes()["FORMAT_ND"]]


class Attribute(NamedTuple):
    name: str
    kind: str  # as the OpDef's method is called: Int, ListFloat and so on
    option: int
    default: str  # as JSON

    def checked(self, value: Any) -> Any:
        """The value as nested lists of Python's own types."""

        def convert(item: Any, kind: str) -> Any:
            item = item.tolist() if isinstance(item, np.ndarray | np.generic) else item
            if kind.startswith("List") and isinstance(item, list | tuple):
                return [convert(inner, kind.removeprefix("List")) for inner in item]
            if kind == "Float" and isinstance(item, numbers.Real):
                return float(item)
            if kind == "Int" and isinstance(item, int) and -(2**63) <= item < 2**63:
                return int(item)
            if kind == "Bool" and isinstance(item, int) and item in (0, 1):
                return bool(item)
            if kind == "String" and isinstance(item, str):
                return item
            raise ValueError(f"attribute {self.name} is declared as {self.kind}, but got {value!r}")

        return convert(value, self.kind)


class Operand(NamedTuple):
    """What a call gives for a parameter. An absent one has no tensors, but still has a type."""

    parameter: Parameter
    tensors: list[Any]
    type_code: int
    format_code: int
    initial: float | None


def data_type(name: str, tensor: Any) -> DataType:
    given = np.dtype(tensor.dtype).name
    for known in DATA_TYPES:
        if known.numpy == given:
            return known
    raise NotModelledError(f"{name} has the type {given}, which is not modelled")


def _type_name(code: int) -> str:
    known = type_with_code(code)
    return known.numpy if known else name_of("DT_", code).lower()


def _tensors(parameter: Parameter, value: Any) -> list[Any]:
    name = parameter.name
    if value is None:
        if parameter.option == OPTIONAL:
            return []
        raise ValueError(f"{name} is missing: give an array, or empty(shape, dtype) for an output")
    is_list = parameter.option == DYNAMIC and isinstance(value, list | tuple)
    tensors = list(value) if is_list else [value]
    for tensor in tensors:
        if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")):
            raise TypeError(f"{name} must be an array or empty(...), not {type(tensor).__name__}")
    if len({data_type(name, tensor) for tensor in tensors}) > 1:
        raise ValueError(f"the tensors of {name} must have one type")
    return tensors


def _known(what: str, given: Mapping[str, Any], names: Sequence[str], op_type: str) -> None:
    for name in given:
        if name not in names:
            listed = ", ".join(dict.fromkeys(names)) or "none"
            raise ValueError(f"{op_type} has no {what} {name!r}; it has {listed}")


@dataclasses.dataclass(frozen=True)
class OpDef:
    op_type: str
    inputs: list[Parameter]
    outputs: list[Parameter]
    attributes: list[Attribute]
    chips: list[str]  # as AddConfig names them

    @classmethod
    def for_family(cls, described: list[Any], family: str) -> "OpDef":
        """From the host program's description. A chip's configuration overrides the rest."""
        op_type, inputs, outputs, attributes, configs = described
        own = [config for soc in SOC_NAMES[family] for config in configs if config[0] == soc]
        _, own_inputs, own_outputs = own[0] if own else ("", [], [])

        def merged(general: list[Any], special: list[Any]) -> list[Parameter]:
            return [Parameter(*row) for row in {row[0]: row for row in general + special}.values()]

        return cls(
            op_type,
            merged(inputs, own_inputs),
            merged(outputs, own_outputs),
            [Attribute(*row) for row in attributes],
            [config[0] for config in configs],
        )

    def _followed(self, parameter: Parameter) -> Parameter:
        for other in self.inputs:
            if other.name == parameter.follows and not parameter.types:
                leader = self._followed(other)
                return parameter._replace(types=leader.types, any_type=leader.any_type)
        return parameter

    def first_signature(self) -> list[Operand]:
        parameters = map(self._followed, self.inputs + self.outputs)
        return [
            Operand(each, [], (each.types or [0])[0], each.formats_in(0)[0], None)
            for each in parameters
        ]

    def operands(self, tensors: Mapping[str, Any], formats: Mapping[str, str]) -> list[Operand]:
        """The inputs and then the outputs, in the first signature that they fit."""
        parameters = [self._followed(parameter) for parameter in self.inputs + self.outputs]
        names = [parameter.name for parameter in parameters]
        _known("input or output", {**tensors, **formats}, names, self.op_type)
        given = [_tensors(parameter, tensors.get(parameter.name)) for parameter in parameters]
        types = {
            name: data_type(name, own[0]).code
            for name, own in zip(names, given, strict=True)
            if own
        }
        count = max((len(each.types) for each in parameters if not each.any_type), default=1)
        present = [each for each in parameters if each.name in types and each.types]
        fitting = [
            signature
            for signature in range(max(count, 1))
            if all(types[each.name] in each.types_in(signature) for each in present)
        ]
        if not fitting:
            raise ValueError(self._wrong_types(present, types, count))

        def format_in(parameter: Parameter, signature: int) -> int | None:
            wanted = [formats[parameter.name]] if parameter.name in formats else PLAIN_FORMATS
            plain = (codes()[f"FORMAT_{name}"] for name in wanted if name in PLAIN_FORMATS)
            allowed = parameter.formats_in(signature)
            return next((code for code in plain if code in allowed), None)

        # ND says least about an array, so it is what an array without a stated format has.
        fitting.sort(
            key=lambda at: sum(format_in(each, at) != codes()["FORMAT_ND"] for each in present)
        )
        for at in fitting:
            if all(format_in(each, at) is not None for each in present):
                return [
                    Operand(
                        each,
                        own,
                        types.get(each.name, (each.types_in(at) or [0])[0]),
                        found
                        if (found := format_in(each, at)) is not None
                        else each.formats_in(at)[0],
                        next(iter(each.initial[at:] or each.initial), None),
                    )
                    for each, own in zip(parameters, given, strict=True)
                ]
        culprit = next(each for each in present if format_in(each, fitting[0]) is None)
        declared = {name_of("FORMAT_", code) for at in fitting for code in culprit.formats_in(at)}
        if culprit.name in formats and formats[culprit.name] not in declared:
            raise ValueError(
                f"{culprit.name} has the format {formats[culprit.name]!r}, "
                f"but {self.op_type} takes {', '.join(sorted(declared))}"
            )
        needed = formats.get(culprit.name) or " or ".join(sorted(declared))
        raise NotModelledError(
            f"a tiling function's view of {culprit.name} in the format {needed} is not modelled; "
            "give the tiling by hand"
        )

    def _wrong_types(self, present: list[Parameter], types: dict[str, int], count: int) -> str:
        taken = dict.fromkeys(
            ", ".join(" or ".join(map(_type_name, each.types_in(at))) for each in present)
            for at in range(count)
        )
        names = ", ".join(each.name for each in present)
        came = ", ".join(_type_name(types[each.name]) for each in present)
        return f"({names}) are ({came}), but {self.op_type} takes ({'), ('.join(taken)})"

    def attribute_values(self, given: Mapping[str, Any]) -> list[Any]:
        _known("attribute", given, [each.name for each in self.attributes], self.op_type)
        for each in self.attributes:
            if each.option == REQUIRED and each.name not in given:
                raise ValueError(f"{self.op_type} needs the attribute {each.name} ({each.kind})")
        return [
            each.checked(given.get(each.name, json.loads(each.default))) for each in self.attributes
        ]
