"""Reads a dump's files, taking from the reference what they do not say."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from npu_model import dumps
from npu_model.diagnosis.verdicts import Diagnoser
from npu_model.kernel import known_names, output_sizes
from npu_model.kernel.guide import Values
from npu_model.kernel.sizes import check_dump

# DumpTensor prints six decimals.
TEXT_RESOLUTION = 5e-7
_NAMES_SHOWN = 8


class Named(NamedTuple):
    """A file of one array, with what the user says of it. `path` may also name an array."""

    path: Path
    form: dumps.Form


def load_observed(
    diagnoser: Diagnoser, paths: Sequence[Path], named: Mapping[str, Named] | None = None
) -> tuple[dict[str, Values], dict[str, float]]:
    """The arrays of files and folders, and the resolution of those that were printed.

    Args:
        diagnoser: The call that the dump is of.
        paths: Their arrays go by their own names, except for the inputs and the goldens.
        named: Further files, or arrays of `paths` such as `desc_7`, under the kernel's names.
    """
    kernel, named = diagnoser.kernel, dict(named or {})
    listings = {path: dumps.list_arrays(path) for path in paths}
    rename = {f"output_{number}": name for number, name in enumerate(kernel.outputs)}
    rename |= {str(entry.path): name for name, entry in named.items()}
    sources = [(path, own, kind) for path, held in listings.items() for own, kind in held.items()]
    if len(sources) == 1 and not sources[0][0].is_dir() and sources[0][2] in ("raw", "npy"):
        own = sources[0][1]
        rename.setdefault(own, own if own in known_names(kernel) else kernel.outputs[0])
    wanted: dict[str, tuple[Path, str, str]] = {}
    for path, own, kind in sources:
        name = rename.get(own, own)
        if name in diagnoser.guide.inputs and name not in named:
            continue
        if wanted.setdefault(name, (path, own, kind))[:2] != (path, own):
            raise ValueError(f"{name} is given twice, in {wanted[name][0]} and in {path}; keep one")
    for name, entry in named.items():
        if name not in wanted or wanted[name][1] != str(entry.path):
            held = dumps.list_arrays(entry.path)
            own = name if name in held else next(iter(held))
            if len(held) > 1 and own != name:
                raise ValueError(f"{entry.path} holds several arrays, and none is called {name}")
            wanted[name] = entry.path, own, held[own]
    return _read(diagnoser, wanted, {name: entry.form for name, entry in named.items()})


def _read(
    diagnoser: Diagnoser,
    wanted: Mapping[str, tuple[Path, str, str]],
    said: Mapping[str, dumps.Form],
) -> tuple[dict[str, Values], dict[str, float]]:
    known, stage_of = known_names(diagnoser.kernel), diagnoser.guide.stage_of
    held = list(wanted)
    wanted = {
        name: source for name, source in wanted.items() if stage_of(name) in known or name in said
    }
    if unknown := [name for name in wanted if stage_of(name) not in known]:
        raise ValueError(f"{unknown[0]} is no input, and none of {', '.join(known)}")
    if not wanted:
        found = ", ".join(held[:_NAMES_SHOWN] + ["..."] * (len(held) > _NAMES_SHOWN))
        advice = (
            f"it holds {found}: say which is which, as in --array NAME={held[0]}" if held else ""
        )
        raise ValueError(
            f"the dump holds none of {', '.join(known)}; {advice or 'name its arrays so'}"
        )
    runs = diagnoser.runs_for([stage_of(name) for name in wanted])
    # Before the reference runs, which takes long for a dump that is too large to judge.
    sizes = output_sizes(runs.kernel, runs.guide.inputs, runs.guide.tiling)
    check_dump(sum(sizes.get(name, 0) for name in wanted))
    by_path: dict[Path, dict[str, tuple[str, dumps.Form]]] = {}
    for name, (path, own, kind) in wanted.items():
        form = said.get(name, dumps.Form())
        # A printed piece needs no run of the reference, so a wrong one is refused at once.
        if name in known or kind != "text":
            like = runs.reference[stage_of(name)]
            shapeless = name in known and kind in ("raw", "text")
            shape = form.shape or (like.shape if shapeless else None)
            form = dataclasses.replace(form, dtype=form.dtype or like.dtype, shape=shape)
        by_path.setdefault(path, {})[own] = name, form
    observed: dict[str, Values] = {}
    for path, listed in by_path.items():
        forms = {own: form for own, (_, form) in listed.items()}
        arrays = dumps.load_all(path, expected=forms, only=forms)
        observed |= {name: arrays[own] for own, (name, _) in listed.items()}
    printed = (stage_of(name) for name, (*_, kind) in wanted.items() if kind == "text")
    return observed, dict.fromkeys(printed, TEXT_RESOLUTION)
