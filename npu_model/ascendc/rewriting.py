"""Turns the vendor's extensions of C++ into plain C++, in preprocessed text, keeping its lines."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from npu_model.ascendc.errors import CompileError, NotModelledError
from npu_model.ascendc.toolchain import INCLUDE

KINDS = ("vector", "cube", "mix_1_1", "mix_1_2")  # in the order of `Kind` in launch.h
# The wrapper around the source leaves this word in the text if ASCENDC_CUBE_ONLY is defined.
CUBE_ONLY = "npu_model_cube_only"
# It also leaves this one, just before the author's code.
DECLARATIONS = "npu_model_declarations"

_NOT_CODE = re.compile(
    r"""^\#[^\n]*|R"([^(\s"]*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|(?<![0-9a-fA-F])'(?:\\.|[^'\\\n])+'""",
    re.MULTILINE | re.DOTALL,
)
_LINE_MARK = re.compile(r'^# (\d+) "((?:\\.|[^"\\])*)"([ \d]*)$', re.MULTILINE)
_QUALIFIER = re.compile(r"\b(?:__global__|__vector__|__cube__|__mix__\s*\([^()]*\))")
_SCOPE = re.compile(r"\bnamespace\s+([\w:]+)\s*\{|[{}]|\b__global__\b")
_CALLED = re.compile(r"(\w+)\s*(<[^(){};]*>)?\s*\(")
_NOT_A_NAME = ("__attribute__", "__mix__", "__launch_bounds__", "decltype", "template")
_USES_CUBE = re.compile(r"\b(?:Mmad\w*|Matmul\w*|MatmulImpl)\s*[(<]|\bhas_cube\b")
_USES_VECTOR = re.compile(r"\b(?:VECIN|VECOUT|VECCALC|has_vector|Matmul)\b|\bTBuf\s*<\s*>")
_ARGUMENTS = r"(?:<(?:[^<>]|<[^<>]*>)*>)?"
_DEFINED = re.compile(
    r"\b(?:class|struct)\s+(\w+)\b(?!\s*[,>=])|\busing\s+(\w+)\s*=|\btypedef\b[^;]*\b(\w+)\s*$"
    rf"|\b(\w+)\s*{_ARGUMENTS}\s*::\s*~?\w+\s*\(|\b(\w+)\s*{_ARGUMENTS}\s*\("
)
_TEMPLATE_CALLED = re.compile(r"(?<![\w:.>])([A-Z]\w+)\s*<[^;{}()&|]*>\s*\(")
_TYPE_NAMED = re.compile(r"\b(?:class|struct|union|namespace|using)\s+(?:\w*::)*(\w+)|(\w+)\s*=")
_TASK_TYPE = re.compile(r"default_task_type\s*\(\s*(?:\w*::)*KERNEL_TYPE_(\w+)")
_KIND_OF_TASK_TYPE = {"AIC_ONLY": "cube", "MIX_AIC_1_0": "cube"} | {
    "MIX_AIC_1_1": "mix_1_1",
    "MIX_AIC_1_2": "mix_1_2",
}
_KIND_OF_MIX = {"0,1": "vector", "1,0": "cube", "1,1": "mix_1_1", "1,2": "mix_1_2"}
_NO_NAME = re.compile(r"const\s+\w+|.*(?:\.\.\.|::)\s*\w+|.*\b(?:char|short|int|long|const)", re.S)
_BRACKETS = {"(": 1, "<": 1, "[": 1, "{": 1, ")": -1, ">": -1, "]": -1, "}": -1}


class Kernel(NamedTuple):
    """A `__global__` function. `name` has its namespaces; `types` are as the source spells them."""

    name: str
    parameters: tuple[str, ...]
    types: tuple[str, ...]
    is_template: bool
    kind: str


class Rewritten(NamedTuple):
    """`own_code` is what comes from the author's files, with strings blanked."""

    text: str
    kernels: tuple[Kernel, ...]
    own_code: str


class _Edit(NamedTuple):
    start: int
    stop: int
    text: str


def rewrite(text: str) -> Rewritten:
    # Searches go through a copy of the same length that holds nothing but code.
    code = _NOT_CODE.sub(lambda found: " " * len(found[0]), text)
    own_code = "".join(code[start:stop] for start, stop in _own_parts(text))
    edits = [*_launches(text, code), *_core_tests(code)]
    edits += (_blanked(*found.span()) for found in _QUALIFIER.finditer(code))
    edits += (_blanked(*found.span()) for found in re.finditer(CUBE_ONLY, code))
    edits += (_Edit(*f.span(), _templates_named(own_code)) for f in re.finditer(DECLARATIONS, code))
    kernels: dict[object, Kernel] = {}
    for namespace, at in _global_functions(code):
        kernel, own = _kernel(text, code, own_code, namespace, at)
        edits += own
        if kernel:
            # A template and its specialisations are one kernel. Overloads are several.
            kernels.setdefault((kernel.name, kernel.is_template or kernel.types), kernel)
    parts, done = list[str](), 0
    for edit in sorted(edits):
        # What an edit replaces may hold line breaks and line marks, and those stay.
        old = slice(edit.start, edit.stop)
        kept = re.sub(r"(?m)^(#.*)|[^\n]", lambda found: found[1] or "", text[old])
        parts += (text[done : edit.start], edit.text, kept)
        done = edit.stop
    return Rewritten("".join([*parts, text[done:]]), tuple(kernels.values()), own_code)


