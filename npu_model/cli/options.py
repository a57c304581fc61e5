"""The arguments that several subcommands share."""

from pathlib import Path
from typing import Annotated

import typer

_KERNELS = "gdr, softmax, matmul, matmul-leaky-relu, or module:NAME for a Kernel of your own."
KernelName = Annotated[str, typer.Argument(metavar="KERNEL", help=_KERNELS)]
KernelUnlessProbe = Annotated[
    str | None, typer.Argument(metavar="KERNEL", help=f"{_KERNELS} Not with --probe.")
]
ChipName = Annotated[
    str | None,
    typer.Option(
        "--chip",
        metavar="NAME",
        help="See npu-model chips; or a chip file. By default the kernel's own chip.",
    ),
]
InputsFile = Annotated[
    Path | None,
    typer.Option(
        "--inputs", metavar="PATH", help="The inputs by name: .npz, safetensors, .pt or a folder."
    ),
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
        help="Sets a size; the rest are the case's. gdr: lengths (64,0,77), key_heads, "
        "value_heads, key_dim, value_dim, has_g; or tokens, heads and dim for short. softmax: "
        "shape (4,8192,128), axis, dtype, out_dtype. matmul: m, n, k, dtype, bias, batch and more.",
    ),
]
TilingFields = Annotated[
    list[str] | None,
    typer.Option(
        "--tiling",
        metavar="KEY=VALUE",
        help="Overrides a field of the default tiling. gdr: align_k, v_step, cores. softmax: "
        "tile_len, bin_size, cores. matmul: base_m, base_n, base_k, single_core_k, k_l1 and more.",
    ),
]
_SEVERAL = "Give several, or all, to compare them."
Variants = Annotated[
    list[str] | None,
    typer.Option(
        "--variant",
        metavar="NAME",
        help="Another form of the kernel; give several to compare them. gdr: vector-only, batched, "
        "repaired (the default), or a known fault put back: cast-in-place, scratch-overflow, "
        "missing-flags, row-overrun, stale-upper. matmul-leaky-relu: fused (the default), unfused, "
        "mode-0, mode-1, mode-4, kfc, or a fault: no-signal-back, unequal-counts, idle-skips-wait, "
        "tail-offset.",
    ),
]
_TEMPLATES = (
    "For softmax: ara_recompute, ara_full_load, ara_online, ar_recompute, ar_full_load or "
    "ar_small_r."
)
Template = Annotated[str | None, typer.Option("--template", metavar="NAME", help=_TEMPLATES)]
Templates = Annotated[
    list[str] | None, typer.Option("--template", metavar="NAME", help=f"{_TEMPLATES} {_SEVERAL}")
]
_SCHEDULERS = "For the matmuls: stream_k, catlass, data_parallel, fixed_split_k or two_tile."
Scheduler = Annotated[str | None, typer.Option("--scheduler", metavar="NAME", help=_SCHEDULERS)]
Schedulers = Annotated[
    list[str] | None, typer.Option("--scheduler", metavar="NAME", help=f"{_SCHEDULERS} {_SEVERAL}")
]
ArithmeticFields = Annotated[
    list[str] | None,
    typer.Option(
        "--arithmetic",
        metavar="KEY=VALUE",
        help="Overrides a field of the arithmetic, such as mmad=serial.",
    ),
]
TraceFile = Annotated[
    Path | None, typer.Option("--trace", metavar="FILE", help="Write a Perfetto trace (JSON).")
]
PlotFile = Annotated[
    Path | None,
    typer.Option("--plot", metavar="FILE", help="Draw the pipes and buffers (.png, .svg or .pdf)."),
]
TimingTable = Annotated[
    Path,
    typer.Argument(
        metavar="TABLE", help="Timings: the profiler's op_summary.csv, or your own table."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
L2Start = Annotated[
    str | None,
    typer.Option(
        "--l2",
        metavar="STATE",
        help="What L2 holds at the launch: cold (nothing), warm (as in a loop on the same "
        "buffers) or in-model (what a model's earlier operators leave).",
    ),
]
OwnKernels = Annotated[
    list[str] | None,
    typer.Option(
        "--kernel",
        metavar="[OP=]KERNEL",
        help="A kernel of your own, as module:NAME or as an AscendC file or folder, PATH[:ENTRY], "
        "for the rows whose op is OP, or is KERNEL or its name. Give it once for each kernel.",
    ),
]
KernelHeaders = Annotated[
    list[Path] | None, typer.Option("-I", metavar="DIR", help="A folder of headers for --kernel.")
]
