"""Turns the options of `diagnose` into a kernel's inputs and an observed dump."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_model import dumps
from npu_model.arguments import one_of
from npu_model.chips import get_chip
from npu_model.cli.job import TilingOptions, names_to_read, resized, typical_inputs
from npu_model.diagnosis import Diagnosis
from npu_model.diagnosis.loading import Named, load_observed
from npu_model.diagnosis.verdicts import Diagnoser
from npu_model.dumps.forms import LAYOUTS, as_dtype
from npu_model.dumps.guards import listing
from npu_model.kernel import Inputs, Kernel, known_names
from npu_model.numerics import Arithmetic
from npu_model.reports import fields_text

_SHAPE, _PITCH = re.compile(r"-?\d+([,x]-?\d+)*"), re.compile(r"pitch=(\d+)")
_TEST_KIT = re.compile(r"(output|golden|xpu_golden)_\d+")


class Files(NamedTuple):
    """Where the arrays are: --inputs, --observed and --array."""

    inputs: Path | None
    observed: Sequence[Path]
    arrays: Sequence[str]


class Call(NamedTuple):
    """The other options, which say how the kernel was called."""

    case: str | None
    sizes: Sequence[str]
    arguments: Sequence[str]
    chip: str | None
    tiling: TilingOptions
    arithmetic: Arithmetic


def diagnose_files(kernel: Kernel, files: Files, call: Call) -> tuple[Diagnosis, list[str]]:
    """The diagnosis, and a note on each input that was filled in or left unused."""
    known = known_names(kernel)
    example = next(iter(kernel.cases.values()))() if kernel.cases else {}

    def is_result(name: str) -> bool:
        # The gated delta rule's beta is both an input and a stage; the input wins.
        return kernel.guide.stage_of(name) in known and name not in example

    given = dict(map(named_array, files.arrays))
    named = located(given, [files.inputs, *files.observed])
    results = {name: named.pop(name) for name in list(named) if is_result(name)}
    if not (files.observed or results):
        raise ValueError(f"give the results: --observed PATH, or --array {kernel.outputs[0]}=FILE")
    sized = _inputs_of_size(kernel, example, call.sizes)
    taken = {str(entry.path) for entry in results.values()}
    arrays, unread = _input_arrays(kernel, files.inputs, named, call.case, sized)
    arrays = {n: x for n, x in arrays.items() if n not in taken and not is_result(n)}
    # --size also gives lengths, axes and switches, but not real numbers such as a scale.
    implied = {
        n: x for n, x in sized.items() if x is not None and np.asarray(x).dtype.kind in "iubU"
    }
    arrays = implied | arrays | dict(map(set_argument, call.arguments))
    if unread := [name for name in unread if _input_called(name, example) not in (None, *arrays)]:
        model = np.asarray(example[_input_called(unread[0], example) or ""])
        raise ValueError(
            f"{files.inputs} holds {listing(unread)} as raw values; give the problem's --size, "
            f"such as --size '{fields_text(kernel.problem_of(example))}', or each one's type and "
            f"shape, such as --array {unread[0]}={unread[0]}:{model.dtype}:"
            + ",".join(map(str, model.shape))
        )
    inputs, notes = kernel.complete_inputs(arrays)
    chip = get_chip(call.chip or kernel.chip)
    tiling = call.tiling.only(kernel, kernel.problem_of(inputs), chip)
    diagnoser = Diagnoser(kernel, inputs, tiling=tiling, arithmetic=call.arithmetic)
    observed, resolution = load_observed(diagnoser, files.observed, results)
    if unused := _unused(files, given, [*arrays, *inputs, *observed]):
        notes.append(f"Not used: {listing(unused)}. To use one, add --array NAME={unused[0]}.")
    return diagnoser.diagnose(observed, resolution=resolution), notes


def _unused(files: Files, named: Mapping[str, Named], read: Sequence[str]) -> list[str]:
    """The arrays that were not read. One may be an input under another name, so they are listed."""
    listings = {path: dumps.list_arrays(path) for path in dict.fromkeys(files.observed)}
    if len(listings) == 1 and not files.observed[0].is_dir() and len(*listings.values()) == 1:
        listings = {}  # A lone array is the main output.
    if files.inputs and files.inputs not in listings:
        listings[files.inputs] = dumps.list_arrays(files.inputs)
    used = {*read, *(entry.path.stem.partition("[")[0] for entry in named.values())}
    held = dict.fromkeys(name for arrays in listings.values() for name in arrays)
    return [name for name in held if name not in used and not _TEST_KIT.fullmatch(name)]


def _inputs_of_size(kernel: Kernel, example: Inputs, sizes: Sequence[str]) -> dict[str, Any]:
    """Inputs of the given --size, from which raw files take their types and shapes."""
    if not sizes:
        return {}
    if not example:
        raise ValueError(f"--size changes the sizes of a built-in case, and {kernel.name} has none")
    return typical_inputs(kernel, resized(kernel, kernel.problem_of(example), sizes))


def _input_called(name: str, inputs: Inputs) -> str | None:
    """The input of this name, or the only one with this initial, as q is for query."""
    found = [name] if name in inputs else [each for each in inputs if each[0] == name]
    return found[0] if len(found) == 1 else None


def located(named: Mapping[str, Named], paths: Sequence[Path | None]) -> dict[str, Named]:
    """Checks that each source is a file or an array in `paths`. `desc_7[0]` gets its log's path."""
    if all(entry.path.exists() for entry in named.values()):
        return dict(named)
    held = {name: path for path in dict.fromkeys(paths) if path for name in dumps.list_arrays(path)}
    found = dict(named)
    for name, (source, form) in named.items():
        whole, picks, _ = str(source).partition("[")
        if picks and whole in held:
            found[name] = Named(Path(f"{held[whole]}:{source}"), form)
        elif held and not (whole in held or source.exists()):
            raise ValueError(
                f"--array {name}={source} names no file, and no array of the dump: {listing(held)}"
            )
    return found


