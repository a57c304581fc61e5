"""`npu-model tune`."""

from typing import Annotated

import typer

from npu_model.cli import options, output


def tune(
    kernel: options.KernelName,
    size: options.Sizes = None,
    inputs: options.InputsFile = None,
    case: options.CaseName = None,
    chip: options.ChipName = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many tilings to list.")] = 10,
    variant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Another form of the kernel, as in estimate.")
    ] = None,
    error: Annotated[
        bool, typer.Option("--error", help="Add each listed tiling's error on the inputs.")
    ] = False,
    seconds: Annotated[
        float, typer.Option(min=0, help="When to stop simulating a space of over 128 tilings.")
    ] = 12,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Simulate every tiling, however long it takes.")
    ] = False,
    trace: options.TraceFile = None,
    plot: options.PlotFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Rank a kernel's tilings, templates and schedulers by modelled time.

    --trace and --plot show the winner.

    \b
    Examples:
      npu-model tune matmul --size m=1024,n=3072,k=8192 --chip 910B3
      npu-model tune softmax --size shape=64,50257 --size axis=1
      npu-model tune gdr --inputs activations.npz --error
    """
    from npu_model import tuning
    from npu_model.cli.job import prepare

    if error and size:
        raise ValueError("--error needs values and --size sets only sizes; give --inputs FILE")
    output.check_picture_paths(trace, plot, inputs)
    job = prepare(kernel, chip, path=inputs, case=case, sizes=size)
    ranking = tuning.tune(
        job.kernel,
        job.problem,
        chip=job.chip,
        top=top,
        inputs=job.inputs if error else None,
        variant=variant,
        seconds=None if exhaustive else seconds,
    )
    assert ranking[0].estimate is not None
    output.save_pictures(ranking[0].estimate, trace, plot)
    output.show(ranking, ranking.to_dict(), as_json=as_json, notes=job.notes)
