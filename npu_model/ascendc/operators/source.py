"""`OperatorSource`: a kernel that is written for the vendor's operator framework."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from npu_model.arguments import whole_number
from npu_model.ascendc import toolchain
from npu_model.ascendc.arguments import Empty, empty
from npu_model.ascendc.child import Output
from npu_model.ascendc.errors import CompileError, KernelError, NotModelledError
from npu_model.ascendc.launch import Launch, with_notes
from npu_model.ascendc.operators import lists, signature
from npu_model.ascendc.operators.host import Host, HostProgram, Tiling
from npu_model.ascendc.operators.includes import Includes, follow, own_text
from npu_model.ascendc.operators.layout import SOC_NAMES, Layout, same_name
from npu_model.ascendc.operators.op_def import DYNAMIC, OpDef, Operand
from npu_model.ascendc.operators.signature import Signature
from npu_model.ascendc.operators.survey import Survey
from npu_model.ascendc.operators.template_keys import Instance
from npu_model.ascendc.operators.type_codes import codes, name_of, type_with_code
from npu_model.ascendc.rewriting import Kernel, rewrite
from npu_model.ascendc.source import Source

_FRAMEWORK = re.compile(r"\b(GET_TILING_DATA|TILING_KEY_|ASCENDC_TPL_|(ORIG_)?DTYPE_[A-Z])")
_TEMPLATE_CODES = toolchain.INCLUDE / "npu_model/operators/template_codes.h"
# Kernels read their largest struct whatever the key, and so may read past what was saved.
_SPARE_TILING_BYTES = 2**14
_MOST_LISTED = 12
# A kernel that computes an output's shape writes its number of axes and up to 8 sizes.
_SHAPE_WORDS = 9


def in_framework(source: Source) -> Source:
    """The source with the vendor's headers in reach, and as an operator's kernel if it is one.

    Its `path` may be an operator's folder.
    """
    path, layout = source.path, None
    if path.is_dir():
        layout = Layout(path.resolve(), source.chip.family)
        if not (path / "op_kernel").is_dir():
            inner = ", ".join(
                sorted(each.parent.name for each in path.glob("*/op_kernel"))[:_MOST_LISTED]
            )
            cure = f"one of the folders in it: {inner}" if inner else "the source file itself"
            raise ValueError(
                f"an operator's folder holds op_kernel and op_host, but {path} has no op_kernel; "
                f"give {cure}"
            )
        path = layout.kernel_file(source.entry)
    elif kernels := [each for each in path.resolve().parents[:2] if each.name == "op_kernel"]:
        layout = Layout(kernels[0].parent, source.chip.family)
    includes = follow([path.absolute()], [each.absolute() for each in source.include], layout)
    fields: dict[str, Any] = dict(vars(source), path=path, flags=(*source.flags, *includes.flags()))
    text = includes.text()
    if not layout and not _FRAMEWORK.search(text):
        return Source(**fields)
    # In a file with host code these names are those of ge's enums, which macros would break.
    if "ORIG_DTYPE_" in text or not re.search(r"\bge\b|tiling_api\.h", text):
        fields["prelude"] += "".join(f"#define {name} {code}\n" for name, code in codes().items())
    return OperatorSource(**fields, layout=layout, includes=includes)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class OperatorSource(Source):
    """An operator's folder, or a kernel that uses the framework's macros. `load` makes one."""

    layout: Layout | None = dataclasses.field(repr=False)
    includes: Includes = dataclasses.field(repr=False)

    def call(
        self,
        tensors: Mapping[str, Any],
        attributes: Mapping[str, Any] = {},
        *,
        formats: Mapping[str, str] = {},
        output: Output = None,
    ) -> Launch:
        """Runs the operator's own tiling function, and launches its kernel as that says.

        Args:
            tensors: Inputs and outputs by their names in the OpDef: an array, `empty(...)` for an
                output, or a list of either for a DYNAMIC one. Optional ones may be left out. An
                output is written in place if it has an input's name, or is given an input's array.
            attributes: Attributes by name. Optional ones have the OpDef's defaults.
            formats: Formats such as "NHWC" by name, where the OpDef allows several.
            output: A file for what the kernel prints; by default this process's standard output.

        Raises:
            KernelError: Also if the tiling function fails. The message holds what it logged.
        """
        for name, given in (("tensors", tensors), ("attributes", attributes), ("formats", formats)):
            if not isinstance(given, Mapping):
                raise TypeError(f"{name} must map names to values; got a {type(given).__name__}")
        with self._naming_its_chips():
            launch = self._called(tensors, attributes, formats, output)
        return with_notes(launch, self._other_chips(self.op_def.chips))

    def _called(
        self,
        tensors: Mapping[str, Any],
        attributes: Mapping[str, Any],
        formats: Mapping[str, str],
        output: Output,
    ) -> Launch:
        host = self._host_program
        operands = host.op_def.operands(tensors, formats)
        tiling = host.tile(operands, host.op_def.attribute_values(attributes))
        inputs = len(host.op_def.inputs)
        arguments = self._arguments(host.op_def, operands, tiling)
        source, survey = self._for(signature.of_operands(operands, inputs), tiling.key)
        if survey.reads_tiling and not tiling.data:
            raise KernelError(
                f"the tiling function of {host.op_def.op_type} never calls SetDataSize"
            )
        if tiling.struct in survey.generated_structs():
            problem = f"this form of the fields of {tiling.struct} is not modelled"
            source = _checked(
                source, f"sizeof(::{tiling.struct}) == {tiling.struct_bytes}", problem
            )
        launch = _launched(source, survey, arguments, tiling.block_dim, output)
        names = [each.parameter.name for each in operands]
        names += self.parameters[len(operands) : -2]
        outputs = {
            name: launch.outputs.get(own, arguments[own])
            for place, (name, own) in enumerate(zip(names, self.parameters, strict=False))
            if own in launch.outputs or (place >= inputs and arguments[own] is not None)
        }
        return dataclasses.replace(launch, outputs=outputs)

    def launch(
        self,
        arguments: Mapping[str, Any],
        block_dim: int = 1,
        *,
        output: Output = None,
        tiling_key: int | None = None,
    ) -> Launch:
        """Runs the kernel with a tiling that is given by hand. No host code is compiled.

        Args:
            arguments: As for `Source.launch`. The tiling is a dict of its fields, or its bytes.
                A list of arrays stands for a list of tensors.
            block_dim: The number of blocks.
            output: A file for what the kernel prints.
            tiling_key: Needed if the kernel has several.
        """
        if not isinstance(arguments, Mapping) or set(arguments) != set(self.parameters):
            return super().launch(arguments, block_dim)  # It says what is wrong.
        arguments = {name: arguments[name] for name in self.parameters}
        if tiling_key is not None:
            tiling_key = whole_number("tiling_key", tiling_key, least=0, most=2**64 - 1)
        with self._naming_its_chips():
            launch = self._by_hand(arguments, block_dim, output, tiling_key)
        return with_notes(launch, self._other_chips(self._host_survey.chips()))

    def _by_hand(
        self, arguments: dict[str, Any], block_dim: int, output: Output, tiling_key: int | None
    ) -> Launch:
        names = self._host_survey.tensor_names()
        source, survey = self._for(signature.of_arguments(arguments, *names), tiling_key)
        tiling = list(arguments.values())[-1] if survey.reads_tiling else None
        structs = (
            [source.tiling_type] if source.tiling_type else survey.structs_for(source.tiling_key)
        )
        if isinstance(tiling, Mapping) and len(structs) > 1:
            raise ValueError(
                f"{self._name} reads its tiling as {' or as '.join(structs)}; name the one that "
                "the dict fills with dataclasses.replace(source, tiling_type=...), or give bytes"
            )
        if len(structs) == 1:
            source = dataclasses.replace(source, tiling_type=structs[0])
        if isinstance(tiling, bytes | bytearray | np.ndarray):
            data = tiling.tobytes() if isinstance(tiling, np.ndarray) else bytes(tiling)
            if len(structs) == 1:
                # The padding at a struct's end need not be given.
                problem = f"the tiling has {len(data)} bytes, which is too few for {structs[0]}"
                source = _checked(
                    source, f"sizeof({structs[0]}) <= {-(-len(data) // 8) * 8}", problem
                )
            arguments[self.parameters[-1]] = data + bytes(_SPARE_TILING_BYTES)
        return _launched(source, survey, arguments, block_dim, output)

    @property
    def has_main(self) -> bool:
        return bool(re.search(r"\bmain\s*\(", self.includes.text())) and super().has_main

    @property
    def op_def(self) -> OpDef:
        """The operator's inputs, outputs and attributes. Its host code is compiled for this."""
        with self._naming_its_chips():
            return self._host_program.op_def

    def check_syntax(self) -> None:
        """Raises `CompileError` unless the kernel compiles, for its first types and tiling key."""
        tensors = self._first_signature()
        survey = self._survey(self._macros(tensors))
        first = next(self._instances(survey, tensors), None)
        self._for(tensors, first.key if first else None)[0].check_syntax()

    def _other_chips(self, declared: Sequence[str]) -> list[str]:
        """A note if the OpDef is built for some chips, and the modelled one is not among them."""
        names = dict.fromkeys(each.lower() for each in declared)
        families = [family for family, own in SOC_NAMES.items() if names.keys() & own]
        if not names or self.chip.family in families:
            return []
        cure = (
            f"Choose a chip of the {' or '.join(families)} family."
            if families
            else "None of its chips is modelled."
        )
        return [
            f"The OpDef is built only for {', '.join(names)}, but this run is on the "
            f"{self.chip.name}, whose buffer sizes, hazards and times differ. {cure}"
        ]

    @contextlib.contextmanager
    def _naming_its_chips(self) -> Iterator[None]:
        """The wrong chip is the likely cause of a failure, so the message gets that note too."""
        try:
            yield
        except (CompileError, KernelError, NotModelledError) as error:
            with contextlib.suppress(ValueError):
                for note in self._other_chips(self._host_survey.chips()):
                    error.args = (f"{error}\n({note})",)
            raise

    def _arguments(self, op_def: OpDef, operands: list[Operand], tiling: Tiling) -> dict[str, Any]:
        """The kernel's, in the order in which the framework passes them."""
        written = operands[len(op_def.inputs) :]
        in_place = {id(t) for each in written for t in each.tensors if not isinstance(t, Empty)}
        # An output comes last, so one that has an input's name gives both their memory.
        named = {each.parameter.name: _argument(each, tiling, in_place) for each in operands}
        values = [named[each.parameter.name] for each in operands]
        if len(self.parameters) == len(values) + 3:
            values.append(empty(_SHAPE_WORDS * len(op_def.outputs), "uint64"))
        if len(self.parameters) != len(values) + 2:
            raise ValueError(
                f"{self._name} takes {len(self.parameters)} arguments, but {op_def.op_type} "
                f"declares {len(operands)} inputs and outputs, which with the workspace and the "
                f"tiling make {len(operands) + 2}"
            )
        if any(tiling.workspaces[1:]):
            raise NotModelledError("a second workspace is not modelled")
        # Kernels take a null workspace for a fault, even where they asked for none.
        values.append(empty(max([*tiling.workspaces, 32]), "uint8"))
        values.append(tiling.data + bytes(_SPARE_TILING_BYTES))
        return dict(zip(self.parameters, values, strict=True))

    @functools.cached_property
    def _host_program(self) -> HostProgram:
        if not self._host:
            raise ValueError(f"call needs an operator's folder, and {self.path.name} lies in none")
        return self._host.built()

    @property
    def _plain(self) -> Source:
        return Source(
            **{each.name: getattr(self, each.name) for each in dataclasses.fields(Source)}
        )

    @functools.cached_property
    def _kernels(self) -> tuple[Kernel, ...]:
        """From the text alone, since the source may not preprocess until its types are known."""
        found = rewrite(f'# 1 "{self.path.name}"\n{self._own_text(self.define)}').kernels
        named = [
            each for each in found if same_name(each.name, self.path.stem.removesuffix("_apt"))
        ]
        return (
            tuple(named if named and self.layout and not self.entry else found)
            or self._rewritten.kernels
        )

    @property
    def _name(self) -> str:
        """The entry, without template arguments."""
        return self._kernel.name

    @functools.cached_property
    def _host(self) -> Host | None:
        definitions = tuple(f"-D{name}={value}" for name, value in self.define.items())
        folders = tuple(each.absolute() for each in self.include)
        name = self._name.rpartition("::")[2]
        return (
            Host(self.layout, name, self.chip, folders, definitions, self.time_limit_s)
            if self.layout
            else None
        )

    @functools.cached_property
    def _host_text(self) -> str:
        if not self._host or not self.layout:
            return ""
        # A header that no source includes may still hold the tiling's struct.
        files = self._host.sources or sorted(self.layout.folder.glob("op_host/*.h"))
        return own_text(files, self._host.includes(files), self.chip.family, self._host.flags)

    @property
    def _host_survey(self) -> Survey:
        return Survey(self._name, "", self._host_text, None)

    def _own_text(self, macros: Mapping[str, str]) -> str:
        defined = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        prelude = f'#include "{_TEMPLATE_CODES}"\n{defined}{self.prelude}\n'
        folders = [f"-I{each.absolute()}" for each in self.include]
        return own_text([self.path.absolute()], self.includes, self.chip.family, folders, prelude)

    def _survey(self, macros: Mapping[str, str]) -> Survey:
        text = self._own_text(macros)
        return Survey(self._name.rpartition("::")[2], text, self._host_text, self.tiling_type)

    def _first_signature(self) -> Signature:
        """That of the OpDef, if it can be had."""
        try:
            op_def = self._host.declaration() if self._host else None
        except ValueError:
            op_def = None
        return signature.of_operands(op_def.first_signature(), len(op_def.inputs)) if op_def else []

    def _macros(self, tensors: Signature, key: int | None = None) -> dict[str, str]:
        """The framework's macros, unless the caller defines them."""
        keyed = {} if key is None else {"TILING_KEY_VAR": f"{key}UL"}
        typed = signature.macros(tensors)
        if not self.layout:
            # Outside an operator's folder no framework would override the source's own macros.
            own = re.findall(r"#\s*define\s+(\w+)", self.includes.text())
            typed = {name: typed[name] for name in typed if "DTYPE" in name and name not in own}
        return typed | dict(self.define) | keyed

    def _instances(self, survey: Survey, tensors: Signature) -> Iterator[Instance]:
        if survey.templates.parameters and "<" not in (self.entry or ""):
            return survey.templates.instances(signature.by_number(tensors))
        return (Instance(key, (), None, None) for key in survey.keys() or [])

    def _only_key(self, tensors: Signature) -> int:
        """The tiling key where the caller gives none."""
        stated = self.define.get("TILING_KEY_VAR", "").rstrip("uUlL")
        if self.tiling_key or stated.isdigit():
            return self.tiling_key or int(stated or 0)
        survey = self._survey(self._macros(tensors))
        found = {
            each.key: each
            for each in itertools.islice(self._instances(survey, tensors), _MOST_LISTED + 1)
        }
        if len(found) > 1 or (survey.keys() is None and not found):
            listed = [
                f"{key} ({self._spelt(survey, each)})" if each.arguments else str(key)
                for key, each in found.items()
            ]
            listed[_MOST_LISTED:] = ["..."] * (len(listed) > _MOST_LISTED)
            keys = f": {', '.join(listed)}" if listed else ""
            raise ValueError(f"{self._name} has several tiling keys; give one as tiling_key{keys}")
        return next(iter(found), 0)

    def _spelt(self, survey: Survey, instance: Instance) -> str:
        words = []
        for value, is_type in zip(instance.arguments, survey.type_parameters(), strict=False):
            known = type_with_code(value)
            if is_type and not known:
                raise NotModelledError(f"the type {name_of('DT_', value)} is not modelled")
            words.append(known.cpp if is_type and known else str(value))
        return f"{self._name}<{', '.join(words)}>"

    def _for(self, tensors: Signature, key: int | None) -> tuple[Source, Survey]:
        """The kernel as the vendor would build it for these types and this tiling key."""
        key = self._only_key(tensors) if key is None else key
        macros = self._macros(tensors, key)
        survey = self._survey(macros)
        source = dataclasses.replace(
            self._plain,
            entry=self.entry if "<" in (self.entry or "") else self._name,
            define=macros,
            prelude=self.prelude + survey.prelude(),
            tiling_key=key,
            auto_sync=self.auto_sync and (not self.layout or self.layout.auto_sync),
        )
        if survey.templates.parameters and survey.type_parameters() and source.entry == self._name:
            instance = survey.templates.decode(key, signature.by_number(tensors))
            if not instance:
                raise KernelError(
                    f"ASCENDC_TPL_SEL builds no {self._name} for the tiling key {key}"
                )
            source = dataclasses.replace(
                source,
                entry=self._spelt(survey, instance),
                kind=self.kind or instance.kind,
                tiling_type=self.tiling_type or instance.struct,
            )
        elif (keys := survey.keys()) and key not in keys and not survey.type_parameters():
            listed = ", ".join(map(str, keys))
            raise KernelError(
                f"the tiling key is {key}, but {self._name} only has TILING_KEY_IS for {listed}"
            )
        return source, survey


