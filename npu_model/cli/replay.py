"""`npu-model replay`."""

from typing import Annotated

import typer

from npu_model.cli import options, output


def replay(
    kernel: options.KernelName,
    inputs: options.InputsFile = None,
    case: options.CaseName = None,
    chip: options.ChipName = None,
    tiling: options.TilingFields = None,
    variant: options.Variants = None,
    template: options.Templates = None,
    scheduler: options.Schedulers = None,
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
    Examples:
      npu-model replay gdr --inputs activations.npz --chip 310P3
      npu-model replay softmax --template all
      npu-model replay matmul --scheduler fixed_split_k --tiling single_core_k=1024
    """
    from npu_model import replaying
    from npu_model.cli.job import prepare
    from npu_model.side_by_side import ReplaysSideBySide

    output.check_picture_paths(trace, plot, inputs)
    job = prepare(kernel, chip, path=inputs, case=case)
    forms = job.forms(tiling, variant, template=template, scheduler=scheduler)
    output.check_one_form(forms, trace, plot)
    results = {
        name: replaying.replay(job.kernel, job.inputs, chip=job.chip, execute=execute, **vars(form))
        for name, form in forms.items()
    }
    first, notes = next(iter(results.values())), job.notes
    output.save_pictures(first.estimate, trace, plot)
    if variant and not execute:
        notes = [*notes, "The error is the reference's. A bug shows only with --execute."]
    if len(forms) == 1:
        output.show(first, first.to_dict(), as_json=as_json, notes=notes)
    else:
        table = ReplaysSideBySide(results)
        data = job.to_dict(forms) | table.to_dict()
        output.show(f"{job.heading(forms)}\n\n{table}", data, as_json=as_json, notes=notes)
    differs = any(any((result.differing or {}).values()) for result in results.values())
    return output.FINDING if differs else 0
