"""Turns the options of `diagnose` into a plain function's arguments and an observed dump."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npu_model import dumps
from npu_model.cli.dump_options import Files, located, named_array, set_argument
from npu_model.cli.job import with_overrides
from npu_model.diagnosis import Diagnosis
from npu_model.diagnosis.loading import Named, load_observed
from npu_model.diagnosis.verdicts import Diagnoser
from npu_model.dumps.guards import listing
from npu_model.precision.emulation import Emulated, emulate


def diagnose_function(
    function: Callable[..., Any],
    files: Files,
    arguments: Sequence[str],
    chip: str | None,
    arithmetic: Sequence[str],
) -> tuple[Diagnosis, list[str]]:
    """The diagnosis, and a note on the arrays that were left unused."""
    if chip is not None and isinstance(function, Emulated):
        raise ValueError(f"leave out --chip: emulate was given the {function.chip.name}")
    if not isinstance(function, Emulated):
        function = emulate(function) if chip is None else emulate(function, chip=chip)
    parameters = inspect.signature(function.fun).parameters
    named = located(dict(map(named_array, files.arrays)), [files.inputs, *files.observed])
    results = {name: named.pop(name) for name in list(named) if name not in parameters}
    if not (files.observed or results):
        raise ValueError("give the results: --observed PATH, or --array out=FILE")
    settings = dict(map(set_argument, arguments))
    if unknown := [name for name in settings if name not in parameters]:
        raise ValueError(f"--set takes one of {', '.join(parameters)}; got {unknown[0]}")
    sources = _input_sources([n for n in parameters if n not in settings], files.inputs, named)
    inputs = _inputs(files.inputs, sources) | {n: _setting(x) for n, x in settings.items()}
    for name, parameter in parameters.items():
        is_starred = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in inputs and parameter.default is parameter.empty and not is_starred:
            raise ValueError(
                f"the function's argument {name} is missing; put it in the inputs, or give "
                f"--array {name}=FILE or --set {name}=VALUE"
            )
    chosen = with_overrides("--arithmetic", arithmetic, function.arithmetic)
    diagnoser = Diagnoser(
        emulate(function.fun, chip=function.chip, arithmetic=chosen, kernels=function.kernels),
        inputs,
    )
    outputs = diagnoser.kernel.outputs
    used = {*parameters, *(str(x.path) for x in (*sources.values(), *results.values()))}
    held = dict.fromkeys(name for path in files.observed for name in dumps.list_arrays(path))
    spare = [name for name in held if name not in used and not name.startswith("golden")]
    # A function's only result may have any name in the dump.
    if len(outputs) == 1 and outputs[0] not in held and not results and len(spare) == 1:
        results = {outputs[0]: Named(Path(spare.pop()), dumps.Form())}
    elif len(outputs) == len(results) == 1:
        results = dict(zip(outputs, results.values(), strict=True))
    observed, resolution = load_observed(diagnoser, files.observed, results)
    spare = [name for name in spare if name not in observed and not name.startswith("output_")]
    notes = [f"Not used: {listing(spare)}."] * bool(spare and len(held) > 1)
    return diagnoser.diagnose(observed, resolution=resolution), notes


def _input_sources(
    parameters: Sequence[str], path: Path | None, named: Mapping[str, Named]
) -> dict[str, Named]:
    """An array goes to the argument of its name. The vendor's `input_x` and `input_0` do too."""
    held = {} if path is None else dumps.list_arrays(path)
    sources = dict(named)
    for number, name in enumerate(parameters):
        own = next((x for x in (name, f"input_{name}", f"input_{number}") if x in held), None)
        if own is None or name in named or any(own == str(x.path) for x in named.values()):
            continue
        if held[own] == "raw":
            raise ValueError(
                f"{path} holds {own} as raw values; give their type and shape, as in "
                f"--array {name}={own}:fp16:8,256"
            )
        sources[name] = Named(Path(own), dumps.Form())
    return sources


def _inputs(path: Path | None, sources: Mapping[str, Named]) -> dict[str, Any]:
    held = {} if path is None else dumps.list_arrays(path)
    inside = {str(x.path): x.form for x in sources.values() if str(x.path) in held}
    loaded = dumps.load_all(path, expected=inside, only=inside) if path and inside else {}
    arrays = {
        name: loaded[str(source)] if str(source) in inside else dumps.load(source, **vars(form))
        for name, (source, form) in sources.items()
    }
    # np.savez stores Python's numbers as arrays, but an axis or a size must stay static.
    saved = (np.int64, np.float64, np.bool_)
    return {name: x.item() if not x.ndim and x.dtype in saved else x for name, x in arrays.items()}


def _setting(value: Any) -> Any:
    return tuple(value.tolist()) if value.ndim else value.item()
