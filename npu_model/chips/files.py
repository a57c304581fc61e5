"""Finds a chip by its name or its file, and saves a calibrated or changed chip as TOML."""

import json
import os
import re
import tomllib
from typing import Any

from npu_model.arguments import one_of, whole_number
from npu_model.chips.catalog import chip_names, part_names, shipped, with_overrides
from npu_model.chips.chip import BASES, Chip, Constant, Value
from npu_model.files import atomic_writer
from npu_model.text import decode

FORMAT_VERSION = 1
MAX_BYTES = 2**20
# A figure this many times beyond every known chip's is in the wrong unit, such as Hz for MHz.
_MAX_FACTOR = 1000
# In the order in which they are applied.
_TABLES = ("inherited", "constants")
_KEYS = ("format_version", "base", *_TABLES)
_RANGE = ("range_low", "range_high")
_ENTRY_KEYS = ("value", "basis", "source")


def get_chip(name: str | os.PathLike[str] | Chip, **overrides: Value) -> Chip:
    """A chip by name, with any of its constants replaced.

    Args:
        name: "310P3", "310P1", "910B1" to "910B4", "910B4-1", "A3" or "950PR", in any letter
            case; a chip file; or a `Chip`.
            A part number such as "Ascend910_9392" is read too.
            "310P", "A2" and "950" stand for the 310P3, 910B3 and 950PR.
        **overrides: New values, under the names that `npu-model chips --json` lists. Setting
            `cube_cores` alone keeps the chip's ratio of vector cores to cube cores.

    Example:
        >>> get_chip("910B3").ub_bytes, get_chip("910B3", cube_cores=4).vector_cores
        (196608, 8)
    """
    chip = name if isinstance(name, Chip) else _look_up(name)
    return with_overrides(chip, overrides)


def _look_up(name: str | os.PathLike[str]) -> Chip:
    name = os.fspath(name) if isinstance(name, os.PathLike) else name
    if not isinstance(name, str):
        raise TypeError(f"chip must be a name such as '310P3', or a Chip; got {name!r}")
    if chip := shipped(name):
        return chip
    if name.strip().lower().endswith(".toml") or os.path.isfile(name):
        return load_chip(name)
    known = ", ".join((*chip_names(), *part_names()))
    raise ValueError(f"unknown chip {name!r}; use one of {known}, or a chip file")


def save_chip(chip: Chip | str, path: str | os.PathLike[str]) -> None:
    """Writes a chip for `get_chip` and `--chip` to read, whole or not at all.

    The constants that it shares with its base are written too, so that the file keeps its meaning
    when a later release changes them.

    Raises:
        ValueError: If the chip could not be read back.
    """
    chip = get_chip(chip)
    as_shipped = set(_base(chip.name).constants)
    changed = {constant.name for constant in chip.constants if constant not in as_shipped}
    if "cube_cores" in changed:
        # Set alone, it would take the vector cores with it.
        changed.add("vector_cores")
    lines = [
        "# A chip for npu-model: give this file's path to --chip or get_chip.",
        f"format_version = {FORMAT_VERSION}",
        f"base = {_toml(chip.name)}",
        "\n# Where it differs from its base.\n[constants]",
        *(_line(constant) for constant in chip.constants if constant.name in changed),
        "\n# The rest, as the base had them when this was saved.\n[inherited]",
        *(_line(constant) for constant in chip.constants if constant.name not in changed),
    ]
    text = "\n".join(lines) + "\n"
    _chip_of(tomllib.loads(text))
    with atomic_writer(path) as file:
        file.write(text.encode(errors="replace"))


