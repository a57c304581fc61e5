"""The command that runs AscendC source."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from npu_model.cli import options, output
from npu_model.cli.output import Answer, answer

if TYPE_CHECKING:
    from npu_model.ascendc.launch import Launch

_STANDARD_ERROR = 2


def run(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="The AscendC source, or an operator's folder.")
    ],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS]", help="For the file's own main.")
    ] = None,
    chip: Annotated[
        str, typer.Option("--chip", metavar="NAME", help="See npu-model chips; or a chip file.")
    ] = "910B3",
    include: Annotated[
        list[Path] | None, typer.Option("-I", metavar="DIR", help="A folder of headers.")
    ] = None,
    define: Annotated[
        list[str] | None, typer.Option("-D", metavar="NAME=VALUE", help="Defines a macro.")
    ] = None,
    entry: Annotated[
        str | None,
        typer.Option("--entry", metavar="NAME", help="The kernel to launch, such as add<half>."),
    ] = None,
    block_dim: Annotated[
        int | None,
        typer.Option("--block-dim", metavar="N", help="The launch's blocks; by default 1."),
    ] = None,
    arg: Annotated[
        list[str] | None,
        typer.Option(
            "--arg",
            metavar="NAME=VALUE",
            help="One of the kernel's arguments: a number, null, empty:TYPE:SHAPE, or "
            "FILE[:TYPE][:SHAPE]. NAME.FIELD=NUMBER sets a field of a struct.",
        ),
    ] = None,
    attr: Annotated[
        list[str] | None,
        typer.Option(
            "--attr", metavar="NAME=VALUE", help="An operator's attribute; a list has commas."
        ),
    ] = None,
    tiling_key: Annotated[
        int | None,
        typer.Option("--tiling-key", metavar="N", help="For an operator whose tiling --arg gives."),
    ] = None,
    inputs: options.InputsFile = None,
    save: Annotated[
        list[str] | None,
        typer.Option("--save", metavar="NAME=FILE", help="Writes an output (.npy or .bin)."),
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option(
            "--kind",
            metavar="NAME",
            help="The cores to launch on, if not the source's: vector, cube, mix_1_1 or mix_1_2.",
        ),
    ] = None,
    no_auto_sync: Annotated[
        bool,
        typer.Option("--no-auto-sync", help="Check it as built with --cce-auto-sync=off."),
    ] = False,
    malloc_fill: Annotated[
        str,
        typer.Option(
            "--malloc-fill",
            metavar="zero|nan",
            help="What memory from aclrtMalloc holds until it is written.",
        ),
    ] = "zero",
    time_limit: Annotated[
        int | None,
        typer.Option(
            "--time-limit",
            metavar="SECONDS",
            min=1,
            help="Processor time for a kernel, or for the host code between two; by default 30.",
        ),
    ] = None,
    trace: options.TraceFile = None,
    plot: options.PlotFile = None,
    span: Annotated[
        str | None,
        typer.Option("--span", metavar="FROM:TO", help="The microseconds that --plot shows."),
    ] = None,
    shown: Annotated[
        int | None,
        typer.Option(
            "--launch",
            metavar="N",
            min=1,
            help="The launch to report and plot, from 1; by default the first with an error, or "
            "the last.",
        ),
    ] = None,
    full: options.Full = False,
    as_json: options.AsJson = False,
    l2: options.L2Start = None,
) -> Answer:
    """Run, check and time AscendC source, with no chip and no toolkit.

    A file with a main runs as it is, in the present folder. Without one, options give the kernel's
    arguments. For an operator's folder they give the OpDef's inputs and outputs, and its own tiling
    function runs, unless the tiling is among them.

    The source runs as native code, with your rights.

    Exit code 1 is a hazard of severity "error", or a program that failed. Exit code 2 is source
    that does not compile or uses something that is not modelled.

    \b
    Examples:
      npu-model run add.asc --chip 910B3
      npu-model run add.asc -D TILE=2048 --plot add.png --span 10:20
      npu-model run scale.cpp --arg x=x.npy --arg y=empty:float16:8,256 --arg tiling.rows=8
      npu-model run ops/scale_add --arg x=x.npy --arg y=empty:float16:8,256 --attr alpha=0.5
    """
    output.check_paths(trace, plot, file, inputs, chip)
    from npu_model import ascendc
    from npu_model.chips import get_chip
    from npu_model.chips.catalog import with_l2
    from npu_model.cli import run_operator, run_options, run_report

    window, saved = run_options.span_of(span, plot), run_options.saved_outputs(save or [])
    macros = run_options.macros(define or [])
    modelled = with_l2(get_chip(chip), l2)
    source = ascendc.load(file, entry, chip=modelled, include=include or (), define=macros)
    source = dataclasses.replace(
        source,
        kind=kind or source.kind,
        auto_sync=source.auto_sync and not no_auto_sync,
        time_limit_s=time_limit or source.time_limit_s,
        malloc_fill=malloc_fill,
    )
    printed = _STANDARD_ERROR if as_json else None
    try:
        if source.has_main and not (
            entry
            or arg
            or attr
            or inputs
            or save
            or block_dim is not None
            or tiling_key is not None
        ):
            ran = source.run(args or (), output=printed)
        else:
            if args:
                raise ValueError(f"arguments after the file are for a main; got {args[0]!r}")
            given = run_operator.Given(arg or [], attr or [], inputs, block_dim, tiling_key)
            launch = run_operator.launched(source, given, printed)
            run_options.save_outputs(launch, saved)
            ran = ascendc.Run(0, [launch])
    except ascendc.KernelError as error:
        output.tell(f"error: {error}")
        failed: dict[str, object] = {"exit_code": None, "error": str(error), "launches": []}
        return answer("The program failed.", lambda: failed, as_json=as_json, is_finding=True)
    notes = []
    if trace or plot:
        chosen = run_report.chosen_launch(ran.launches, shown)
        notes = _save_pictures(ran.launches[chosen - 1] if chosen else None, trace, plot, window)
    return answer(
        "" if as_json else run_report.text(ran, shown, full=full),
        lambda: {"exit_code": ran.exit_code, "launches": [each.to_dict() for each in ran.launches]},
        as_json=as_json,
        notes=notes,
        is_finding=ran.exit_code != 0 or any(each.hazards.errors for each in ran.launches),
    )


def _save_pictures(
    launch: "Launch | None",
    trace: Path | None,
    plot: Path | None,
    span_us: tuple[float, float] | None,
) -> list[str]:
    """Returns a note if there is nothing to show, since the report says why."""
    try:
        estimate = launch.estimate if launch else None
    except ValueError:
        estimate = None
    if estimate is None:
        return ["No trace or plot was written, as there is no modelled time."]
    if plot:
        from npu_model.plots import plot_timeline, save_figure

        save_figure(lambda: plot_timeline(estimate, span_us=span_us), plot)
    if trace:
        estimate.save_trace(trace)
    return []
