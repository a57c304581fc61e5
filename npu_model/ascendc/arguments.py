"""A launch's arguments, as the program is sent them, and the C++ that takes them in."""

import dataclasses
import math
import numbers
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  It lets NumPy read "bfloat16".
import numpy as np
import numpy.typing as npt

from npu_model.arguments import whole_number
from npu_model.ascendc.rewriting import Kernel

MAX_FIELDS = 20_000
MAX_TENSOR_BYTES = 2**31 - 2**27

# As `Tag` in request.cpp.
_NULL, _WRITTEN, _EMPTY, _SIGNED, _UNSIGNED, _REAL, _FIELDS, _BYTES = range(8)
_POINTER = "npu_model_kernel"


@dataclasses.dataclass(frozen=True, eq=False)
class Empty:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def empty(shape: int | Sequence[int], dtype: npt.DTypeLike) -> Empty:
    """GM that nothing has written, for a kernel's output or workspace.

    Args:
        shape: That of the array in `Launch.outputs`.
        dtype: Its type, such as "float16" or "bfloat16".
    """
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    found = np.dtype(dtype)
    if not _holds_numbers(found):
        raise TypeError(f"dtype must be a type of numbers; got {dtype!r}")
    return Empty(tuple(whole_number("each size of shape", size, least=0) for size in sizes), found)


def _holds_numbers(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcV" and not dtype.hasobject and dtype.itemsize > 0


class Request:
    """What the program is asked to launch.

    Attributes:
        kernel: Its place in the launcher's list, or -1 for the program's own main.
        numbers: All that is sent: the head, then three numbers for each value.
        arrays: What lies in GM, by allocation.
        allocations: The allocation of each parameter that is given an array.
        names: The first such parameter of each allocation.
        fields: For each parameter that is given a dict, its fields as C++ names them.
    """

    def __init__(self, kernel: int, blocks: int, kind: int, tiling_key: int) -> None:
        self.kernel = kernel
        self.numbers = [kernel, blocks, kind, _signed(tiling_key)]
        self.arrays: list[npt.NDArray[Any] | Empty] = []
        self.allocations: dict[str, int] = {}
        self.names: dict[int, str] = {}
        self.fields: dict[str, list[str]] = {}
        self._described: list[tuple[str, str]] = []
        self._placed: dict[int, int] = {}  # by the identity of what was given

    def add_arguments(self, kernel: Kernel, arguments: Mapping[str, Any]) -> None:
        if not isinstance(arguments, Mapping):
            came = type(arguments).__name__
            raise TypeError(f"arguments must map the kernel's parameters to values; got a {came}")
        if set(arguments) != set(kernel.parameters):
            raise ValueError(
                f"{kernel.name} takes {', '.join(kernel.parameters) or 'no arguments'}; "
                f"got {', '.join(map(str, arguments)) or 'none'}"
            )
        for name, spelt in zip(kernel.parameters, kernel.types, strict=True):
            self._add(name, arguments[name], is_pointer="*" in spelt)
        for name in kernel.parameters:
            if isinstance(arguments[name], Mapping):
                self.fields[name] = []
                for path, value in _leaves(name, "", arguments[name]):
                    self.fields[name].append(path)
                    self._add_number(name + path, value)
                    if len(self.fields[name]) > MAX_FIELDS:
                        raise ValueError(f"{name} may hold at most {MAX_FIELDS:,} numbers")

    def rejection(self, value: int, expected: str) -> Exception:
        name, came = self._described[value]
        return ValueError(f"{name} must be {expected}; got {came}")

    def _append(self, name: str, came: str, tag: int, first: int = 0, second: int = 0) -> None:
        self._described.append((name, came))
        self.numbers += (tag, first, second)

    def _add(self, name: str, value: Any, *, is_pointer: bool) -> None:
        if value is None:
            self._append(name, "None", _NULL)
        elif isinstance(value, Mapping):
            self._append(name, "a dict", _FIELDS)
        elif isinstance(value, bytes | bytearray):
            self._append(name, f"{len(value)} bytes", _BYTES, len(self.arrays), len(value))
            self.arrays.append(np.frombuffer(value, np.uint8))
        elif isinstance(value, Empty) or np.ndim(value) or (is_pointer and hasattr(value, "shape")):
            self._add_array(name, value)
        else:
            self._add_number(name, value)

    def _add_array(self, name: str, value: Any) -> None:
        """One object given for two parameters is one tensor in GM."""
        if not hasattr(value, "dtype"):
            came = type(value).__name__
            raise TypeError(f"{name} must be an array, whose type says its bytes; got a {came}")
        array = value if isinstance(value, Empty) else np.asarray(value)
        if not _holds_numbers(array.dtype):
            raise TypeError(f"{name} must hold numbers; got an array of {array.dtype}")
        if array.nbytes > MAX_TENSOR_BYTES:
            raise ValueError(f"{name} may have {MAX_TENSOR_BYTES:,} bytes; got {array.nbytes:,}")
        if not isinstance(array, Empty):
            array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        number = self.allocations[name] = self._placed.setdefault(id(value), len(self.arrays))
        if number == len(self.arrays):
            self.arrays.append(array)
            self.names[number] = name
        tag = _EMPTY if isinstance(array, Empty) else _WRITTEN
        self._append(name, f"an array of {array.nbytes} bytes", tag, number, array.nbytes)

    def _add_number(self, name: str, value: Any) -> None:
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, numbers.Integral) and -(2**63) <= int(number) < 2**64:
            tag = _SIGNED if number < 0 else _UNSIGNED
            self._append(name, str(number), tag, _signed(int(number)))
        elif isinstance(number, float):
            self._append(name, str(number), _REAL, *struct.unpack("q", struct.pack("d", number)))
        else:
            raise TypeError(f"{name} must be a number of at most 64 bits; got {value!r}")


