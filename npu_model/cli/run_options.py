"""Turns the options of `run` into macros and a kernel's arguments, and saves its outputs."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npu_model import dumps
from npu_model.arguments import one_of
from npu_model.ascendc import Launch, Source, empty
from npu_model.dumps.forms import as_dtype
from npu_model.files import require_writable

_SHAPE = re.compile(r"-?\d+([,x]-?\d+)*")
_WORDS = {"null": None, "true": True, "false": False}


def macros(texts: Sequence[str]) -> dict[str, str]:
    return {
        name: value if equals else "1" for name, equals, value in (t.partition("=") for t in texts)
    }


def span_of(text: str | None, plot: Path | None) -> tuple[float, float] | None:
    if text is None:
        return None
    if plot is None:
        raise ValueError("--span is for --plot")
    with contextlib.suppress(ValueError):
        begin, end = map(float, text.split(":"))
        if 0 <= begin < end < math.inf:
            return begin, end
    raise ValueError(f"--span takes FROM:TO in microseconds, such as 10:20; got {text!r}")


def saved_outputs(texts: Sequence[str]) -> dict[str, Path]:
    saved = {name: Path(path) for name, path in (pair("--save", text) for text in texts)}
    for path in saved.values():
        require_writable(path)
        one_of("the ending of a file for --save", path.suffix, (".npy", ".bin"))
    return saved


def save_outputs(launch: Launch, saved: Mapping[str, Path]) -> None:
    arrays: dict[str, Any] = {}
    for name, value in launch.outputs.items():
        is_list = isinstance(value, list)
        arrays |= (
            {f"{name}[{n}]": item for n, item in enumerate(value)} if is_list else {name: value}
        )
    for name in saved:
        one_of("the output that --save names", name, arrays)
    for name, path in saved.items():
        dumps.save(path, arrays[name])


def pair(option: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals and value):
        raise ValueError(f"{option} takes NAME=VALUE; got {text!r}")
    return name, value


def with_inputs(given: dict[str, Any], names: Sequence[str], inputs: Path | None) -> dict[str, Any]:
    """Adds from --inputs each other array that has one of the names."""
    if inputs is not None:
        for name, kind in dumps.list_arrays(inputs).items():
            if name in names and name not in given:
                given[name] = dumps.load(
                    inputs, name=name, dtype="uint8" if kind == "raw" else None
                )
    return given


def kernel_arguments(source: Source, given: dict[str, Any], inputs: Path | None) -> dict[str, Any]:
    given = with_inputs(given, source.parameters, inputs)
    if missing := [name for name in source.parameters if name not in given]:
        lacking = "" if source.has_main else f"{source.path.name} has no main, so "
        raise ValueError(
            f"{lacking}the kernel needs {', '.join(missing)}; give each as --arg NAME=VALUE"
        )
    return given


def named_values(texts: Sequence[str]) -> dict[str, Any]:
    """NAME.FIELD=NUMBER makes a dict of NAME, and NAME[0], NAME[1] and so on a list."""
    given: dict[str, Any] = {}
    for name, text in (pair("--arg", each) for each in texts):
        if item := re.fullmatch(r"(\w+)\[(\d+)\]", name):
            tensors = given.setdefault(item[1], [])
            if not isinstance(tensors, list) or len(tensors) != int(item[2]):
                raise ValueError(f"--arg must give {item[1]}[0], {item[1]}[1] and so on in turn")
            tensors.append(_value(text))
            continue
        *outer, last = name.split(".")
        holder = given
        for key in outer:
            holder = holder.setdefault(key, {}) if isinstance(holder, dict) else holder
        if not isinstance(holder, dict) or last in holder:
            raise ValueError(f"--arg gives {name} twice")
        holder[last] = _field(name, text) if outer else _value(text)
    return given


def _number(text: str) -> float | None:
    if text in _WORDS:
        return _WORDS[text]
    try:
        return int(text, 16 if "x" in text.lower() else 10)
    except ValueError:
        return float(text)


def _field(name: str, text: str) -> Any:
    try:
        numbers = [_number(item) for item in text.removesuffix(",").split(",")]
    except ValueError:
        raise ValueError(
            f"--arg {name} takes a number, or several with commas; got {text!r}"
        ) from None
    return numbers if "," in text else numbers[0]


def _value(text: str) -> Any:
    """Reads FILE[:TYPE][:SHAPE] from its end, since a path may hold colons."""
    with contextlib.suppress(ValueError):
        return _number(text)
    path, form = text, dict[str, Any]()
    while ":" in path and not Path(path).exists():
        rest, _, part = path.rpartition(":")
        if _SHAPE.fullmatch(part):
            form["shape"] = tuple(map(int, re.split("[,x]", part)))
        elif Path(rest).is_file() and part in dumps.list_arrays(rest):
            break
        else:
            form["dtype"] = as_dtype(part)
        path = rest
    if path == "empty":
        if "shape" not in form:
            raise ValueError(f"an empty tensor is written empty:TYPE:SHAPE; got {text!r}")
        return empty(form["shape"], form.get("dtype", np.uint8))
    # A kernel takes bytes, so a raw file needs no type.
    if Path(path).is_file() and set(dumps.list_arrays(path).values()) == {"raw"}:
        form.setdefault("dtype", np.uint8)
    return dumps.load(path, **form)
