"""`npu-model estimate`."""

from npu_model.cli import options, output


def estimate(
    kernel: options.KernelName,
    size: options.Sizes = None,
    inputs: options.InputsFile = None,
    case: options.CaseName = None,
    chip: options.ChipName = None,
    tiling: options.TilingFields = None,
    variant: options.Variants = None,
    template: options.Templates = None,
    scheduler: options.Schedulers = None,
    trace: options.TraceFile = None,
    plot: options.PlotFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Model a kernel's time from its sizes alone.

    \b
    Examples:
      npu-model estimate gdr --size tokens=2048 --size heads=16
      npu-model estimate gdr --variant vector-only --variant repaired
      npu-model estimate softmax --size shape=4096,4096 --template all
      npu-model estimate matmul --size m=256,n=256,k=16384 --scheduler all
      npu-model estimate matmul-leaky-relu --variant unfused --variant fused
    """
    from npu_model.cli.job import prepare
    from npu_model.side_by_side import SideBySide
    from npu_model.sim.estimate import estimate as estimate_program

    output.check_picture_paths(trace, plot, inputs)
    job = prepare(kernel, chip, path=inputs, case=case, sizes=size)
    forms = job.forms(tiling, variant, template=template, scheduler=scheduler)
    output.check_one_form(forms, trace, plot)
    estimates = {name: estimate_program(job.program(form)) for name, form in forms.items()}
    first = next(iter(estimates.values()))
    output.save_pictures(first, trace, plot)
    result = SideBySide(estimates) if len(forms) > 1 else first
    data = job.to_dict(forms) | result.to_dict()
    output.show(f"{job.heading(forms)}\n\n{result}", data, as_json=as_json, notes=job.notes)
