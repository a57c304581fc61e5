"""A row of this library's own table format."""

import re
from typing import Any

from npu_model.tile.isa import PIPES
from npu_model.timings.cells import Row, is_absent
from npu_model.timings.measurement import Measurement

REQUIRED = ("op", "shape")
LABELS = ("id", "source", "chip", "kernel", "dtype", "out_dtype", "params", "pipes_us", "l2")
NUMBERS = ("cores", "time_us", "min_us", "max_us")

_MAX_SIZE = 2**63 - 1
# The keys that each operation's shape needs, and how deep in lists their sizes lie.
_PRODUCT, _TENSOR, _ELEMENTWISE = {"m": 0, "k": 0, "n": 0}, {"x": 1}, {"inputs": 2, "out": 1}
_SHAPES = {
    **dict.fromkeys(("matmul", "matmul_act"), _PRODUCT),
    **dict.fromkeys(("softmax", "load"), _TENSOR),
    **dict.fromkeys(("add", "mul", "cast", "relu"), _ELEMENTWISE),
}
_FORMS = ("a whole number above 0", "a list of sizes above 0", "a list of lists of sizes above 0")


def measurement(row: Row, number: int) -> Measurement:
    op = row.text("op").lower()
    if not op:
        row.flaws.append("op is empty")
    return Measurement(
        id=row.text("id") or str(number),
        source=row.text("source"),
        chip=row.text("chip"),
        cores=row.count("cores"),
        op=op,
        kernel=row.text("kernel"),
        dtype=row.dtype(row.text("dtype")),
        out_dtype=row.dtype(row.text("out_dtype")),
        shape=_shape(row, op),
        params={key: _memories_in_capitals(x) for key, x in row.record("params").items()},
        time_us=row.duration("time_us"),
        pipes_us=_pipes(row),
        l2=row.text("l2").lower(),
    )


def _shape(row: Row, op: str) -> dict[str, Any]:
    known = len(row.flaws)
    shape, needed = row.record("shape"), _SHAPES.get(op, {})
    if len(row.flaws) > known:
        return shape
    if missing := [key for key in needed if key not in shape]:
        row.flaws.append(f"the shape of {op} needs {', '.join(needed)}; it lacks {missing[0]}")
        return shape
    for key, depth in (needed | ({"b": 0} if needed is _PRODUCT and "b" in shape else {})).items():
        if not _are_sizes(shape[key], depth):
            row.refuse(f"shape's {key}", _FORMS[depth], str(shape[key]))
            return shape
    if needed is _TENSOR and "axis" in shape:
        axis, rank = shape["axis"], len(shape["x"])
        if type(axis) is not int or not -rank <= axis < rank:
            row.refuse("shape's axis", f"from {-rank} to {rank - 1}", str(axis))
    return shape


def _are_sizes(value: Any, depth: int) -> bool:
    if not depth:
        return type(value) is int and 0 < value <= _MAX_SIZE
    return isinstance(value, list) and bool(value) and all(_are_sizes(x, depth - 1) for x in value)


def _memories_in_capitals(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return re.sub(r"\b(gm|ub|l[12]|l0[abc])\b", lambda found: found[0].upper(), value)


def _pipes(row: Row) -> dict[str, float]:
    pipes = {}
    for name, time in row.record("pipes_us").items():
        if name.upper() not in PIPES:
            row.refuse("a key of pipes_us", f"one of {', '.join(PIPES)}", name)
        elif type(time) in (int, float) and 0 <= time <= _MAX_SIZE:
            pipes[name.upper()] = float(time)
        elif not is_absent(str(time)):
            row.refuse(f"pipes_us's {name.upper()}", "a number of 0 or more", str(time))
    return pipes
