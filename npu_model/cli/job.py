"""Turns the shared options into a kernel, its inputs, a problem and its tilings."""

import dataclasses
import importlib
import inspect
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from npu_model.arguments import one_of
from npu_model.chips import Chip, get_chip
from npu_model.chips.catalog import with_l2
from npu_model.cli.output import announce_slow_compiles
from npu_model.dumps import load_all
from npu_model.dumps.sources import find_sources
from npu_model.kernel import MAX_TILINGS, Kernel, version_of
from npu_model.reports import as_plain, fields_text, job_text
from npu_model.tile import Program

KERNELS = {
    "gdr": "gdr_jax:KERNEL",
    "softmax": "softmax_jax:KERNEL",
    "matmul": "streamk_jax:KERNEL",
    "matmul-leaky-relu": "streamk_jax:FUSED_KERNEL",
}

T = TypeVar("T")

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclasses.dataclass(frozen=True)
class Config:
    """One way to build a kernel's program. A command may compare several."""

    tiling: Any
    variant: str | None


@dataclasses.dataclass(frozen=True)
class Job:
    """What a command works on. `notes` tell the user what was filled in."""

    kernel: Kernel
    chip: Chip
    inputs: dict[str, Any]
    problem: Any
    notes: list[str]

    def configs(
        self,
        pairs: Sequence[str] | None,
        variants: Sequence[str] | None,
        **choices: Sequence[str] | None,
    ) -> dict[str, Config]:
        """Each tiling that the options ask for, with each variant, named by how they differ."""
        tilings = _chosen_tilings(self.kernel, self.problem, self.chip, pairs or (), choices)
        names = names_in(variants) or [""]
        configs = {}
        for (label, tiling), variant in itertools.product(tilings.items(), names):
            differences = [label] * (len(tilings) > 1) + [variant] * (len(names) > 1)
            configs[" ".join(differences)] = Config(tiling, variant or None)
        return configs

    def program(self, config: Config) -> Program:
        options = version_of(self.kernel, config.variant).program
        return self.kernel.build_program(
            self.problem, chip=self.chip, tiling=config.tiling, **options
        )

    def heading(self, configs: Mapping[str, Config], full: bool) -> str:
        """The sizes and the tiling. Several different tilings are listed only if `full`."""
        first, *others = (config.tiling for config in configs.values())
        shown = [first, *others] if full or all(each == first for each in others) else []
        return job_text(self.kernel.name, self.problem, *shown)

    def to_dict(self, configs: Mapping[str, Config], results: Mapping[str, Any]) -> dict[str, Any]:
        """The result as JSON data. Several go under "variants", each in the form that one has."""
        common = {
            "kernel": self.kernel.name,
            "chip": self.chip.name,
            "problem": as_plain(self.problem),
        }
        each = {
            name: common
            | {"tiling": as_plain(config.tiling), "variant": config.variant}
            | results[name].to_dict()
            for name, config in configs.items()
        }
        return each[""] if len(configs) == 1 else common | {"variants": each}


def prepare(
    kernel_name: str,
    chip_name: str | None,
    *,
    path: Path | None = None,
    case: str | None = None,
    sizes: Sequence[str] | None = None,
    needs_values: bool = False,
    l2: str | None = None,
) -> Job:
    """Loads the kernel and its inputs. `sizes` make new inputs only if `needs_values` is set."""
    if sizes and needs_values and (path or case):
        raise ValueError("--size makes inputs of its own; leave out --inputs and --case")
    chip = None if chip_name is None else get_chip(chip_name)
    kernel = load_kernel(kernel_name)
    inputs, notes = _inputs(kernel, path, case)
    problem = kernel.problem_of(inputs)
    if sizes:
        notes = notes if path else _kept_from_case(kernel, problem, sizes)
        problem = resized(kernel, problem, sizes)
    if sizes and needs_values:
        inputs, notes = typical_inputs(kernel, problem), [*notes, "Using typical random inputs."]
    return Job(kernel, with_l2(chip or get_chip(kernel.chip), l2), inputs, problem, notes)


