"""The kernel's copies of the structs that host code declares with BEGIN_TILING_DATA_DEF.

They are taken from the host code's text, so a kernel runs even where that code does not compile.
"""

import re

from npu_model.ascendc.operators.text import uses, with_constants

_STRUCT = re.compile(
    r"\bBEGIN_TILING_DATA_DEF\s*\(\s*(\w+)\s*\)(.*?)END_TILING_DATA_DEF", re.DOTALL
)


def registered_struct(host: str, op_type: str) -> str | None:
    """The struct of an operator, or of `<operator>_<tiling key>`."""
    found = uses("REGISTER_TILING_DATA_CLASS", host)
    return next((given[1].split("::")[-1] for _, given in found if given[0] == op_type), None)


def declared_structs(host: str) -> list[str]:
    return list(dict.fromkeys(found[1] for found in _STRUCT.finditer(host)))


def definitions(host: str, wanted: list[str]) -> str:
    """C++ for the wanted structs and those inside them, laid out as in tilingdata_base.h."""
    declared = {found[1]: found for found in _STRUCT.finditer(host)}
    written: dict[str, str] = {}

    def write(name: str) -> None:
        if name in written or name not in declared:
            return
        found, fields = declared.pop(name), []
        for macro, (kind, *rest) in uses("TILING_DATA_FIELD_DEF(_ARR|_STRUCT)?", found[2]):
            if macro[1] == "_ARR":
                fields.append(f"{kind} {rest[1]}[{with_constants(rest[0], host[: found.end()])}];")
            elif macro[1] == "_STRUCT":
                inner = kind.split("::")[-1]
                write(inner)
                fields.append(f"alignas(8) {inner} {rest[0]};")
            else:
                fields.append(f"{kind} {rest[0]};")
        written[name] = f"struct alignas(8) {name} {{ {' '.join(' '.join(fields).split())} }};\n"

    for name in wanted:
        write(name)
    return "".join(written.values())
