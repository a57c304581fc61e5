"""What the vendor's build reads from a kernel's text: its tiling structs and its keys."""

import dataclasses
import functools
import re

from npu_model.ascendc.errors import CompileError
from npu_model.ascendc.operators import tiling_data
from npu_model.ascendc.operators.layout import same_name
from npu_model.ascendc.operators.template_keys import TemplateKeys
from npu_model.ascendc.operators.text import integer, split_arguments, uses

_READS_STRUCT = "GET_TILING_DATA_(?:WITH_STRUCT|PTR_WITH_STRUCT|MEMBER)"


@dataclasses.dataclass(frozen=True)
class Survey:
    """`kernel` and `host` are the two sides' own text, preprocessed. `name` is the kernel's."""

    name: str
    kernel: str
    host: str
    stated_struct: str | None

    @functools.cached_property
    def op_type(self) -> str:
        names = [given[0] for _, given in uses("OP_ADD", self.host)]
        return next(
            (name for name in names if same_name(name, self.name)), (names or [self.name])[0]
        )

    @property
    def _op_def(self) -> str:
        found = re.search(rf"\bclass\s+{self.op_type}\b.*?\bOP_ADD\b", self.host, re.DOTALL)
        return found[0] if found else ""

    def tensor_names(self) -> tuple[list[str], list[str]]:
        """The OpDef's inputs and outputs, as far as its text shows them."""
        inputs, outputs = (
            list(dict.fromkeys(re.findall(rf'\b{side}\s*\(\s*"(\w+)"', self._op_def)))
            for side in ("Input", "Output")
        )
        return inputs, outputs

    @functools.cached_property
    def head(self) -> str:
        """The kernel's declaration, up to its name.

        Of a template and a plain overload, it is the template if ASCENDC_TPL_ARGS_DECL is there.
        """
        found = re.finditer(rf"\b__global__\b[^;{{}}]*?\b{self.name}\s*\(", self.kernel)
        texts = (self.kernel[: each.end()] for each in found)
        heads = [text[max(map(text.rfind, ";{}")) + 1 :] for text in texts]
        has_keys = bool(self.templates.parameters)
        fitting = [head for head in heads if bool(re.search(r"\btemplate\b", head)) == has_keys]
        return [*fitting, *heads, ""][0]

    def chips(self) -> list[str]:
        """Those that the OpDef is built for; none unless its text shows them all."""
        named = [given[0] for _, given in uses("AddConfig", self._op_def)]
        if not all(re.fullmatch(r'"\w+"', each) for each in named):
            return []
        added = uses("REGISTER_OP_AICORE_CONFIG", self.host)
        named += (given[1] for _, given in added if given[0] == self.op_type)
        return [each.strip('"') for each in named]

    def type_parameters(self) -> list[bool]:
        """For each of the kernel's template parameters, whether it is a type."""
        found = re.search(r"\btemplate\s*<(.*)>", self.head, re.DOTALL)
        declared = split_arguments(f"{found[1]})", 0)[0] if found else []
        return [bool(re.match(r"(typename|class)\b", each)) for each in declared]

    @functools.cached_property
    def templates(self) -> TemplateKeys:
        return TemplateKeys.read(self.kernel)

    def keys(self) -> list[int] | None:
        """Those that TILING_KEY_IS names, or None if one of them is not a plain number."""
        words = {word for _, given in uses("TILING_KEY_(?:IS|LIST)", self.kernel) for word in given}
        keys = {integer(word, self.kernel) for word in words}
        return None if None in keys else sorted(key for key in keys if key is not None)

    @property
    def reads_tiling(self) -> bool:
        return "GET_TILING_DATA" in self.kernel

    @functools.cached_property
    def default_struct(self) -> str | None:
        """The struct that GET_TILING_DATA reads."""
        own = {", ".join(given) for _, given in uses("REGISTER_TILING_DEFAULT", self.kernel)}
        is_read = any(uses("GET_TILING_DATA", self.kernel))
        if len(own) > 1 and is_read:
            listed = " and ".join(sorted(own))
            raise CompileError(f"{self.name}: error: REGISTER_TILING_DEFAULT names both {listed}")
        found = min(own, default=None) or tiling_data.registered_struct(self.host, self.op_type)
        declared = tiling_data.declared_structs(self.host)
        return found or self.stated_struct or (declared[0] if len(declared) == 1 else None)

    def structs_for(self, key: int) -> list[str]:
        """The structs that the tiling may be, for this key."""
        if registered := tiling_data.registered_struct(self.host, f"{self.op_type}_{key}"):
            return [registered]
        for _, (condition, *name) in uses("REGISTER_TILING_FOR_TILINGKEY", self.kernel):
            found = re.fullmatch(r'"[(\s]*TILING_KEY_VAR\s*==\s*(\w+)[)\s]*"', condition)
            if found and integer(found[1], self.kernel) == key:
                return [", ".join(name)]
        read = [given[0] for _, given in uses(_READS_STRUCT, self.kernel)]
        if self.default_struct and (not read or any(uses("GET_TILING_DATA", self.kernel))):
            read.append(self.default_struct)
        return list({name.split("::")[-1]: name for name in read}.values())

    def generated_structs(self) -> list[str]:
        """The host's structs that the kernel needs, and does not define itself."""
        words = set(re.findall(r"\w+", self.kernel))
        own = set(
            re.findall(r"\b(?:struct|class)\s+(?:alignas\(\w+\)\s*)?(\w+)\s*[{:]", self.kernel)
        )
        return [
            name
            for name in tiling_data.declared_structs(self.host)
            if (name in words or name == self.default_struct) and name not in own
        ]

    def prelude(self) -> str:
        """C++ for the generated structs and GET_TILING_DATA."""
        text = tiling_data.definitions(self.host, self.generated_structs())
        if re.search(r"alignas\(8\) \w+ \w+;", text):  # It may hold one of the library's structs.
            text = f'#include "kernel_tiling/kernel_tiling.h"\n{text}'
        if not any(uses("GET_TILING_DATA", self.kernel)):
            return text
        read = (
            f"GET_TILING_DATA_WITH_STRUCT(NPU_MODEL_TILING, name, address)\n"
            f"#define NPU_MODEL_TILING {self.default_struct}"
            if self.default_struct
            else 'static_assert(false, "GET_TILING_DATA needs a struct: name one with '
            'REGISTER_TILING_DEFAULT, or register one in op_host, or give it as tiling_type");'
        )
        return f"{text}#define GET_TILING_DATA(name, address) {read}\n"
