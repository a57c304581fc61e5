"""A row of the profiler's `op_summary.csv`. Second names are those of `kernel_details.csv`."""

import contextlib
import dataclasses
import decimal
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from npu_model.arguments import ceil_div
from npu_model.timings.cells import GroupedNumber, Row, key_of
from npu_model.timings.measurement import Measurement

OP_TYPE = ("OP Type", "Type")
INPUT_SHAPES = "Input Shapes"
_NAME = ("Op Name", "Name")
_TASK_TYPE = ("Task Type", "Accelerator Core")
DURATION = ("Task Duration(us)", "Duration(us)")
_START = ("Task Start Time(us)", "Start Time(us)")
_CORES = ("Block Dim", "Block Num")
_CORE_TIME = {"aic_": ("aicore_time(us)",), "aiv_": ("aiv_time(us)",), "": ("aicore_time(us)",)}
_PIPES = {
    "M": ("mac", "cube"),
    "V": ("vec",),
    "S": ("scalar",),
    "MTE1": ("mte1",),
    "MTE2": ("mte2",),
    "MTE3": ("mte3",),
    "FIX": ("fixpipe",),
}
_OPS = {
    "matmul": r"(batch)?matmul(v\d)?",
    "softmax": r"softmax(v\d)?",
    "add": r"add(s|v\d)?",
    "mul": r"muls?",
    "cast": r"cast",
    "relu": r"relu",
    "gdr": r"chunkgateddeltarule(v\d)?",
}
_TYPE_NAMES = {"float": "float32", "bf16": "bfloat16", "bool": "uint8"}
_FRACTAL = 16
_NO_SHAPES = (
    "the profile has no shapes; profile again at level 1 (msprof --task-time=l1, or "
    "profiler_level=ProfilerLevel.Level1 in torch_npu)"
)


def _pipe_columns(unit: str, pipe: str, quantity: str) -> list[str]:
    return [f"{unit}{name}{form}_{quantity}" for name in _PIPES[pipe] for form in ("", "_exe")]


LABELS = (
    *OP_TYPE,
    *_NAME,
    *_TASK_TYPE,
    *_START,
    "HF32 Eligible",
    *map(" ".join, itertools.product(("Input", "Output"), ("Shapes", "Data Types", "Formats"))),
)
NUMBERS = (
    *DURATION,
    *_CORES,
    *itertools.chain(*_CORE_TIME.values()),
    *(
        name
        for column in itertools.product(_CORE_TIME, _PIPES, ("time(us)", "ratio"))
        for name in _pipe_columns(*column)
    ),
)


class _Tensor(NamedTuple):
    shape: list[int]  # empty for a scalar, and for an optional input that was left out
    dtype: str
    nz: bool


class _Side(NamedTuple):
    """One size of a matrix. NZ pads it to whole fractals."""

    size: int
    padded: bool


def measurement(row: Row) -> Measurement:
    kernel = row.text(*OP_TYPE)
    op = next((op for op, name in _OPS.items() if re.fullmatch(name, key_of(kernel))), "")
    fields: dict[str, Any] = {}
    if not kernel:
        row.flaws.append("OP Type is empty" if row.text(INPUT_SHAPES) else _NO_SHAPES)
    elif not op:
        row.flaws.append(not_modelled(kernel))
        with contextlib.suppress(ValueError):
            fields = {"shape": _all_tensors(row)}
    elif "cpu" in key_of(row.text(*_TASK_TYPE)):
        row.flaws.append(f"it ran as {row.text(*_TASK_TYPE)}, not on the modelled cores")
    else:
        try:
            fields = _operands(row, op)
        except ValueError as error:
            row.flaws.append(str(error))
    return Measurement(
        id=row.label(*_NAME),
        source="op_summary",
        cores=row.count(*_CORES),
        op=op or kernel.lower(),
        kernel=kernel,
        time_us=row.duration(*DURATION),
        pipes_us=_pipes(row, "aic_" if op == "matmul" else "aiv_") or _pipes(row, ""),
        l2="in_model",
        **fields,
    )


