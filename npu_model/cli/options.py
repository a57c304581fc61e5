"""The arguments that several subcommands share."""

from pathlib import Path
from typing import Annotated

import typer

_KERNELS = "One of gdr, softmax, matmul and matmul-leaky-relu, or module:NAME for your own Kernel."
KernelName = Annotated[str, typer.Argument(metavar="KERNEL", help=_KERNELS)]
KernelUnlessProbe = Annotated[
    str | None, typer.Argument(metavar="KERNEL", help=f"{_KERNELS} Leave it out with --probe.")
]
ChipName = Annotated[
    str | None,
    typer.Option(
        "--chip",
        metavar="NAME",
        help="A chip that npu-model chips lists, or a chip file. The default is the chip that the "
        "kernel was written for.",
    ),
]
InputsFile = Annotated[
    Path | None,
    typer.Option(
        "--inputs",
        metavar="PATH",
        help="Read the inputs, by name, from an .npz, safetensors or .pt file, or a folder.",
    ),
]
CaseName = Annotated[
    str | None,
    typer.Option(
        "--case", metavar="NAME", help="Use a built-in set of inputs. The default is the first."
    ),
]
Sizes = Annotated[
    list[str] | None,
    typer.Option(
        "--size",
        metavar="KEY=VALUE",
        help="Set a size, such as tokens=2048. The other sizes stay those of the built-in case. "
        "gdr has lengths (such as 64,0,77), key_heads, value_heads, key_dim, value_dim and has_g, "
        "or tokens, heads and dim for short. softmax has shape (such as 4,8192,128), axis, dtype "
        "and out_dtype. matmul has m, n, k, dtype, bias, batch and more.",
    ),
]
TilingFields = Annotated[
    list[str] | None,
    typer.Option(
        "--tiling",
        metavar="KEY=VALUE",
        help="Change a field of the default tiling. gdr has align_k, v_step and cores. softmax has "
        "tile_len, bin_size and cores. matmul has base_m, base_n, base_k, single_core_k, k_l1 and "
        "more.",
    ),
]
_SEVERAL = 'Give several, or "all", to compare them.'
Variants = Annotated[
    list[str] | None,
    typer.Option(
        "--variant",
        metavar="NAME",
        help="Use another version of the kernel, or give several to compare them. gdr has "
        "vector-only, batched and repaired (the default), and versions with a known bug: "
        "cast-in-place, scratch-overflow, missing-flags, row-overrun and stale-upper. "
        "matmul-leaky-relu has fused (the default), unfused, mode-0, mode-1, mode-4 and kfc, and "
        "with a bug: no-signal-back, unequal-counts, idle-skips-wait and tail-offset.",
    ),
]
_TEMPLATES = (
    "Choose softmax's algorithm: ara_recompute, ara_full_load, ara_online, ar_recompute, "
    "ar_full_load or ar_small_r."
)
Template = Annotated[str | None, typer.Option("--template", metavar="NAME", help=_TEMPLATES)]
Templates = Annotated[
    list[str] | None, typer.Option("--template", metavar="NAME", help=f"{_TEMPLATES} {_SEVERAL}")
]
_SCHEDULERS = (
    "Choose how a matmul shares its tiles among cores: stream_k, catlass, data_parallel, "
    "fixed_split_k or two_tile."
)
Scheduler = Annotated[str | None, typer.Option("--scheduler", metavar="NAME", help=_SCHEDULERS)]
Schedulers = Annotated[
    list[str] | None, typer.Option("--scheduler", metavar="NAME", help=f"{_SCHEDULERS} {_SEVERAL}")
]
ArithmeticFields = Annotated[
    list[str] | None,
    typer.Option(
        "--arithmetic",
        metavar="KEY=VALUE",
        help="Change an assumption about how the chip rounds, such as mmad=serial.",
    ),
]
TraceFile = Annotated[
    Path | None,
    typer.Option("--trace", metavar="FILE", help="Write a JSON trace to open in Perfetto."),
]
PlotFile = Annotated[
    Path | None,
    typer.Option(
        "--plot", metavar="FILE", help="Draw a timeline of pipes and buffers (.png, .svg or .pdf)."
    ),
]
TimingTable = Annotated[
    Path,
    typer.Argument(
        metavar="TABLE",
        help="Measured times: the profiler's op_summary.csv, or a table of your own.",
    ),
]
TableEncoding = Annotated[
    str | None,
    typer.Option(
        "--encoding", metavar="NAME", help="The table's encoding, such as gbk. By default detected."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Full = Annotated[
    bool, typer.Option("--full", help="Print the whole report instead of one screen of it.")
]
L2Start = Annotated[
    str | None,
    typer.Option(
        "--l2",
        metavar="STATE",
        help="Say what the L2 cache holds when the kernel starts: cold (nothing), warm (its "
        "tensors, as in a benchmark loop) or in-model (what a model's earlier operators leave).",
    ),
]
OwnKernels = Annotated[
    list[str] | None,
    typer.Option(
        "--kernel",
        metavar="[OP=]KERNEL",
        help="Model some rows with your own kernel: module:NAME, or an AscendC file or folder as "
        "PATH[:ENTRY]. It is used for the rows whose op is OP. Without OP=, their op must be "
        "KERNEL or the kernel's name. Repeat the option for each kernel.",
    ),
]
KernelHeaders = Annotated[
    list[Path] | None,
    typer.Option("-I", metavar="DIR", help="Look in this folder for the headers of a --kernel."),
]
