"""torch.save's files, read without torch: a zip of one pickle and the tensors' storages."""

import functools
import math
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_model.dumps.forms import Shape, Values, as_dtype
from npu_model.dumps.guards import (
    MAX_ARRAYS,
    MAX_UNPACKED_BYTES,
    Unreadable,
    checked_members,
    require_plausible,
    require_within,
)
from npu_model.dumps.unpickling import MAX_STEPS, Foreign, interpret

# NumPy arrays, unlike tensors, are stored within the pickle.
MAX_PICKLE_BYTES = 2**28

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
_UNTYPED = (
    *("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz"),
)
_NUMPY = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(_reconstruct|scalar|_frombuffer)")
_SPECIAL_TENSORS = {
    "sparse": "a sparse tensor; save its .to_dense()",
    "qtensor": "a quantized tensor; save its .dequantize() or .int_repr()",
    "nested": "a nested tensor; save its .unbind()",
    "meta": "a tensor on the meta device, which has no values",
}


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype[Any] | Foreign


class _Tensor(NamedTuple):
    """A view of a storage, counted in values."""

    key: str
    dtype: np.dtype[Any]
    offset: int
    shape: Shape
    strides: Shape
    negated: bool


def read_pt(path: Path) -> dict[str, Values | Unreadable]:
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
        pickled = read("data.pkl", MAX_PICKLE_BYTES)
        leaves = _leaves(interpret(pickled, _names(), _storage), len(pickled))
        tensors = [leaf for leaf in leaves.values() if isinstance(leaf, _Tensor | np.ndarray)]
        # Views can repeat one stored value without end.
        size = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)
        require_within(size, MAX_UNPACKED_BYTES, "bytes of tensors")
        require_plausible(size, path)
        storage = functools.cache(lambda key: read(f"data/{key}"))
        return {name: _item(leaf, storage) for name, leaf in leaves.items()}


def _item(leaf: Any, storage: Callable[[str], bytes]) -> Values | Unreadable:
    try:
        if isinstance(leaf, _Tensor):
            return _values(leaf, storage(leaf.key))
    except (EOFError, zipfile.BadZipFile) as error:
        return Unreadable(f"the file is truncated or damaged ({error}); save or copy it again")
    if isinstance(leaf, np.ndarray):
        return leaf.astype(leaf.dtype.newbyteorder("="), order="C")
    return leaf if isinstance(leaf, Unreadable) else np.array(leaf)


def _names() -> dict[str, Any]:
    # Cached, since a pickle may use one long string any number of times.
    as_bytes = functools.cache(lambda text: text.encode("latin1"))
    return {
        "collections.OrderedDict": lambda: {},
        "collections.defaultdict": lambda *factory: {},
        # How pickle's protocol 2, which torch.save uses, spells bytes. Only text is hashed.
        "_codecs.encode": lambda text, encoding: as_bytes(str.__str__(text)),
        "__builtin__.bytes": lambda *none: b"",
        "torch.Size": lambda sizes: sizes,
        "torch._utils._rebuild_tensor_v2": _tensor,
        "torch._utils._rebuild_tensor_v3": _tensor_with_type,
        "torch._utils._rebuild_parameter": lambda tensor, requires_grad, hooks: tensor,
        "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
        "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
        "torch._utils._rebuild_device_tensor_from_cpu_tensor": _tensor_from_device,
        "torch._utils._rebuild_device_tensor_from_numpy": _tensor_from_device,
        "torch_npu.utils.storage._rebuild_npu_tensor": _tensor_from_npu,
        "torch_npu.npu._format.Format": lambda number: None,
        "torch.storage.UntypedStorage": as_dtype("uint8"),
        **{f"torch.{name}Storage": as_dtype(dtype) for name, dtype in _STORAGES.items()},
        **{f"torch.{name}": as_dtype(name) for name in (*_STORAGES.values(), *_UNTYPED)},
    }


def _storage(identifier: Any) -> _Storage:
    match identifier:
        case ("storage", np.dtype() | Foreign() as dtype, str(key), _, _):
            return _Storage(key, dtype)
    raise TypeError


def _tensor(
    storage: Any, offset: Any, shape: Any, strides: Any, grad: Any, hooks: Any, flags: Any = None
) -> _Tensor | Unreadable:
    if not (isinstance(storage, _Storage) and len(shape) == len(strides) <= _MAX_AXES):
        raise TypeError
    if not all(type(size) is int and 0 <= size < 2**48 for size in (offset, *shape, *strides)):
        raise TypeError
    if isinstance(storage.dtype, Foreign):
        return Unreadable(f"its type, {storage.dtype.name}, is not read; save it as float32")
    negated = bool((flags or {}).get("neg"))
    return _Tensor(storage.key, storage.dtype, offset, tuple(shape), tuple(strides), negated)