def not_modelled(kernel: str) -> str:
    return f"operator {kernel} is not modelled"


def joined(tasks: Sequence[tuple[Measurement, Row]]) -> list[Measurement]:
    """One row for an operator that ran as two tasks at once, on two kinds of core.

    It has the cores of both, and the time from the first's start to the last's end.
    """
    found: list[Measurement] = []
    running: dict[tuple[str, str], tuple[int, str, decimal.Decimal]] = {}
    for task, row in tasks:
        # A start time has more digits than a float holds. One that Excel has rounded is of no use.
        text, kind = row.text(*_START).strip(), key_of(row.text(*_TASK_TYPE))
        if task.id and task.time_us and re.fullmatch(r"\d{1,20}([.,]\d{1,9})?", text):
            start, key = decimal.Decimal(text.replace(",", ".")), (task.id, task.kernel)
            place, other_kind, other_start = running.get(key, (0, kind, start))
            later = float(start - other_start)
            if kind != other_kind and -task.time_us < later < (found[place].time_us or 0):
                found[place] = _both(found[place], task, later)
                del running[key]
                continue
            running[key] = len(found), kind, start
        found.append(task)
    return found


def _both(first: Measurement, second: Measurement, later_us: float) -> Measurement:
    time_us = max(first.time_us or 0, later_us + (second.time_us or 0)) - min(later_us, 0)
    cores = first.cores and second.cores and first.cores + second.cores
    return dataclasses.replace(second if first.flaw else first, time_us=time_us, cores=cores)


def _all_tensors(row: Row) -> dict[str, Any]:
    """What a kernel of the user's own needs to know of an operator that has no program here."""
    shape: dict[str, Any] = {}
    for side in ("Input", "Output"):
        tensors = [tensor for tensor in _tensors(row, side) if tensor.shape]
        types = [tensor.dtype.lower().removeprefix("dt_") for tensor in tensors]
        shape[f"{side.lower()}s"] = [tensor.shape for tensor in tensors]
        shape[f"{side.lower()}_types"] = [_TYPE_NAMES.get(name, name) for name in types]
    return shape


def _operands(row: Row, op: str) -> dict[str, Any]:
    if not _listed(row, INPUT_SHAPES):
        raise ValueError(_NO_SHAPES)
    inputs, (out, *_) = _tensors(row, "Input"), _tensors(row, "Output")
    dtype = row.dtype(inputs[0].dtype)
    fields: dict[str, Any] = {"dtype": dtype, "out_dtype": row.dtype(out.dtype)}
    if op == "matmul":
        if dtype == "f32" and key_of(row.text("HF32 Eligible")) in ("yes", "true", "1"):
            fields["dtype"] = "hf32"
        return fields | _product(inputs, out)
    shapes = [tensor.shape for tensor in inputs if tensor.shape] or [[1]]
    if op == "gdr":
        return fields | {"shape": _delta_rule(shapes)}
    if op == "softmax":
        return fields | {"shape": {"x": shapes[0]}}
    return fields | {"shape": {"inputs": shapes, "out": out.shape or _broadcast(shapes)}}


def _listed(row: Row, column: str) -> list[str]:
    if isinstance(cell := row.cell(column), GroupedNumber):
        # The sizes cannot be recovered: 128,1024 and 1,281,024 become the same number.
        raise ValueError(
            f"Excel has turned {column} into the number {cell}; give the profiler's own CSV file, "
            "or import the column as text"
        )
    text = row.text(column).strip("\"' ")
    return [item.strip() for item in text.split(";")] if text.upper() not in ("", "N/A") else []


def _tensors(row: Row, side: str) -> list[_Tensor]:
    columns = [_listed(row, f"{side} {name}") for name in ("Shapes", "Data Types", "Formats")]
    tensors = []
    for shape, dtype, layout in itertools.zip_longest(*columns, fillvalue=""):
        if not re.fullmatch(r"([1-9]\d{0,17}( *, *[1-9]\d{0,17}){0,15})?", shape):
            raise ValueError(f"{side} Shapes must list sizes above 0, as 128,64; got {shape!r:.60}")
        sizes = [int(size) for size in shape.split(",") if size]
        tensors.append(_Tensor(sizes, dtype, "nz" in layout.lower()))
    return tensors or [_Tensor([], "", False)]