def resized(kernel: Kernel, problem: Any, sizes: Sequence[str]) -> Any:
    changes = _parse_overrides("--size", sizes, problem, kernel.size_aliases)
    return dataclasses.replace(problem, **changes)


def _kept_from_case(kernel: Kernel, problem: Any, sizes: Sequence[str]) -> list[str]:
    given = _parse_overrides("--size", sizes, problem, kernel.size_aliases)
    kept = {name: value for name, value in vars(problem).items() if value and name not in given}
    return [f"Kept from the built-in case: {fields_text(kept)}."] if kept else []


def typical_inputs(kernel: Kernel, problem: Any) -> dict[str, Any]:
    if kernel.cases_for is None:
        raise ValueError(
            f"{kernel.name} cannot make inputs of a --size, since its Kernel has no cases_for; "
            "give --inputs"
        )
    _, _, inputs = next(iter(kernel.cases_for(problem, None)))
    return inputs


def load_kernel(name: str) -> Kernel:
    if not isinstance(kernel := load_named(name), Kernel):
        came = "nothing of that name" if kernel is None else f"a {type(kernel).__name__}"
        raise TypeError(f"{name} must be an npu_model.Kernel; got {came}")
    return kernel


def load_named(name: str) -> Any:
    """A built-in kernel, or whatever module:NAME names; None if the module has no such thing."""
    module_name, colon, attribute = KERNELS.get(name, name).rpartition(":")
    # Tab completion gives a file's name, so accept that too.
    module_name = module_name.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not colon or not all(part.isidentifier() for part in (*module_name.split("."), attribute)):
        raise ValueError(
            f"unknown kernel {name!r}; use {', '.join(KERNELS)}, or module:NAME for your own, "
            "with the module named as in an import"
        )
    if name not in KERNELS and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"cannot import {module_name}: {error}; run from its folder, or put that on PYTHONPATH"
        ) from None
    announce_slow_compiles()
    return getattr(module, attribute, None)


def _inputs(
    kernel: Kernel, path: Path | None, case: str | None
) -> tuple[dict[str, Any], list[str]]:
    if path is not None:
        if case is not None:
            raise ValueError("give --inputs or --case, not both")
        return kernel.complete_inputs(load_all(path, only=names_to_read(kernel, path)))
    if not kernel.cases:
        raise ValueError(f"{kernel.name} has no built-in case; give --inputs")
    name = one_of("--case", case or next(iter(kernel.cases)), kernel.cases)
    return kernel.cases[name](), [f"Using the built-in case {name!r}."]


def names_to_read(kernel: Kernel, path: Path) -> list[str]:
    """A file's arrays, without the unreadable ones that the kernel has no use for.

    An unreadable input stays in the list, so that it is an error and no default takes its place.
    """
    inputs = inspect.signature(kernel.reference).parameters
    wanted = {*inputs, *(name[0] for name in inputs)}
    sources = find_sources(path, None)
    return [name for name, source in sources.items() if not source.cause or name in wanted]


class TilingOptions(NamedTuple):
    """--tiling, --template and --scheduler, for a command that takes one value of each."""

    pairs: Sequence[str]
    template: str | None
    scheduler: str | None

    def only(self, kernel: Kernel, problem: Any, chip: Chip) -> Any:
        """The one tiling that the options ask for."""
        choices = {field: [name] for field, name in self._choices().items()}
        tiling, *more = _chosen_tilings(kernel, problem, chip, self.pairs, choices).values()
        if more:
            raise ValueError(f"this command takes one template or scheduler; got {len(more) + 1}")
        return tiling

    def matching(self, kernel: Kernel, problem: Any, chip: Chip) -> Iterator[Any]:
        """The result of `only`, then the kernel's other tilings that have the fields asked for."""
        yield (first := self.only(kernel, problem, chip))
        fields = [*_parse_overrides("--tiling", self.pairs, first), *self._choices()]
        for tiling in kernel.tilings(problem, chip):
            if tiling != first and all(getattr(tiling, f) == getattr(first, f) for f in fields):
                yield tiling

    def _choices(self) -> dict[str, str]:
        given = {"template": self.template, "scheduler": self.scheduler}
        return {field: name for field, name in given.items() if name}


