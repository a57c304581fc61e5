"""Lists the public API, a line for each name. Run it to rewrite `public_api.txt`."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import typer

import npu_model
from npu_model.cli.app import app

RECORD = Path(__file__).with_suffix(".txt")
MODULES = (
    *("gdr_jax", "gdr_jax.stages", "gdr_jax.nnx", "softmax_jax", "softmax_jax.trees"),
    *("streamk_jax", "npu_model", "npu_model.compare", "npu_model.dumps", "npu_model.testing"),
    *("npu_model.golden", "npu_model.tile", "npu_model.ascendc"),
)
PACKAGES = {name.partition(".")[0] for name in MODULES}
# What the library's other modules use, and users do not.
INTERNAL = {
    "gdr_jax.Tiling": "bucket buffer_bytes",
    "softmax_jax.Problem": "sizes x_dtype y_dtype",
    "softmax_jax.Tiling": "bin_tail buffer_bytes by_rows cache_slots items_per_core main_bins "
    "r_aligned tile_step tile_tail tiles_across work_items",
    "streamk_jax.Problem": "batches element_bytes full_float32 operands",
    "streamk_jax.FusedProblem": "batches element_bytes full_float32 operands",
    "streamk_jax.Schedule": "slices slot_floats tail_tiles whole_tiles",
    "npu_model.Chip": "copy_pipe with_fitted",
    "npu_model.Kernel": "guide route value_counts",
    "npu_model.Rounding": "cast format_text words",
    "npu_model.Program": "recording",
    "npu_model.ascendc.Source": "prelude epilogue flags tiling_key",
    "npu_model.dumps.Form": "is_plain",
    "npu_model.tile.Program": "recording",
    "npu_model.tile.Index": "constant terms",
    "npu_model.tile.Tensor": "buffer offset_bytes",
}
# Users get these from the library and never make one, so their constructors are not public.
RETURNED = (
    *("CompileError", "KernelError", "Launch", "NotModelledError", "Run", "Source"),
    *("Candidate", "Case", "Chip", "Comparison", "Diagnosis", "DumpTensor", "ErrorBudget"),
    *("Estimate", "Finding", "Hazard", "Index", "Item", "Program", "Queue", "Replay", "Ring"),
    *("Scalar", "Schedule", "SelfCheck", "Sweep", "Tensor", "Verdict"),
    *("FolderDiagnosis", "Identification"),
)


class Shown(str):
    __repr__ = str.__str__


def default_text(value):
    for name in ("EXACT", "FLOAT32", "FLOAT64"):
        if value is getattr(npu_model, name):
            return name
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}()"
    return "..." if inspect.isfunction(value) else getattr(value, "__name__", repr(value))


def signature_text(function, hidden=()):
    parameters = [
        p.replace(
            annotation=p.empty,
            default=p.empty if p.default is p.empty else Shown(default_text(p.default)),
        )
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", *hidden)
    ]
    return str(inspect.Signature(parameters))


def class_lines(path, cls):
    """Its constructor, fields, properties and methods, less those from other libraries."""
    hidden = ["sections", *INTERNAL.get(path, "").split()]
    constructor = vars(cls).get("__init__", cls)
    yield path + ("" if cls.__name__ in RETURNED else signature_text(constructor, hidden))
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] in PACKAGES]
    fields = {name for base in own for name in inspect.get_annotations(base)}
    for name in sorted(fields.union(*map(vars, own)).difference(hidden)):
        if not name.startswith("_") or name == "__call__":
            is_method = name not in fields and inspect.isroutine(member := getattr(cls, name))
            is_method = is_method and callable(member)
            yield f"{path}.{name}{signature_text(member) if is_method else ''}"


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from class_lines(path, value)
            else:
                yield path + (signature_text(value) if callable(value) else "")


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield f"npu-model {name} {' '.join(parameter.opts + parameter.secondary_opts)}"


def listed():
    return [*python_names(), *commands()]


if __name__ == "__main__":
    RECORD.write_text("\n".join(listed()) + "\n")
