"""torch.save's files, read without torch: a zip of one pickle and the tensors' storages.

The pickle is interpreted as plain data: nothing is imported, and nothing it names is run.
`pickle.Unpickler` with a list of allowed names would still let a few bytes claim gigabytes, or
hash a tuple nested deeply enough to crash Python.
"""

import math
import pickletools
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_model.dumps.forms import Shape, Values, as_dtype
from npu_model.dumps.guards import (
    MAX_ARRAYS,
    MAX_UNPACKED_BYTES,
    checked_members,
    require_plausible,
    require_within,
)

MAX_PICKLE_BYTES = 2**20

_MAX_AXES, _MAX_NAME_LENGTH = 32, 512
_STORAGES = {
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "Char": "int8",
    "Byte": "uint8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Bool": "bool",
}

_LITERALS = frozenset(
    {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"}
    | {"BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"}
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TAKEN = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype[Any]


class _Tensor(NamedTuple):
    """A view of a storage, counted in values."""

    storage: _Storage
    offset: int
    shape: Shape
    strides: Shape
    negated: bool


def read_pt(path: Path) -> dict[str, Values]:
    """Tensors and numbers by their dotted place in dicts and lists. A lone tensor is called ""."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(
                "it is not the zip that torch.save has written since torch 1.6; save it again"
            )
    with zipfile.ZipFile(path) as archive:
        members = {m.filename: m for m in checked_members(archive, MAX_UNPACKED_BYTES)}
        roots = [name.removesuffix("data.pkl") for name in members if name.endswith("/data.pkl")]
        if len(roots) != 1:
            raise EOFError(f"it has {len(roots)} data.pkl files, not one")

        def read(name: str, limit: int = MAX_UNPACKED_BYTES) -> bytes:
            if (member := members.get(roots[0] + name)) is None:
                raise EOFError(f"it lacks {name[:80]!r}")
            require_within(member.file_size, limit, f"bytes of {name}")
            with archive.open(member) as file:
                return file.read(member.file_size)

        if roots[0] + "byteorder" in members and read("byteorder") != b"little":
            raise ValueError("it was saved on a big-endian machine; save it as .npy there")
        leaves = _leaves(_interpret(read("data.pkl", MAX_PICKLE_BYTES), _names(), _storage))
        tensors = [leaf for leaf in leaves.values() if isinstance(leaf, _Tensor)]
        # Views can repeat one stored value without end.
        size = sum(math.prod(t.shape) * t.storage.dtype.itemsize for t in tensors)
        require_within(size, MAX_UNPACKED_BYTES, "bytes of tensors")
        require_plausible(size, path)
        data = {key: read(f"data/{key}") for key in {tensor.storage.key for tensor in tensors}}
    return {
        name: _values(leaf, data[leaf.storage.key]) if isinstance(leaf, _Tensor) else np.array(leaf)
        for name, leaf in leaves.items()
    }


def _names() -> dict[str, Any]:
    untyped = ("uint16", "uint32", "uint64")
    return {
        "collections.OrderedDict": lambda: {},
        "torch.Size": lambda sizes: sizes,
        "torch._utils._rebuild_tensor_v2": _tensor,
        "torch._utils._rebuild_tensor_v3": _tensor_with_type,
        "torch._utils._rebuild_parameter": lambda tensor, requires_grad, hooks: tensor,
        "torch_npu.utils.storage._rebuild_npu_tensor": _tensor_from_npu,
        "torch_npu.npu._format.Format": lambda number: None,
        "torch.storage.UntypedStorage": as_dtype("uint8"),
        **{f"torch.{name}Storage": as_dtype(dtype) for name, dtype in _STORAGES.items()},
        **{f"torch.{name}": as_dtype(name) for name in (*_STORAGES.values(), *untyped)},
    }


def _storage(identifier: Any) -> _Storage:
    match identifier:
        case ("storage", np.dtype() as dtype, str(key), _, _):
            return _Storage(key, dtype)
    raise TypeError


def _tensor(
    storage: Any, offset: Any, shape: Any, strides: Any, grad: Any, hooks: Any, flags: Any = None
) -> _Tensor:
    if not (isinstance(storage, _Storage) and len(shape) == len(strides) <= _MAX_AXES):
        raise TypeError
    if not all(type(size) is int and 0 <= size < 2**48 for size in (offset, *shape, *strides)):
        raise TypeError
    return _Tensor(storage, offset, tuple(shape), tuple(strides), bool((flags or {}).get("neg")))


def _tensor_with_type(storage: Any, *rest: Any) -> _Tensor:
    if not isinstance(rest[5], np.dtype):
        raise TypeError
    return _tensor(storage._replace(dtype=rest[5]), *rest[:5], *rest[6:])


def _tensor_from_npu(*fields: Any) -> _Tensor:
    """torch_npu stores the values row-major. Its last field is the format that the device had."""
    return _tensor(*fields[:-1])


def _leaves(root: Any) -> dict[str, Any]:
    leaves, pending, entries = {}, [("", root)], 0
    while pending:
        name, node = pending.pop()
        is_container = type(node) in (dict, list, tuple)
        # A list may hold itself, or another list twice at each of many levels.
        entries += len(node) if is_container else 0
        require_within(entries, MAX_ARRAYS, "or more entries")
        if isinstance(node, _Tensor) or _is_number(node) or _is_numbers(node):
            if name in leaves:
                raise ValueError(f"it holds two arrays called {name!r}; keep one")
            leaves[name] = node
        elif is_container:
            for key, child in reversed(node.items() if type(node) is dict else [*enumerate(node)]):
                require_within(len(name) + len(str(key)), _MAX_NAME_LENGTH, "characters in a name")
                pending.append((f"{name}.{key}" if name else str(key), child))
    return leaves


def _is_number(node: Any) -> bool:
    return isinstance(node, float) or (isinstance(node, int) and abs(node) < 2**63)


def _is_numbers(node: Any) -> bool:
    """A list of numbers, such as sequence lengths, is one array."""
    return type(node) in (list, tuple) and len(node) > 0 and all(map(_is_number, node))


def _values(tensor: _Tensor, data: bytes) -> Values:
    dtype = tensor.storage.dtype
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    steps = zip(tensor.shape, tensor.strides, strict=True)
    last = tensor.offset + sum((size - 1) * stride for size, stride in steps)
    if (last + 1) * dtype.itemsize > len(data):
        raise EOFError(f"a tensor of shape {tensor.shape} reaches past its {len(data):,} bytes")
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    array = np.ndarray(tensor.shape, dtype, data, tensor.offset * dtype.itemsize, strides).copy()
    return np.negative(array, out=array) if tensor.negated and dtype.kind != "b" else array


def _interpret(data: bytes, names: Mapping[str, Any], stored: Callable[[Any], Any]) -> Any:
    """The pickled value.

    Args:
        data: The pickle.
        names: What stands in for each "module.name" that it may mention.
        stored: Resolves a persistent id.
    """
    machine = _PickleMachine(names, stored)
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


class _PickleMachine:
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