def _input_arrays(
    kernel: Kernel, path: Path | None, named: Mapping[str, Named], case: str | None, sized: Inputs
) -> tuple[dict[str, Any], list[str]]:
    """The arrays by name, and the names of the raw files whose type and shape nothing gives."""
    if path is None and not named:
        if case is None:
            raise ValueError("give the inputs: a PATH, --inputs, --array or --case")
        return kernel.cases[one_of("--case", case, kernel.cases)](), []
    if case is not None:
        raise ValueError("--case is for a folder written by golden, or in place of the inputs")

    def form_of(name: str) -> dumps.Form:
        given = named[name].form if name in named else dumps.Form()
        if (own := _input_called(name, sized)) is None or sized[own] is None:
            return given
        model = np.asarray(sized[own])
        dtype, shape = given.dtype or model.dtype, given.shape or model.shape
        return dumps.Form(dtype, shape, given.layout, given.row_pitch)

    held = {} if path is None else dumps.list_arrays(path)
    rename = {str(entry.path): name for name, entry in named.items() if str(entry.path) in held}
    raw = [name for name, kind in held.items() if kind == "raw" and name not in (*rename, *named)]
    # Any other raw file is a result, whose type and shape the reference gives.
    forms = {
        n: form_of(n) for n in [*rename.values(), *(n for n in raw if _input_called(n, sized))]
    }
    arrays: dict[str, Any] = {}
    if path is not None:
        only = [
            n
            for n in names_to_read(kernel, path)
            if held.get(n) != "raw" and not _TEST_KIT.fullmatch(n)
        ]
        arrays = dumps.load_all(path, expected=forms, rename=rename, only=[*only, *forms])
    for name, (source, _) in named.items():
        if str(source) not in held:
            arrays[name] = dumps.load(source, **vars(form_of(name)))
    return arrays, [name for name in raw if name not in forms]


def named_array(text: str) -> tuple[str, Named]:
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


def set_argument(text: str) -> tuple[str, Any]:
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