def own_files(text: str) -> set[str]:
    """The author's files that some preprocessed text comes from."""
    return {mark[2] for mark in _LINE_MARK.finditer(text) if mark[3] == " 1"}


def _own_parts(text: str) -> Iterator[tuple[int, int]]:
    """A file is the author's unless it is entered as a system header, as ours are."""
    marks, system = list(_LINE_MARK.finditer(text)), set()
    for mark, stop in zip(marks, [*(m.start() for m in marks[1:]), len(text)], strict=True):
        if mark[3].startswith(" 1 3"):
            system.add(mark[2])
        if mark[2] not in system:
            yield mark.end(), stop


def _line_at(text: str, at: int) -> str:
    *_, mark = _LINE_MARK.finditer(text, 0, at)
    line = int(mark[1]) + text.count("\n", mark.end(), at) - 1
    return f"{mark[2].rpartition('/')[2]}:{line}"


def _blanked(start: int, stop: int) -> _Edit:
    return _Edit(start, stop, " ")


def _closing(code: str, at: int, pair: str) -> int:
    """Where the bracket at `at` is closed; the end of the text if it never is."""
    depth = 0
    for found in re.compile(f"[{re.escape(pair)}]").finditer(code, at):
        depth += 1 if found[0] == pair[0] else -1
        if not depth:
            return found.start()
    return len(code)


def _launches(text: str, code: str) -> Iterator[_Edit]:
    for found in re.finditer("<<<", code):
        if code[: found.start()][-20:].rstrip().endswith("operator"):
            continue
        end = re.compile(r">>>(?=\s*\()").search(code, found.end())
        if not end or ";" in code[found.end() : end.start()]:
            raise CompileError(f"{_line_at(text, found.start())}: error: <<< has no >>>(...)")
        start = _start_of_callee(code, found.start())
        yield _Edit(start, start, " ::npu_model::launcher([&](auto&&... npu_model_values) { ")
        yield _Edit(*found.span(), "(npu_model_values...); }, ")
        yield _Edit(*end.span(), ")")
        # NULL would lose its meaning as a pointer on its way through the lambda.
        stop = _closing(code, end.end(), "()") + 1
        for null in re.compile(r"[(,]\s*(__null)\s*(?=[,)])").finditer(code, end.end(), stop):
            yield _Edit(*null.span(1), "nullptr")


def _start_of_callee(code: str, at: int) -> int:
    """Goes back over a name with its scopes and template arguments, or over parentheses."""
    depth, has_name = 0, False
    while at:
        letter = code[at - 1]
        goes_on = letter.isalnum() or letter in "_:" or code[at - 1 : at + 2] == ">::"
        if has_name and not depth and not goes_on:
            break
        depth -= _BRACKETS.get(letter, 0)
        has_name |= not depth and (letter.isalnum() or letter in "_(")
        at -= 1
    # A single colon ends a label.
    return at + len(re.match(r"(?:\w*:(?!:))?", code[at : at + 200])[0])  # type: ignore[index]


def _core_tests(code: str) -> Iterator[_Edit]:
    """One build serves both kinds of core, so tests of the kind are made as the kernel runs."""
    for found in re.finditer(r"\bif\s+(constexpr)\s*\(", code):
        condition = code[found.end() : _closing(code, found.end() - 1, "()")]
        if "g_coreType" in condition or "npu_model::core()" in condition:
            yield _blanked(*found.span(1))


def _templates_named(own_code: str) -> str:
    """Declarations that let `Cast<half>(tensor, ...)` be found by its arguments' namespace.

    The vendor's compiler always looks there. g++ does only if it knows some template of that name.
    """
    if re.search(r"\busing\s+namespace\s+(?:::)?(?:AscendC|matmul)\b", own_code):
        return ""
    names = set(_TEMPLATE_CALLED.findall(own_code)) & _words_of_calls()
    names -= set(itertools.chain(*_TYPE_NAMED.findall(own_code)))
    return "".join(f"template <struct npu_model_never*> void {name}();" for name in sorted(names))


@functools.cache
def _words_of_calls() -> set[str]:
    headers = (file for each in ("calls", "library") for file in INCLUDE.glob(f"*/{each}/*.h"))
    return {word for file in headers for word in re.findall(r"\w+", file.read_text())}


