"""`npu-model replay`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from npu_model.cli import options, output

if TYPE_CHECKING:
    from npu_model.cli.job import Form, Job
    from npu_model.precision import ErrorBudget

# Up to this many input values, tracing and compiling take longer than running.
_SMALL_INPUTS = 2**22


def replay(
    context: typer.Context,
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
    from npu_model.cli.job import KERNELS, prepare
    from npu_model.side_by_side import ReplaysSideBySide

    output.check_picture_paths(trace, plot, inputs)
    job = prepare(kernel, chip, path=inputs, case=case)
    forms = job.forms(tiling, variant, template=template, scheduler=scheduler)
    output.check_one_form(forms, trace, plot)
    of_casts = _budget_ahead(job, forms) if context.obj and kernel in KERNELS else lambda: None
    results = {
        name: replaying.replay(job.kernel, job.inputs, chip=job.chip, execute=execute, **vars(form))
        for name, form in forms.items()
    }
    first, notes = next(iter(results.values())), job.notes
    first = dataclasses.replace(first, _of_casts=of_casts())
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


def _budget_ahead(job: "Job", forms: Mapping[str, "Form"]) -> Callable[[], "ErrorBudget | None"]:
    """The error budget takes about as long to trace as all the rest, so it starts first."""
    from npu_model.cli.ahead import ahead
    from npu_model.kernel import version_of
    from npu_model.replaying import replay_budget

    form, *others = forms.values()
    if others or sum(getattr(x, "size", 1) for x in job.inputs.values()) > _SMALL_INPUTS:
        return lambda: None
    arguments = {**job.inputs, **version_of(job.kernel, form.variant).reference}
    call = job.kernel, arguments, form.tiling, job.chip.arithmetic
    return ahead(lambda: replay_budget(*call, casts_only=True))
