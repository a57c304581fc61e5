"""`npu-model check`."""

from typing import Annotated

import typer

from npu_model.cli import options, output


def check(
    kernel: options.KernelName,
    size: options.Sizes = None,
    inputs: options.InputsFile = None,
    case: options.CaseName = None,
    chip: options.ChipName = options.DEFAULT_CHIP,
    tiling: options.TilingFields = None,
    variant: options.VariantName = None,
    auto_sync: Annotated[
        bool, typer.Option(help="Whether the compiler adds vector barriers and scalar flags.")
    ] = True,
    as_json: options.AsJson = False,
) -> int:
    """Find a kernel's races, overlaps, overruns and hangs. Exit 1 on an error.

    \b
    Example:
      npu-model check gdr --variant cast-in-place
    """
    from npu_model.cli.job import prepare
    from npu_model.sim import hazards

    job = prepare(kernel, chip, path=inputs, case=case, tiling=tiling, sizes=size)
    findings = hazards.check(job.program(variant), auto_sync=auto_sync)
    data = job.to_dict() | findings.to_dict()
    output.show(f"{job.heading}\n\n{findings}", data, as_json=as_json, notes=job.notes)
    return output.FINDING if findings.errors else 0
