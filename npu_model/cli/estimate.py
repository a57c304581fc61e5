"""`npu-model estimate`."""

from typing import Annotated

import typer

from npu_model.cli import options, output

Variants = Annotated[
    list[str] | None,
    typer.Option(
        "--variant", metavar="NAME", help=f"{options.VARIANT_HELP} Give several to compare them."
    ),
]


def estimate(
    kernel: options.KernelName,
    size: options.Sizes = None,
    inputs: options.InputsFile = None,
    case: options.CaseName = None,
    chip: options.ChipName = options.DEFAULT_CHIP,
    tiling: options.TilingFields = None,
    variant: Variants = None,
    trace: options.TraceFile = None,
    plot: options.PlotFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Model a kernel's time from its sizes alone.

    \b
    Examples:
      npu-model estimate gdr --size tokens=2048 --size heads=16
      npu-model estimate gdr --variant vector-only --variant repaired
    """
    from npu_model.cli.job import prepare
    from npu_model.side_by_side import SideBySide
    from npu_model.sim.estimate import estimate as estimate_program

    names = list(dict.fromkeys(variant or [""]))
    if len(names) > 1 and (trace or plot):
        raise ValueError(f"--trace and --plot show one variant; got {len(names)}")
    output.check_picture_paths(trace, plot, inputs)
    job = prepare(kernel, chip, path=inputs, case=case, tiling=tiling, sizes=size)
    programs = {name: job.program(name or None) for name in names}
    estimates = {name: estimate_program(program) for name, program in programs.items()}
    output.save_pictures(estimates[names[0]], trace, plot)
    result = SideBySide(estimates) if len(names) > 1 else estimates[names[0]]
    data = job.to_dict() | result.to_dict()
    output.show(f"{job.heading}\n\n{result}", data, as_json=as_json, notes=job.notes)