def _argument(operand: Operand, tiling: Tiling, in_place: set[int]) -> Any:
    # One object is one tensor to `launch`. Here that holds only for an array given as an output.
    tensors = [each if id(each) in in_place else lists.distinct(each) for each in operand.tensors]
    if operand.initial is not None and tiling.clears_outputs:
        tensors = [np.full(each.shape, operand.initial, each.dtype) for each in tensors]
    return tensors if operand.parameter.option == DYNAMIC else tensors[0] if tensors else None


def _checked(source: Source, condition: str, problem: str) -> Source:
    check = f'#line 1 "<the tiling>"\nstatic_assert({condition}, "{problem}");\n'
    return dataclasses.replace(source, epilogue=f"{source.epilogue}\n{check}")


def _launched(
    source: Source, survey: Survey, arguments: dict[str, Any], block_dim: int, output: Output
) -> Launch:
    if not any(map(lists.is_list, arguments.values())):
        return source.launch(arguments, block_dim, output=output)
    wrapper = lists.wrapper(source.entry or survey.name, survey.head, arguments)
    source = dataclasses.replace(
        source, entry=f"{lists.NAMESPACE}::{survey.name}", epilogue=f"{source.epilogue}\n{wrapper}"
    )
    launch = source.launch(lists.flattened(arguments), block_dim, output=output)
    return dataclasses.replace(launch, outputs=lists.gathered(launch.outputs, arguments))