def _broadcast(shapes: list[list[int]]) -> list[int]:
    from_last_axis = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [max(sizes) for sizes in from_last_axis][::-1]


def _delta_rule(shapes: list[list[int]]) -> dict[str, int]:
    """The profile lacks the lengths' values, so the sequences are taken to be equally long."""
    states = [shape for shape in shapes if len(shape) == 4]
    if len(shapes[0]) != 3 or not states:
        raise ValueError(
            f"a delta rule must have a query [T, Hk, Dk] and a state [B, Hv, Dv, Dk]; got {shapes}"
        )
    (tokens, hk, dk), (seqs, hv, dv, _) = shapes[0], states[0]
    return {"seqs": seqs, "t": ceil_div(tokens, seqs), "hk": hk, "hv": hv, "dk": dk, "dv": dv}


def _matrix(tensor: _Tensor) -> tuple[int, _Side, _Side]:
    """The number of matrices, and their rows and columns as stored."""
    if len(tensor.shape) < 2:
        raise ValueError(f"a matmul's operands must have two axes or more; got {tensor.shape}")
    if tensor.nz and len(tensor.shape) >= 4:
        *batch, across, down, rows, cols = tensor.shape
        return math.prod(batch), _Side(down * rows, True), _Side(across * cols, True)
    *batch, rows, cols = tensor.shape
    return math.prod(batch), _Side(rows, False), _Side(cols, False)


def _common(*sides: _Side) -> int:
    """The size that these sides share, or 0."""
    exact = {side.size for side in sides if not side.padded}
    alike = len(exact) <= 1 and len({ceil_div(side.size, _FRACTAL) for side in sides}) == 1
    return min(side.size for side in sides) if alike else 0


def _product(inputs: list[_Tensor], out: _Tensor) -> dict[str, Any]:
    """The profile lacks the transpose flags, so they are inferred from which sizes agree."""
    if len(inputs) < 2 or not inputs[1].shape:
        raise ValueError("a matmul must have two input shapes; got one")
    (a_count, *a), (b_count, *b) = _matrix(inputs[0]), _matrix(inputs[1])
    count, *c = _matrix(out) if out.shape else (max(a_count, b_count),)
    for a_layout, (rows, a_depth) in (("mk", a), ("km", a[::-1])):
        found = {
            layout: sizes
            for layout, (b_depth, cols) in (("kn", b), ("nk", b[::-1]))
            if all(
                sizes := (_common(rows, *c[:1]), _common(a_depth, b_depth), _common(cols, *c[1:]))
            )
        }
        if not found:
            continue
        (b_layout, (m, k, n)), *others = found.items()
        params: dict[str, Any] = {"a_layout": "km"} if a_layout == "km" else {}
        if inputs[0].nz:
            params["a_layout"] = "nz"
        if inputs[1].nz or not others:
            params["b_layout"] = "nz" if inputs[1].nz else b_layout
        if len(inputs) > 2 and inputs[2].shape:
            params["bias"] = 1
        if b_count == 1 and a_layout == "mk":
            m, count = m * count, 1
        batch = {"b": count} if count > 1 else {}
        return {"shape": batch | {"m": m, "k": k, "n": n}, "params": params}
    raise ValueError(
        f"no product of {inputs[0].shape} and {inputs[1].shape} gives {out.shape or 'a matrix'}"
    )


def _pipes(row: Row, unit: str) -> dict[str, float]:
    """A unit's pipes. The profiler writes zeros for a unit that did not run."""
    pipes, total = {}, row.number(*_CORE_TIME[unit])
    for pipe in _PIPES:
        time = row.number(*_pipe_columns(unit, pipe, "time(us)"))
        if time is None and total:
            ratio = row.number(*_pipe_columns(unit, pipe, "ratio"))
            time = None if ratio is None else ratio * total
        if time is not None:
            pipes[pipe] = time
    return pipes if any(pipes.values()) else {}