def load_chip(path: str | os.PathLike[str]) -> Chip:
    """The chip in a file of up to 1 MiB. Constants that it leaves out are its base's.

    Raises:
        OSError: If the file cannot be opened.
        ValueError: If it is broken or too new, or has an unknown key or a value out of range.
    """
    try:
        with open(os.fspath(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise type(error)(f"cannot read chip file {path}: {error.strerror or error}") from None
    try:
        return _chip_of(_parsed(data))
    except (ValueError, TypeError) as error:
        raise ValueError(f"chip file {path}: {error}") from None


def _line(constant: Constant) -> str:
    entry = ", ".join(f"{key} = {_toml(getattr(constant, key))}" for key in _ENTRY_KEYS)
    return f"{constant.name} = {{ {entry} }}"


def _toml(value: Any) -> str:
    """TOML spells these values as JSON does, but for one character and the non-finite floats."""
    if isinstance(value, float):
        return repr(float(value))
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _parsed(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES // 2**20} MiB")
    text = decode(data).content.removeprefix("\ufeff")
    try:
        return tomllib.loads(re.sub(r"\r+\n?", "\n", text))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid TOML: {error}") from None


def _chip_of(document: dict[str, Any]) -> Chip:
    # The version comes first: a newer file may well have keys that are unknown here.
    if "format_version" in document:
        version = whole_number("format_version", document["format_version"], least=1)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"it has format_version {version} and this release reads up to {FORMAT_VERSION}; "
                "upgrade npu-model"
            )
    _check_keys(document, _KEYS, required=_KEYS[:2], where="at the top")
    chip = _base(document["base"])
    for table in _TABLES:
        if not isinstance(entries := document.get(table, {}), dict):
            raise TypeError(f"{table} must be a table, headed [{table}]; got {entries!r}")
        chip = _with(chip, {name: _constant(name, entry) for name, entry in entries.items()})
    stated = {name for table in _TABLES for name in document.get(table, {})}
    if "inherited" in document and "launch_us" in stated and "library_cube_us" not in stated:
        return _as_first_saved(chip, stated)
    return chip


def _as_first_saved(chip: Chip, stated: set[str]) -> Chip:
    """The first release saved one launch cost and one range, which were meant for all kernels."""
    values = {
        **dict.fromkeys(("library_per_core_us", "library_cube_us", "split_request_cycles"), 0.0),
        **dict.fromkeys(("library_matmul_factor", "shared_miss_share"), 1.0),
        **{f"{end}{size}": chip[end] for end in _RANGE for size in ("_short", "_medium")},
    }
    values = {name: value for name, value in values.items() if name not in stated}
    return chip.with_fitted(values, "the chip file is older than this constant", basis="assumed")


def _check_keys(
    table: dict[str, Any], known: tuple[str, ...], *, required: tuple[str, ...], where: str
) -> None:
    for key in table:
        if key not in known:
            raise ValueError(f"unknown key {key!r} {where}; the keys there are {', '.join(known)}")
    for key in required:
        if key not in table:
            raise ValueError(f"the key {key} is missing {where}")


def _base(name: Any) -> Chip:
    return get_chip(
        one_of(
            "base", name.upper() if isinstance(name, str) else name, (*chip_names(), *part_names())
        )
    )


def _constant(name: str, entry: Any) -> Constant:
    entry = entry if isinstance(entry, dict) else {"value": entry}
    _check_keys(entry, _ENTRY_KEYS, required=("value",), where=f"in {name}")
    value, source = entry["value"], entry.get("source", "given in a chip file")
    if not isinstance(source, str):
        raise TypeError(f"the source of {name} must be text; got {source!r}")
    if isinstance(value, int) and value.bit_length() > 63:
        raise ValueError(f"{name} must fit in 64 bits")
    basis = one_of(f"the basis of {name}", entry.get("basis", "override"), BASES)
    return Constant(name, tuple(value) if isinstance(value, list) else value, basis, source)


def _with(chip: Chip, given: dict[str, Constant]) -> Chip:
    if "name" in given:
        raise ValueError(f"the {chip.name} has no constant 'name'")
    # By repr, since True equals 1.
    new = {n: c.value for n, c in given.items() if n not in chip or repr(c.value) != repr(chip[n])}
    changed = get_chip(chip, **new)
    for name in new:
        _check_range(changed, name)
    return Chip(chip.name, chip.family, tuple(given.get(c.name, c) for c in changed.constants))


def _check_range(chip: Chip, name: str) -> None:
    """Holds a value of the right type against what the known chips have."""
    value, chips = chip[name], list(map(get_chip, chip_names()))
    known = [other[name] for other in chips if name in other]
    if name in ("mmad", "narrowing", "subnormals", "hf32_bits"):
        _ = chip.arithmetic
    elif name == "unified":
        raise ValueError("unified cannot be changed; take a base of the other family")
    elif isinstance(value, str) and name != "l2_start":
        if name.endswith("_pipe"):
            known = [
                c.value for other in chips for c in other.constants if c.name.endswith("_pipe")
            ]
        one_of(name, value, dict.fromkeys(known))
    elif isinstance(value, tuple):
        for item in value:
            one_of(f"each of {name}", item, dict.fromkeys(x for items in known for x in items))
    elif not isinstance(value, bool | str) and min(known) > 0:
        least = 0 if name.endswith(("_cycles", "_us")) else min(known) / _MAX_FACTOR
        if not least <= value <= (most := max(known) * _MAX_FACTOR):
            raise ValueError(f"{name} must be from {least:g} to {most:g}; got {value:g}")
