"""Writes the manual's table of calls from the instruction table. Run it to rewrite the page."""

import collections
from pathlib import Path

from npu_model import get_chip
from npu_model.isa.instruction import VectorCost
from npu_model.isa.table import ROWS
from npu_model.isa.types import DTYPES, FAMILIES
from npu_model.tile import Builder

PAGE = Path(__file__).parents[1] / "docs/kernels/call-table.md"
HEAD = """# Calls by chip and type

This page is generated from the instruction table by `python -m tests.call_table`. It lists the
calls of [the tile language](tile-language.md) that are instructions, with the types that each chip
takes in any form of the call. A dash means that the chip lacks the call.

`f16`, `bf16` and `f32` are the float types, and `i8` to `u64` the signed and unsigned integers.
`f32←f16` has a destination of the first type and a source of the second. "Cost" names the chip
constants of a vector call, as in `exp_32_cycles`, and says whether they are assumed on A2, the only
family for which they were published.
"""


def short(dtype):
    name = dtype.name
    return name.replace("float", "f").replace("uint", "u").replace("int", "i")


def types_text(signatures):
    if signatures is None:
        return "-"
    plain = [dtype for dtype in DTYPES if (dtype,) in signatures or (dtype, dtype) in signatures]
    parts = ["all" if len(plain) == len(DTYPES) else " ".join(map(short, plain))]
    for dst in DTYPES:
        if sources := [short(src) for src in DTYPES if src != dst and (dst, src) in signatures]:
            parts.append(f"{short(dst)}←{'/'.join(sources)}")
    return ", ".join(filter(None, parts)) or "yes"


def cost_text(rows):
    basis = {constant.name: constant.basis for constant in get_chip("A2").constants}
    names = dict.fromkeys(row.cost.name for row in rows if isinstance(row.cost, VectorCost))
    assumed = (
        any(basis.get(f"{n}_{bits}_cycles") == "assumed" for bits in (16, 32)) for n in names
    )
    return ", ".join(f"`{n}`{' (assumed)' * flag}" for n, flag in zip(names, assumed, strict=True))


def page():
    calls = collections.defaultdict(list)
    for row in ROWS.values():
        if hasattr(Builder, row.name) or hasattr(Builder, f"{row.name}_"):
            calls[row.name].append(row)
    lines = ["| Call | Pipe | 310P | A2 | 950 | Cost |", "|---|---|---|---|---|---|"]
    for name, rows in sorted(calls.items()):
        by_family = [
            {each for row in rows for each in row.signatures.get(family, ())} or None
            for family in FAMILIES
        ]
        if name.startswith("cross_core"):
            # The 310P has these rows only as the steps of sync_all, which polls GM there.
            by_family = [
                {()} if get_chip(family)["cross_core_modes"] else None for family in FAMILIES
            ]
        pipes = " ".join(sorted({row.pipe or "any" for row in rows}))
        cells = [f"`{name}`", pipes, *map(types_text, by_family), cost_text(rows)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([HEAD, *lines, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