def _tensor_with_type(storage: Any, *rest: Any) -> _Tensor | Unreadable:
    if not isinstance(rest[5], np.dtype | Foreign):
        raise TypeError
    return _tensor(storage._replace(dtype=rest[5]), *rest[:5], *rest[6:])


def _tensor_with_attributes(rebuild: Any, kind: Any, arguments: Any, attributes: Any) -> Any:
    """`rebuild` is one of the stand-ins of `_names`, or a `Foreign`, so no file's code is run."""
    return rebuild(*arguments)


def _tensor_from_device(data: Any, dtype: Any, device: Any, requires_grad: Any) -> Any:
    """A device that has no storages, such as a TPU, saves a copy of the values."""
    return data


def _tensor_from_npu(*fields: Any) -> _Tensor | Unreadable:
    """torch_npu stores the values row-major. Its last field is the format that the device had."""
    return _tensor(*fields[:-1])


def _leaves(root: Any, pickle_bytes: int) -> dict[str, Any]:
    most_entries = min(max(pickle_bytes, MAX_ARRAYS), MAX_STEPS)
    leaves: dict[str, Any] = {}
    pending, entries = [("", root)], 0
    while pending:
        name, node = pending.pop()
        if isinstance(node, Foreign):
            node = node.items or _foreign_item(node)
        is_container = type(node) in (dict, list, tuple)
        # A list may hold itself, or another list twice at each of many levels.
        entries += len(node) if is_container else 0
        require_within(entries, most_entries, "or more entries")
        require_within(len(leaves), MAX_ARRAYS, "or more arrays")
        is_item = isinstance(node, _Tensor | Unreadable | np.ndarray)
        if is_item or _is_number(node) or _is_numbers(node):
            twice = Unreadable("two items of the file have this name; rename one")
            leaves[name] = twice if name in leaves else node
        elif is_container:
            for key, child in reversed(node.items() if type(node) is dict else [*enumerate(node)]):
                require_within(len(name) + len(str(key)), _MAX_NAME_LENGTH, "characters in a name")
                pending.append((f"{name}.{key}" if name else str(key), child))
    return leaves


def _foreign_item(node: Foreign) -> Values | Unreadable:
    if found := _NUMPY.fullmatch(node.name):
        try:
            return _numpy_array(found[1], node)
        except (ValueError, TypeError, LookupError, AttributeError):
            return Unreadable("it is a NumPy array of something other than real numbers")
    if not node.name.startswith("torch._utils._rebuild"):
        return Unreadable(
            f"its pickle asks for {node.name!r}, which is never run; save plain tensors, or dicts "
            "and lists of them, such as a module's state_dict()",
            is_array=False,
        )
    known = (what for word, what in _SPECIAL_TENSORS.items() if word in node.name)
    return Unreadable(f"it is {next(known, 'a subclass of Tensor; save a plain tensor')}")


def _numpy_array(function: str, call: Foreign) -> Values:
    """A view of the bytes from which this function of NumPy's would have built an array."""
    if function == "scalar":
        (kind, data), shape, is_fortran = call.arguments, (), False
    elif function == "_frombuffer":
        data, kind, shape, order = call.arguments
        is_fortran = order == "F"
    else:
        _, shape, kind, is_fortran, data = call.state
    if not re.fullmatch(r"[<>|=][fiub][1248]", code := kind.state[1] + kind.arguments[0]):
        raise TypeError
    return np.frombuffer(data, code).reshape(shape, order="F" if is_fortran else "C")


def _is_number(node: Any) -> bool:
    return isinstance(node, float) or (isinstance(node, int) and abs(node) < 2**63)


def _is_numbers(node: Any) -> bool:
    """A list of numbers, such as sequence lengths, is one array."""
    return type(node) in (list, tuple) and len(node) > 0 and all(map(_is_number, node))


def _values(tensor: _Tensor, data: bytes) -> Values:
    dtype = tensor.dtype
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    steps = zip(tensor.shape, tensor.strides, strict=True)
    last = tensor.offset + sum((size - 1) * stride for size, stride in steps)
    if (last + 1) * dtype.itemsize > len(data):
        raise EOFError(f"a tensor of shape {tensor.shape} reaches past its {len(data):,} bytes")
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    array = np.ndarray(tensor.shape, dtype, data, tensor.offset * dtype.itemsize, strides).copy()
    return np.negative(array, out=array) if tensor.negated and dtype.kind != "b" else array