def names_in(values: Sequence[str] | None) -> list[str]:
    """The values of a repeated option, each of which may list several with commas."""
    names = (name.strip() for value in values or () for name in value.split(","))
    return list(dict.fromkeys(filter(None, names)))


def _chosen_tilings(
    kernel: Kernel,
    problem: Any,
    chip: Chip,
    pairs: Sequence[str],
    choices: Mapping[str, Sequence[str] | None],
) -> dict[str, Any]:
    """A tiling for each value that `choices` lists for a field, each with `pairs` applied."""
    listed = iter(kernel.tilings(problem, chip))
    default = next(listed)
    changes = _parse_overrides("--tiling", pairs, default)
    asked = {field: names for field, values in choices.items() if (names := names_in(values))}
    if not (changes or asked):
        return {"": default}
    known = [default, *itertools.islice(listed, MAX_TILINGS)]
    for field in asked:
        if not hasattr(default, field):
            raise ValueError(f"{kernel.name} has no {field}s; leave out --{field}")
        if field in changes:
            raise ValueError(f"give --{field} or --tiling {field}=, not both")
    for field, names in asked.items():
        every = [getattr(tiling, field) for tiling in known]
        values = every if "all" in names else [name.replace("-", "_") for name in names]
        return {value: _nearest(known, changes | {field: value}) for value in dict.fromkeys(values)}
    return {"": _nearest(known, changes)}


def _nearest(known: Sequence[Any], changes: Mapping[str, Any]) -> Any:
    """Applies `changes` to the kernel's most similar tiling, whose other fields suit them best."""
    kinds = {name: value for name, value in changes.items() if isinstance(value, str)}
    for wanted in (changes, kinds):
        for tiling in known:
            if wanted.items() <= vars(tiling).items():
                return dataclasses.replace(tiling, **changes)
    return dataclasses.replace(known[0], **changes)


def with_overrides(option: str, pairs: Sequence[str] | None, record: T) -> T:
    """A dataclass with the KEY=VALUE pairs of `option` applied."""
    changes = _parse_overrides(option, pairs or (), record)
    return dataclasses.replace(record, **changes) if changes else record  # type: ignore[type-var]


def _parse_overrides(
    option: str,
    pairs: Sequence[str],
    record: Any,
    aliases: Mapping[str, tuple[str, ...]] | None = None,
) -> dict[str, Any]:
    """New values for fields of a dataclass, each read as the type of its present value."""
    if pairs and not dataclasses.is_dataclass(record):
        raise ValueError(f"this kernel has nothing that {option} can set; got {pairs[0]}")
    changes = {}
    # One option may hold several pairs, separated by commas or spaces.
    for pair in (p for text in pairs for p in re.split(r"[,\s]+(?=[\w-]+\s*=)", text.strip())):
        key, equals, text = (part.strip() for part in pair.partition("="))
        targets = {**{name: (name,) for name in vars(record)}, **(aliases or {})}
        names = targets.get(key.lower().replace("-", "_"))
        if not equals or names is None:
            raise ValueError(
                f"{option} takes KEY=VALUE with a key of {', '.join(targets)}; got {pair!r}"
            )
        for name in names:
            changes[name] = _value(f"{option} {key}", text, getattr(record, name))
    return changes


def _value(name: str, text: str, present: Any) -> Any:
    expected = "a whole number"
    try:
        if isinstance(present, bool):
            expected = "true or false"
            return _TRUTH[text.lower()]
        if isinstance(present, tuple):
            expected = "whole numbers with commas between them"
            items = [item.strip() for item in re.split("[,x]", text.strip("()[]")) if item.strip()]
            if any(len(item) > 1 and item.startswith("0") for item in items):
                expected += ", and no separator within a number"
                raise ValueError
            return tuple(map(int, items))
        if isinstance(present, float):
            expected = "a number"
            return float(text)
        if present is None and not text.isdecimal():
            return None if text.lower() == "none" else text
        return text if isinstance(present, str) else int(text)
    except (KeyError, ValueError):
        raise ValueError(f"{name} must be {expected}; got {text!r}") from None
