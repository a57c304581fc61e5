"""`npu-model diagnose`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from npu_model.cli import options, output
from npu_model.cli.overrides import parse_overrides

if TYPE_CHECKING:
    from npu_model.numerics import Arithmetic

ArithmeticFields = Annotated[
    list[str] | None,
    typer.Option(
        "--arithmetic",
        metavar="KEY=VALUE",
        help="Changes a field of the reference's arithmetic, such as mmad=serial.",
    ),
]


def arithmetic_of(pairs: list[str] | None) -> "Arithmetic":
    from npu_model.numerics import EXACT

    return dataclasses.replace(EXACT, **parse_overrides("--arithmetic", pairs or (), EXACT))


def diagnose(
    kernel: Annotated[
        str | None, typer.Argument(metavar="KERNEL", help="As for replay. Not with --probe.")
    ] = None,
    path: Annotated[
        Path | None,
        typer.Argument(
            metavar="PATH",
            help="A folder written by golden, or a file or folder with both inputs and results.",
        ),
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option("--inputs", metavar="PATH", help="A file or folder of inputs.")
    ] = None,
    observed: Annotated[
        list[Path] | None,
        typer.Option(
            "--observed",
            metavar="PATH",
            help="A file or folder of outputs and intermediates. A lone array is the main output.",
        ),
    ] = None,
    array: Annotated[
        list[str] | None,
        typer.Option(
            "--array",
            metavar="NAME=SOURCE[:TYPE][:SHAPE][:NZ]",
            help="One input, output or intermediate: a file, or an array of the other files such "
            "as desc_7 or input_0. A raw input needs its type and shape. "
            ":pitch=N is for padded rows.",
        ),
    ] = None,
    argument: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="NAME=VALUE", help="A small input, such as scale=0.088 or axis=1."
        ),
    ] = None,
    case: Annotated[
        str | None,
        typer.Option(
            "--case", metavar="NAME", help="One case of a golden folder, or a built-in one."
        ),
    ] = None,
    chip: options.ChipName = None,
    tiling: options.TilingFields = None,
    template: Annotated[str | None, typer.Option(metavar="NAME", help="For softmax.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="NAME", help="For the matmuls.")] = None,
    arithmetic: ArithmeticFields = None,
    probe: Annotated[
        Path | None,
        typer.Option(
            "--probe", metavar="FOLDER", help="Read the results of golden --probe instead."
        ),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option("--plot", metavar="FILE", help="Draw the error map (.png, .svg or .pdf)."),
    ] = None,
    as_json: options.AsJson = False,
) -> int:
    """Tell whether a kernel's results are bit-equal, rounding or a bug, and where. Exit 1 on a bug.

    \b
    Examples:
      npu-model diagnose gdr dump.npz --plot errors.png
      npu-model diagnose softmax --array x=x.bin:fp16:4,8192,128 --array y=y.bin
      npu-model diagnose gdr --inputs in.npz --observed dump.log --array chunk0_T=desc_7
      npu-model diagnose gdr cases
      npu-model diagnose --probe probe
    """
    of_one_call = inputs, observed, array, argument, chip, tiling, template, scheduler, arithmetic
    if (probe is None) == (kernel is None) or (probe and any((*of_one_call, case, plot))):
        raise ValueError("give a KERNEL and its dump, or --probe FOLDER alone")
    from npu_model.cli import dumps_given
    from npu_model.cli.compile_cache import use_compile_cache
    from npu_model.cli.job import load_kernel
    from npu_model.golden import diagnose_folder, identify_folder
    from npu_model.golden.manifest import MANIFEST

    use_compile_cache()
    if kernel is None:
        assert probe is not None
        learnt = identify_folder(probe)
        output.show(learnt, learnt.to_dict(), as_json=as_json)
        return output.FINDING if learnt.unmodelled else 0
    output.check_picture_paths(None, plot, inputs or path)
    record = load_kernel(kernel)
    if path is not None and (path / MANIFEST).exists():
        if any(of_one_call):
            raise ValueError(
                f"{path} has a manifest, so give only --case, --plot or --json with it"
            )
        folder = diagnose_folder(record, path, case=case)
        output.show(folder, folder.to_dict(), as_json=as_json)
        found = folder.worst
    else:
        files = dumps_given.Files(
            inputs or path, [*filter(None, [path]), *(observed or ())], array or ()
        )
        choices = {"template": template, "scheduler": scheduler}
        call = dumps_given.Call(
            case, argument or (), chip, tiling or (), choices, arithmetic_of(arithmetic)
        )
        found, notes = dumps_given.diagnose_files(record, files, call)
        data = found.to_dict()
        output.show(found, data, as_json=as_json, notes=[*notes, *found.notes * as_json])
    if plot:
        found.save_plot(plot)
    return output.FINDING if found.verdict == "bug" else 0
