"""The chips that ship with the library, and a user's changes to their constants."""

import difflib
import functools
import math
import numbers
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from npu_model.arguments import one_of, whole_number
from npu_model.chips.chip import Chip, Constant, Value

_FAMILY_FILES = ("310p", "a2", "950")
_A2_FILES = ("common", "vector", "reduce")
_SHORT_NAMES = {"310P": "310P3", "A2": "910B3", "910B": "910B3", "950": "950PR"}
_MAX_CORES = 1024
L2_STARTS = ("declared", "cold", "warm", "in_model")
_L2_TEXTS = {"cold": "with a cold L2", "warm": "with a warm L2", "in_model": "inside a model"}


def chip_names() -> tuple[str, ...]:
    return tuple(name for name in _catalog() if name not in part_names())


@functools.cache
def part_names() -> Mapping[str, str]:
    """The vendor's other part numbers, each with the chip that it is assumed to be like."""
    families = map(_read, _FAMILY_FILES)
    return {name: part["like"] for family in families for name, part in family["parts"].items()}


def shipped(name: str) -> Chip | None:
    """The shipped chip that goes by this name in any spelling, if there is one."""
    return _catalog().get(_full_name(name))


def _full_name(name: str) -> str:
    key = name.strip().upper().removeprefix("ASCEND").strip(" _-")
    return _SHORT_NAMES.get(key, key)


def with_overrides(chip: Chip, overrides: Mapping[str, Value]) -> Chip:
    if not overrides:
        return chip
    values = {key: _checked(chip, key, value) for key, value in overrides.items()}
    if "cube_cores" in values:
        values.setdefault("vector_cores", values["cube_cores"] * (1 if chip.unified else 2))
    constants = tuple(
        Constant(old.name, values[old.name], "override", "given to get_chip")
        if old.name in values
        else old
        for old in chip.constants
    )
    return Chip(chip.name, chip.family, constants)


def with_l2(chip: Chip, l2: str | None) -> Chip:
    return chip if l2 is None else with_overrides(chip, {"l2_start": checked_l2(l2)})


def checked_l2(l2: str) -> str:
    return one_of("l2", "in_model" if l2 == "in-model" else l2, L2_STARTS[1:])


def chip_text(chip: Chip) -> str:
    """Its name, with what is assumed of it and how it differs from the shipped chip."""
    base = shipped(chip.name) or chip
    changed = {c.name for c in chip.constants if c.name not in base or base[c.name] != c.value}
    count, start = len(changed - {"l2_start"}), chip["l2_start"]
    text = f"{chip.name} with {count} of its constants changed" if count else chip.name
    if like := part_names().get(chip.name):
        text += f" (modelled as the {like}, with its own cores, clock and L2)"
    return text if start == "declared" else f"{text}, {_L2_TEXTS[start]}"


def documented(name: str) -> Chip:
    """A shipped chip as it was before calibration."""
    return _documented()[_full_name(name)]


def _checked(chip: Chip, name: str, value: Any) -> Any:
    if name not in chip:
        near = difflib.get_close_matches(name, [c.name for c in chip.constants], n=1)
        hint = (
            f"did you mean {near[0]}?"
            if near
            else f"`npu-model chips {chip.name} --constants` lists them"
        )
        raise ValueError(f"the {chip.name} has no constant {name!r}; {hint}")
    old = chip[name]
    if name == "l2_start":
        return one_of(name, value, L2_STARTS)
    if isinstance(old, bool | str | tuple):
        if not isinstance(value, type(old)):
            raise TypeError(f"{name} must be a {type(old).__name__} like {old!r}; got {value!r}")
        return value
    if name.endswith(("_cores", "_bytes", "_depth", "_bits")):
        most = _MAX_CORES if name.endswith("_cores") else None
        return whole_number(name, value, least=1, most=most)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    may_be_zero = name.endswith(("_cycles", "_us", "_share")) and name != "memory_share"
    if name.endswith("_share") and not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be from 0 to 1; got {value!r}")
    if not math.isfinite(value) or value < 0 or (value == 0 and not may_be_zero):
        expected = "0 or more" if may_be_zero else "above 0"
        raise ValueError(f"{name} must be finite and {expected}; got {value!r}")
    return float(value)


def _read(stem: str) -> dict[str, Any]:
    path = resources.files("npu_model.chips") / "data" / f"{stem}.toml"
    return tomllib.loads(path.read_text(encoding="utf-8"))


@functools.cache
def _catalog() -> dict[str, Chip]:
    fitted, chips = _read("fitted"), {}
    for name, chip in _documented().items():
        source, basis = f"{fitted['source']}; see fitted.toml", "fitted"
        if name not in fitted["timed"]:
            source, basis = "fitted to other chips of its family", "assumed"
        chips[name] = chip.with_fitted(fitted[chip.family], source, basis=basis)
    return chips


@functools.cache
def _documented() -> dict[str, Chip]:
    common = _read("common")
    on_a2 = [entry for stem in _A2_FILES for entry in _read(stem)["measured_on_a2"].items()]

    def constant(name: str, value: Any, basis: str, source: str) -> Constant:
        value = tuple(value) if isinstance(value, list) else value
        return Constant(name, value, basis, source.format_map(common["sources"]))

    chips = {}
    for family in map(_read, _FAMILY_FILES):
        # Figures measured on A2 are only assumptions on the other families.
        borrowed = {
            name: entry if family["family"] == "A2" else [entry[0], "assumed", f"A2's: {entry[2]}"]
            for name, entry in on_a2
        }
        listed = dict(family["chips"])
        for name, part in family["parts"].items():
            like = part.pop("like")
            same = {key: [x[0], "assumed", f"the {like}'s"] for key, x in listed[like].items()}
            listed[name] = same | part
        for name, own in listed.items():
            entries = {**own, **family["constants"], **own}
            for key, entry in {**common["constants"], **borrowed}.items():
                entries.setdefault(key, entry)
            constants = tuple(constant(key, *entry) for key, entry in entries.items())
            chips[name] = Chip(name, family["family"], constants)
    return chips
