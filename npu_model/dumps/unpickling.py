"""Reads a pickle as plain data: nothing is imported, and nothing that it names is run.

`pickle.Unpickler` with a list of allowed names would still let a few bytes claim gigabytes, or
hash a tuple nested deeply enough to crash Python.
"""

import dataclasses
import pickletools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from npu_model.dumps.guards import require_within

MAX_STEPS = 2**20

_LITERALS = frozenset(
    {"BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
    | {"BINBYTES", "SHORT_BINBYTES", "BYTEARRAY8"}
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TAKEN = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_ARGUMENT_COUNTS = {"REDUCE": 1, "NEWOBJ": 1, "NEWOBJ_EX": 2}
_LONGEST_NAME, _LONGEST_KEY = 80, 256


@dataclasses.dataclass(eq=False)
class Foreign:
    """An unknown class or function, or the record of a call to one, which is never made.

    Attributes:
        name: Its module and name.
        arguments: What it would have been called with.
        state: The attributes that the result would have been given.
        items: What would have been put in the result, if that is a kind of dict or list.
    """

    name: str
    arguments: Any = ()
    state: Any = None
    items: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, *arguments: Any) -> "Foreign":
        return Foreign(self.name, arguments)

    def extend(self, values: list[Any]) -> None:
        self.items.update((str(n), x) for n, x in enumerate(values, start=len(self.items)))


def interpret(data: bytes, names: Mapping[str, Any], stored: Callable[[Any], Any]) -> Any:
    """The pickled value. The keys of its dicts become strings.

    Args:
        data: The pickle.
        names: What stands in for each known "module.name". Any other becomes a `Foreign`.
        stored: Resolves a persistent id.
    """
    machine = _PickleMachine(names, stored)
    try:
        # Python warns about bad escapes in a damaged name.
        with warnings.catch_warnings(action="ignore"):
            for count, (operation, argument) in enumerate(_operations(data)):
                require_within(count, MAX_STEPS, "or more pickled items")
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


class _PickleMachine:
    def __init__(self, names: Mapping[str, Any], stored: Callable[[Any], Any]) -> None:
        self.names, self.stored = names, stored
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.keys = 0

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
                self._set_items(stack[-1], items[::2], items[1::2])
            case "EMPTY_SET":
                stack.append(Foreign("set"))
            case "FROZENSET":
                stack.append(Foreign("frozenset", self._take(operation)))
            case "ADDITEMS" | "POP_MARK":
                self._take(operation)
            case "POP":
                stack.pop()
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "GLOBAL":
                stack.append(self._named(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                name = stack.pop()
                stack.append(self._named(stack.pop(), name))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                arguments = [stack.pop() for _ in range(_ARGUMENT_COUNTS[operation])][-1]
                stack.append(stack.pop()(*arguments))
            case "BINPERSID":
                stack.append(self.stored(stack.pop()))
            case "BUILD":
                # A known object's attributes, such as a state dict's _metadata, are not needed.
                state = stack.pop()
                if isinstance(stack[-1], Foreign):
                    stack[-1].state = state
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"its pickle uses {operation}, which torch.save does not write")

    def _take(self, operation: str) -> list[Any]:
        start = -_TAKEN[operation] if operation in _TAKEN else self.marks.pop()
        items, self.stack[start:] = self.stack[start:], []
        return items

    def _set_items(self, target: Any, keys: list[Any], values: list[Any]) -> None:
        held = target.items if isinstance(target, Foreign) else target
        for key, value in zip(keys, values, strict=True):
            # The keys 1 and "1" have one spelling, and neither may replace the other.
            if (name := _spelled(key)) is None or name in held:
                self.keys += 1
                name = f"{name or 'key'}#{self.keys}"
            held[name] = value

    def _named(self, module: str, name: str) -> Any:
        full = ".".join((module, name))
        return self.names[full] if full in self.names else Foreign(full[:_LONGEST_NAME])


def _spelled(key: Any) -> str | None:
    """A plain key, or a flat tuple of them with dots between, as text."""
    parts = key if type(key) is tuple and 0 < len(key) <= _LONGEST_NAME else (key,)
    if all(isinstance(part, str | int | float | None) for part in parts):
        return ".".join(str(part)[:_LONGEST_KEY] for part in parts)[:_LONGEST_KEY]
    return None
