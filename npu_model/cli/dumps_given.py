"""Turns the options of `diagnose` into a kernel's inputs and an observed dump."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_model import dumps
from npu_model.arguments import one_of
from npu_model.chips import get_chip
from npu_model.cli.tilings import chosen_tilings
from npu_model.diagnosis import Diagnosis
from npu_model.diagnosis.examiner import Examiner
from npu_model.diagnosis.loading import Named, load_observed
from npu_model.diagnosis.observed import known_names
from npu_model.dumps.forms import LAYOUTS, as_dtype
from npu_model.kernel import Kernel
from npu_model.numerics import Arithmetic

_SHAPE, _PITCH = re.compile(r"-?\d+([,x]-?\d+)*"), re.compile(r"pitch=(\d+)")
_TEST_KIT = re.compile(r"(output|golden|xpu_golden)_\d+")


class Files(NamedTuple):
    inputs: Path | None
    observed: Sequence[Path]
    arrays: Sequence[str]


class Call(NamedTuple):
    case: str | None
    arguments: Sequence[str]
    chip: str | None
    tiling: Sequence[str]
    choices: Mapping[str, str | None]
    arithmetic: Arithmetic


def diagnose_files(kernel: Kernel, files: Files, call: Call) -> tuple[Diagnosis, list[str]]:
    """The diagnosis, and a note on each input that was filled in."""
    named, known = dict(map(_named, files.arrays)), known_names(kernel)
    # The gated delta rule's beta is both an input and a stage; the input wins.
    usual = next(iter(kernel.cases.values()))() if kernel.cases else {}

    def is_result(name: str) -> bool:
        return kernel.guide.stage_of(name) in known and name not in usual

    results = {name: named.pop(name) for name in list(named) if is_result(name)}
    if not (files.observed or results):
        raise ValueError(f"give the results: --observed PATH, or --array {kernel.outputs[0]}=FILE")
    arrays = _input_arrays(kernel, files.inputs, named, call.case)
    taken = {str(entry.path) for entry in results.values()}
    arrays = {n: x for n, x in arrays.items() if n not in taken and not is_result(n)}
    inputs, notes = kernel.complete_inputs(arrays | dict(map(_argument, call.arguments)))
    choices = {name: [value] for name, value in call.choices.items() if value}
    chip, problem = get_chip(call.chip or kernel.chip), kernel.problem_of(inputs)
    tiling, *more = chosen_tilings(kernel, problem, chip, call.tiling, choices).values()
    if more:
        raise ValueError("a dump was made with one template or scheduler; name just that one")
    examiner = Examiner(kernel, inputs, tiling=tiling, arithmetic=call.arithmetic)
    observed, resolution = load_observed(examiner, files.observed, results)
    return examiner.diagnose(observed, resolution=resolution), notes


def _input_arrays(
    kernel: Kernel, path: Path | None, named: Mapping[str, Named], case: str | None
) -> dict[str, Any]:
    if path is None and not named:
        if case is None:
            raise ValueError("give the inputs: a PATH, --inputs, --array or --case")
        return kernel.cases[one_of("--case", case, kernel.cases)]()
    if case is not None:
        raise ValueError("--case is for a folder written by golden, or in place of the inputs")
    held = {} if path is None else dumps.list_arrays(path)
    rename = {str(entry.path): name for name, entry in named.items() if str(entry.path) in held}
    arrays: dict[str, Any] = {}
    if path is not None:
        # A raw file that has no --array is a result, whose type and shape the reference gives.
        only = [n for n, kind in held.items() if kind != "raw" and not _TEST_KIT.fullmatch(n)]
        forms = {name: named[name].form for name in rename.values()}
        arrays = dumps.load_all(path, expected=forms, rename=rename, only=[*only, *forms])
    for name, (source, form) in named.items():
        if str(source) not in held:
            arrays[name] = dumps.load(source, **vars(form))
    return arrays


def _named(text: str) -> tuple[str, Named]:
    """Reads NAME=SOURCE[:TYPE][:SHAPE][:NZ] from its end, since a path may hold colons."""
    name, equals, source = text.partition("=")
    if not (equals and name and source):
        raise ValueError(f"--array takes NAME=SOURCE[:TYPE][:SHAPE][:NZ]; got {text!r}")
    fields: dict[str, Any] = {}
    while ":" in source and not Path(source).exists():
        source, _, part = source.rpartition(":")
        if _SHAPE.fullmatch(part):
            fields["shape"] = tuple(map(int, re.split("[,x]", part)))
        elif found := _PITCH.fullmatch(part):
            fields["row_pitch"] = int(found[1])
        elif part.upper() in LAYOUTS:
            fields["layout"] = part
        else:
            fields["dtype"] = as_dtype(part)
    return name, Named(Path(source), dumps.Form(**fields))


def _argument(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and name and value):
        raise ValueError(f"--set takes NAME=VALUE; got {text!r}")
    if value.lower() in ("true", "false"):
        return name, np.asarray(value.lower() == "true")
    for kind in (int, float):
        try:
            numbers = [kind(item) for item in value.strip(",").split(",")]
        except ValueError:
            continue
        return name, np.asarray(numbers if "," in value else numbers[0])
    return name, np.asarray(value)