def _signed(word: int) -> int:
    return word - (word >= 2**63) * 2**64


def _leaves(name: str, path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            # The name becomes part of the program's text.
            if not (isinstance(key, str) and re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII)):
                raise ValueError(f"the keys of {name}{path} must be names of fields; got {key!r}")
            yield from _leaves(name, f"{path}.{key}", item)
    elif isinstance(value, list | tuple) or np.ndim(value):
        for index, item in enumerate(value):
            yield from _leaves(name, f"{path}[{index}]", item)
    else:
        yield path, value


def launcher(
    entries: Mapping[str, Kernel],
    kernel: Kernel | None,
    fields: Mapping[str, list[str]],
    structs: Mapping[str, str],
) -> str:
    """C++ that launches one of `entries` before main starts, if Python asks for that.

    `entries` has each kernel under its name and template arguments. `fields` are those of
    `kernel`'s dicts. `structs` has the struct behind each pointer to bytes.
    """
    lines = ['# 1 "<the arguments>"']
    lines += (pointer_to(entry, each, n) for n, (entry, each) in enumerate(entries.items()))
    lines += ["static int npu_model_launcher = [] {", "namespace request = ::npu_model::request;"]
    for number, entry in enumerate(entries):
        lines.append(f"if (request::kernel() == {number}) {{")
        # The struct behind a pointer is named as the kernel sees it.
        lines.append(_using(entry))
        lines.append(f"auto values = request::arguments({_POINTER}{number});")
        for name, paths in fields.items():
            assert kernel is not None
            lines += _filling(kernel.parameters.index(name), paths, structs.get(name, "void"))
        lines.append(f"request::run({_POINTER}{number}, values); }}")
    return "\n".join([*lines, "request::kernel(); return 0; }();", ""])


def pointer_to(entry: str, kernel: Kernel, number: int = 0) -> str:
    """C++ for a pointer to a kernel. Its type tells it from other functions of the same name."""
    pointer = f"{_POINTER}{number}"
    scope = kernel.name.rpartition("::")[0]
    if kernel.is_template:
        return f"auto {pointer} = [] {{ {_using(entry)} return &{entry}; }}();"
    # The parameters' types are named as the kernel sees them.
    alias = f"using {pointer}_type = void (*)({', '.join(kernel.types)});"
    if scope:
        return f"namespace {scope} {{ {alias} }} {scope}::{pointer}_type {pointer} = &{entry};"
    return f"{alias} {pointer}_type {pointer} = &{entry};"


def _using(entry: str) -> str:
    scopes = entry.partition("<")[0].split("::")[:-1]
    return "".join(f"using namespace {'::'.join(scopes[: n + 1])};" for n in range(len(scopes)))


def _filling(place: int, paths: Sequence[str], behind: str) -> Iterator[str]:
    yield f"{{ auto& argument = std::get<{place}>(values);"
    yield f"static request::StructOf<std::decay_t<decltype(argument)>, {behind}> given{{}};"
    for path in paths:
        for found in re.finditer(r"\[(\d+)\]", path):
            array = f"given{path[: found.start()]}"
            message = f"{array.removeprefix('given.')} is given more values than it holds"
            yield f'static_assert({found[1]} < sizeof({array}) / sizeof({array}[0]), "{message}");'
        yield f"given{path} = request::value<std::decay_t<decltype(given{path})>>();"
    yield "request::give(argument, given); }"
