"""The arguments that several subcommands share."""

from pathlib import Path
from typing import Annotated

import typer

KernelName = Annotated[
    str, typer.Argument(metavar="KERNEL", help="gdr, or module:NAME for a Kernel of your own.")
]
ChipName = Annotated[str, typer.Option("--chip", metavar="NAME", help="See npu-model chips.")]
InputsFile = Annotated[
    Path | None,
    typer.Option("--inputs", metavar="FILE", help="An .npz of the inputs, by name."),
]
CaseName = Annotated[
    str | None,
    typer.Option("--case", metavar="NAME", help="A built-in case; by default the kernel's first."),
]
Sizes = Annotated[
    list[str] | None,
    typer.Option(
        "--size",
        metavar="KEY=VALUE",
        help="Sets a size; the rest are the case's. For gdr: lengths (64,0,77), key_heads, "
        "value_heads, key_dim, value_dim, has_g; or tokens, heads and dim for short.",
    ),
]
TilingFields = Annotated[
    list[str] | None,
    typer.Option(
        "--tiling",
        metavar="KEY=VALUE",
        help="Overrides a field of the default tiling. For gdr: align_k, v_step, cores.",
    ),
]
VARIANT_HELP = (
    "Another form of the kernel. For gdr: vector-only, batched, repaired (the default), or a "
    "real bug put back: cast-in-place, scratch-overflow, missing-flags, row-overrun, stale-upper."
)
VariantName = Annotated[str | None, typer.Option("--variant", metavar="NAME", help=VARIANT_HELP)]
TraceFile = Annotated[
    Path | None, typer.Option("--trace", metavar="FILE", help="Write a Perfetto trace (JSON).")
]
PlotFile = Annotated[
    Path | None,
    typer.Option("--plot", metavar="FILE", help="Draw the pipes and UB (.png, .svg or .pdf)."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]

DEFAULT_CHIP = "310P3"
