"""Reading C++ as text, for what the vendor's build also takes from the text."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from npu_model.ascendc.operators.type_codes import codes

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.BitOr: operator.or_,
}
_DEEPEST = 16  # constants that are defined by other constants


def code_of(path: Path) -> str:
    """A file's text without its comments."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    return _COMMENT_OR_STRING.sub(lambda found: found[1] or " ", text)


def split_arguments(text: str, start: int) -> tuple[list[str], int]:
    """The arguments that follow the parenthesis before `start`, and where they end."""
    arguments, depth = [], 0
    for mark in re.compile(r"[(),]").finditer(text, start):
        depth += {"(": 1, ")": -1, ",": 0}[mark[0]]
        if depth < 0 or (depth == 0 and mark[0] == ","):
            arguments.append(text[start : mark.start()].strip())
            start = mark.end()
        if depth < 0:
            break
    return [argument for argument in arguments if argument], start


def uses(macro: str, text: str) -> Iterator[tuple[re.Match[str], list[str]]]:
    """Each use of a macro whose name matches the pattern `macro`, with its arguments."""
    for found in re.finditer(rf"\b{macro}\s*\(", text):
        yield found, split_arguments(text, found.end())[0]


def with_constants(expression: str, text: str, depth: int = 0) -> str:
    """The expression, with each constant replaced by its last definition in `text`."""

    def defined(name: re.Match[str]) -> str:
        pattern = (
            rf"\b(?:constexpr|const|enum)\b[^;()]*?\b{name[1]}\s*(?:=\s*([^;,}}]+)|{{([^;}}]+)}})"
        )
        found = re.findall(pattern, text) if depth < _DEEPEST else []
        return f"({with_constants(''.join(found[-1]), text, depth + 1)})" if found else name[0]

    return re.sub(r"(?:\b\w+::)*\b([A-Za-z_]\w*)\b", defined, expression)


def integer(expression: str, text: str) -> int | None:
    """The value of a simple constant expression, or None if it is anything more."""
    names = {"true": 1, "false": 0, **codes()}

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return names[name.removeprefix("C_")]
            case ast.BinOp(left, sign, right):
                return _OPERATORS[type(sign)](value(left), value(right))
        raise KeyError(node)

    plain = re.sub(r"static_cast<\w+>|\bge::", "", with_constants(expression, text))
    plain = re.sub(r"\b(0[xX][\da-fA-F]+|\d+)[uUlL]+\b", r"\1", plain)
    try:
        return value(ast.parse(" ".join(plain.split()), mode="eval").body)
    except (SyntaxError, KeyError, ZeroDivisionError):
        return None
