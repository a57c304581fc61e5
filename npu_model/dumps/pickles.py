"""Interprets a pickle as plain data. Nothing is imported, and nothing it names is run.

`pickle.Unpickler` with a list of allowed names would still let a few bytes claim gigabytes, or
hash a tuple nested deeply enough to crash Python.
"""

import pickletools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_LITERALS = frozenset(
    {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
    | {"BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"}
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TAKEN = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}


def interpret(data: bytes, names: Mapping[str, Any], stored: Callable[[Any], Any]) -> Any:
    """The pickled value.

    Args:
        data: The pickle.
        names: What stands in for each "module.name" that it may mention.
        stored: Resolves a persistent id.
    """
    machine = _Machine(names, stored)
    try:
        # Python warns about bad escapes in a damaged name.
        with warnings.catch_warnings(action="ignore"):
            for operation, argument in _operations(data):
                machine.step(operation, argument)
        return machine.stack.pop()
    except (LookupError, TypeError, AttributeError) as error:
        raise EOFError(f"its pickle is malformed: {type(error).__name__}") from None


def _operations(data: bytes) -> Iterator[tuple[str, Any]]:
    try:
        for code, argument, _ in pickletools.genops(data):
            yield code.name, argument
    except ValueError as error:
        raise EOFError(f"its pickle is malformed: {str(error)[:80]}") from None


class _Machine:
    def __init__(self, names: Mapping[str, Any], stored: Callable[[Any], Any]) -> None:
        self.names, self.stored = names, stored
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, operation: str, argument: Any) -> None:
        stack = self.stack
        match operation:
            case _ if operation in _LITERALS:
                stack.append(argument)
            case _ if operation in _CONSTANTS:
                stack.append(_CONSTANTS[operation])
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if operation == "EMPTY_LIST" else {})
            case "MARK":
                self.marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(operation)))
            case "APPEND" | "APPENDS":
                items = self._take(operation)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(operation)
                if not all(isinstance(key, str | int) for key in items[::2]):
                    raise ValueError("it has a dict whose keys are not strings or whole numbers")
                stack[-1].update(zip(map(str, items[::2]), items[1::2], strict=True))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "GLOBAL":
                stack.append(self._named(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                name = stack.pop()
                stack.append(self._named(stack.pop(), name))
            case "REDUCE":
                arguments = stack.pop()
                stack.append(stack.pop()(*arguments))
            case "BINPERSID":
                stack.append(self.stored(stack.pop()))
            case "BUILD":
                # Attributes, such as a state dict's _metadata.
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"its pickle uses {operation}, which plain tensors do not need")

    def _take(self, operation: str) -> list[Any]:
        start = -_TAKEN[operation] if operation in _TAKEN else self.marks.pop()
        items, self.stack[start:] = self.stack[start:], []
        return items

    def _named(self, module: str, name: str) -> Any:
        full = ".".join((module, name))
        if full not in self.names:
            raise ValueError(
                f"its pickle asks for {full[:80]!r}, which is never run; save plain tensors, or "
                "dicts and lists of them"
            )
        return self.names[full]