def _global_functions(code: str) -> Iterator[tuple[str, int]]:
    scopes: list[str] = []
    for found in _SCOPE.finditer(code, 0, code.rfind("__global__") + len("__global__") + 1):
        if found[0] == "__global__":
            yield "".join(scopes), found.start()
        elif found[0] == "}":
            scopes = scopes[:-1]
        else:
            scopes.append(f"{found[1]}::" if found[1] else "")


def _kernel(
    text: str, code: str, own_code: str, namespace: str, at: int
) -> tuple[Kernel | None, list[_Edit]]:
    """The kernel that `__global__` at this place defines, unless it only declares one."""
    start = max(code.rfind(each, 0, at) for each in ";{}") + 1
    name = next((f for f in _CALLED.finditer(code, at) if f[1] not in _NOT_A_NAME), None)
    if not name:
        return None, []
    close = _closing(code, name.end() - 1, "()")
    head, body = code[start : name.start()], re.compile("[;{]").search(code, close)
    # With C linkage, a kernel named `sqrt` would clash with the C library's.
    linkage = re.compile(r'\bextern\s*"C"').search(text, start, name.start())
    edits = [_blanked(*linkage.span())] if linkage else []
    if not body or body[0] == ";":
        return None, edits
    declared = list(_parameters(code[name.end() : close]))
    statements = code[body.start() : _closing(code, body.start(), "{}")]
    kind = _stated_kind(head, statements)
    if kind == "":
        raise NotModelledError(f"{_line_at(text, at)}: this mix of cores is not modelled")
    listed = ", ".join(f'{{"{own}", {own}}}' for own, _ in declared if own)
    number, is_inferred = (
        KINDS.index(kind or _inferred_kind(code, own_code, statements)),
        int(kind is None),
    )
    entry = f' ::npu_model::enter("{name[1]}", {number}, {is_inferred}, {{{listed}}});'
    names = tuple(own or f"parameter {n + 1}" for n, (own, _) in enumerate(declared))
    types, is_template = tuple(each for _, each in declared), bool(re.search(r"\btemplate\b", head))
    edits.append(_Edit(body.end(), body.end(), entry))
    return Kernel(namespace + name[1], names, types, is_template, KINDS[number]), edits


def _parameters(text: str) -> Iterator[tuple[str, str]]:
    """Each one's name and type. A parameter with no name, or a pack, has the name ""."""
    depth, parts = 0, [""]
    for letter in text:
        depth += _BRACKETS.get(letter, 0)
        if letter == "," and not depth:
            parts.append("")
        else:
            parts[-1] += letter
    for part in parts:
        part = re.sub(r"\[\[.*?\]\]|__attribute__\s*\(\(.*?\)\)|=.*", "", part, flags=re.S).strip()
        found = re.fullmatch(r"(.*[\s*&>])(\w+)", part, re.DOTALL)
        if found and not _NO_NAME.fullmatch(part):
            yield found[2], " ".join(found[1].split())
        elif part not in ("", "void"):
            yield "", part


def _stated_kind(head: str, body: str) -> str | None:
    """None if the source does not say, and "" for a mix that no chip has."""
    if found := re.search(r"__mix__\s*\(([^()]*)\)", head):
        return _KIND_OF_MIX.get("".join(found[1].split()), "")
    if found := re.search(r"\b__(vector|cube)__\b", head):
        return found[1]
    if found := _TASK_TYPE.search(body):
        return _KIND_OF_TASK_TYPE.get(found[1], "vector")
    return None


def _inferred_kind(code: str, own_code: str, statements: str) -> str:
    """By the calls that the kernel can reach, as the vendor's compiler does."""
    if CUBE_ONLY in code:
        return "cube"
    if not _USES_CUBE.search(own_code):
        return "vector"
    definitions, reached = _definitions(own_code), [statements]
    for text in reached:
        for name in set(re.findall(r"\w+", text)):
            reached += definitions.pop(name, ())
    if not any(map(_USES_CUBE.search, reached)):
        return "vector"
    return "mix_1_2" if any(map(_USES_VECTOR.search, reached)) else "cube"


def _definitions(code: str) -> dict[str, list[str]]:
    """The text of each function, class and alias outside classes. A class has its methods'."""
    found: dict[str, list[str]] = {}
    start = 0
    while end := re.compile("[;{}]").search(code, start):
        head, stop = code[start : end.start()], end.end()
        if end[0] == "{" and not re.search(r"(\bnamespace\b[\s\w:]*|\bextern\s*)$", head):
            stop = _closing(code, end.start(), "{}") + 1
        if "__global__" not in head:
            for name in set(filter(None, itertools.chain(*_DEFINED.findall(head)))):
                found.setdefault(name, []).append(code[start:stop])
        start = stop
    return found
