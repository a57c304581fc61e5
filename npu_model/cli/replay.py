"""`npu-model replay`."""

from typing import Annotated

import typer

from npu_model.cli import options, output


def replay(
    kernel: options.KernelName,
    inputs: options.InputsFile = None,
    case: options.CaseName = None,
    chip: options.ChipName = options.DEFAULT_CHIP,
    tiling: options.TilingFields = None,
    variant: options.VariantName = None,
    execute: Annotated[
        bool,
        typer.Option(
            "--execute",
            help="Take the outputs from the executed program; exit 1 if the reference differs.",
        ),
    ] = False,
    trace: options.TraceFile = None,
    plot: options.PlotFile = None,
    as_json: options.AsJson = False,
) -> int:
    """Run a kernel on inputs: its error against float64 and its modelled time.

    \b
    Example:
      npu-model replay gdr --inputs activations.npz --chip 310P3
    """
    from npu_model import replaying
    from npu_model.cli.job import prepare

    output.check_picture_paths(trace, plot, inputs)
    job = prepare(kernel, chip, path=inputs, case=case, tiling=tiling)
    result = replaying.replay(
        job.kernel, job.inputs, chip=job.chip, tiling=job.tiling, variant=variant, execute=execute
    )
    output.save_pictures(result.estimate, trace, plot)
    notes = job.notes
    if variant and not execute:
        notes = [*notes, "The error is the reference's. A bug shows only with --execute."]
    output.show(result, result.to_dict(), as_json=as_json, notes=notes)
    return output.FINDING if any((result.differing or {}).values()) else 0
