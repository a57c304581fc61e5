"""Template tiling keys: from a key to the kernel's template arguments.

The encoding is that of include/npu_model/host/template_keys.h.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from npu_model.ascendc.errors import NotModelledError
from npu_model.ascendc.operators.text import integer, uses

_LIST = 1  # ASCENDC_TPL_UI_LIST
FIRST_INPUT, FIRST_OUTPUT = 1000, 2000  # ASCENDC_TPL_INPUT(0) and ASCENDC_TPL_OUTPUT(0)
_KINDS = {0: "vector", 1: "cube", 4: "vector", 5: "cube", 6: "mix_1_1", 7: "mix_1_2"}


class Parameter(NamedTuple):
    name: str
    sort: str  # what stands between ASCENDC_TPL_ and _DECL
    bits: int
    values: list[int]


class Selection(NamedTuple):
    """One ASCENDC_TPL_ARGS_SEL: the values that are built together."""

    values: dict[str, list[int]]
    kernel_type: int | None
    struct: str | None


class Instance(NamedTuple):
    key: int
    arguments: tuple[int, ...]
    kind: str | None
    struct: str | None


def _numbers(words: list[str], text: str) -> list[int]:
    numbers = [integer(word, text) for word in words]
    if None in numbers:
        raise NotModelledError(
            f"{words[numbers.index(None)]} as the value of a template tiling key is not modelled"
        )
    return [number for number in numbers if number is not None]


def _is_undefined(word: str, text: str) -> bool:
    return word.isidentifier() and integer(word, text) is None and text.count(word) == 1


def _integers(words: list[int]) -> list[int]:
    """The values that a mode and its lists and ranges stand for."""
    if words[0] == _LIST:
        return words[1:]
    end = 2 + 2 * words[1]
    spans = zip(words[2:end:2], words[3:end:2], strict=False)
    return [value for low, high in spans for value in range(low, high + 1)] + words[end:]


def _selection(arguments: list[str], text: str) -> Selection:
    values, kernel_type, struct = {}, None, None
    for macro, words in uses(r"ASCENDC_TPL_(\w+)_SEL", ",".join(arguments)):
        if macro[1] == "KERNEL_TYPE":
            kernel_type = _numbers(words, text)[0]
        elif macro[1] == "TILING_STRUCT":
            struct = words[0]
        elif macro[1] != "DETERMINISTIC":
            # A name that nothing defines matches no key, and the vendor's build lets it pass.
            numbers = _numbers([word for word in words[1:] if not _is_undefined(word, text)], text)
            values[words[0]] = _integers(numbers) if macro[1] == "UINT" else numbers
    return Selection(values, kernel_type, struct)


@dataclasses.dataclass(frozen=True)
class TemplateKeys:
    parameters: list[Parameter]
    selections: list[Selection]

    @classmethod
    def read(cls, text: str) -> "TemplateKeys":
        """From a kernel's preprocessed text. There are no parameters if it declares none."""
        parameters = {}
        for macro, (name, *words) in uses(r"ASCENDC_TPL_(?!ARGS)(\w+)_DECL", text):
            numbers = _numbers(words, text)
            if macro[1] == "UINT":
                parameters[name] = Parameter(name, "UINT", numbers[0], _integers(numbers[1:]))
            else:
                parameters[name] = Parameter(
                    name, macro[1], 1 if macro[1] == "BOOL" else 8, numbers
                )
        selections = [_selection(words, text) for _, words in uses("ASCENDC_TPL_ARGS_SEL", text)]
        return cls(list(parameters.values()), selections)

    def _choices(
        self, selection: Selection, tensors: Mapping[tuple[str, int], int]
    ) -> list[list[int]]:
        """Each parameter's values, with a tensor's type or format in place of a mention of it."""
        choices = []
        for name, sort, _, declared in self.parameters:
            values = selection.values.get(name, declared)
            if sort in ("DATATYPE", "FORMAT"):
                values = [tensors.get((sort, value), value) for value in values]
                values = [value for value in values if value < FIRST_INPUT]
            choices.append(list(dict.fromkeys(values)))
        return choices

    def _instance(self, arguments: tuple[int, ...], selection: Selection) -> Instance:
        key, shift, kernel_type = 0, 0, selection.kernel_type
        for (_, sort, bits, declared), value in zip(self.parameters, arguments, strict=True):
            key |= (declared.index(value) if sort == "UINT" else value) << shift
            shift += bits
            if sort == "KERNEL_TYPE":
                kernel_type = value
        return Instance(
            key, arguments, _KINDS.get(-1 if kernel_type is None else kernel_type), selection.struct
        )

    def decode(self, key: int, tensors: Mapping[tuple[str, int], int]) -> Instance | None:
        """The instance that a key stands for, or None if that one is not built.

        `tensors` maps ("DATATYPE" or "FORMAT", a tensor as in ASCENDC_TPL_INPUT) to its code.
        """
        arguments = []
        for _, sort, bits, declared in self.parameters:
            key, code = divmod(key, 1 << bits)
            if sort == "UINT" and code >= len(declared):
                return None
            arguments.append(declared[code] if sort == "UINT" else code)
        for selection in self.selections if key == 0 else []:
            choices = self._choices(selection, tensors)
            if all(value in allowed for value, allowed in zip(arguments, choices, strict=True)):
                return self._instance(tuple(arguments), selection)
        return None

    def instances(self, tensors: Mapping[tuple[str, int], int]) -> Iterator[Instance]:
        """Those that are built and agree with the tensors that their parameters mention."""
        for selection in self.selections:
            choices = self._choices(selection, tensors)
            for place, (_, sort, _, declared) in enumerate(self.parameters):
                tied = [tensors[sort, value] for value in declared if (sort, value) in tensors]
                allowed = declared if sort == "UINT" else tied[:1] or choices[place]
                choices[place] = [value for value in choices[place] if value in allowed]
            for arguments in itertools.product(*choices):
                yield self._instance(arguments, selection)
