"""`npu-model golden`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from npu_model.cli import options, output
from npu_model.cli.diagnose import ArithmeticFields, arithmetic_of
from npu_model.reports import Section, render


def golden(
    out: Annotated[Path, typer.Option("--out", metavar="FOLDER", help="A new or empty folder.")],
    kernel: Annotated[
        str | None, typer.Argument(metavar="KERNEL", help="As for replay. Not with --probe.")
    ] = None,
    size: options.Sizes = None,
    chip: options.ChipName = None,
    tiling: options.TilingFields = None,
    arithmetic: ArithmeticFields = None,
    file_format: Annotated[
        str, typer.Option("--format", metavar="NAME", help="bin or npy.")
    ] = "bin",
    probe: Annotated[
        bool,
        typer.Option(
            "--probe", help="Write the experiments that tell a chip's arithmetic instead."
        ),
    ] = False,
    as_json: options.AsJson = False,
) -> int:
    """Write inputs and expected outputs that test a kernel of your sizes.

    Run your kernel on each case's input folder, save its results in the case's output folder,
    and pass the whole folder to npu-model diagnose.

    \b
    Examples:
      npu-model golden gdr --size tokens=512,heads=4 --out cases
      npu-model golden softmax --size shape=8,4000,32 --size dtype=bfloat16 --out cases --format npy
      npu-model golden --probe --out probe
    """
    if probe == (kernel is not None) or (probe and (size or chip or tiling or arithmetic)):
        raise ValueError("give a KERNEL, or --probe with only --out and --format")
    from npu_model.cases import cases
    from npu_model.cli.job import prepare
    from npu_model.cli.tilings import chosen_tilings
    from npu_model.golden import write_cases, write_probe

    if kernel is None:
        entries, command = (
            write_probe(out, file_format=file_format),
            f"npu-model diagnose --probe {out}",
        )
    else:
        job = prepare(kernel, chip, path=None, case=None, sizes=size)

        def tiling_for(problem: Any) -> Any:
            return chosen_tilings(job.kernel, problem, job.chip, tiling or (), {})[""]

        listed = cases(
            job.kernel, job.problem, tiling_for=tiling_for, arithmetic=arithmetic_of(arithmetic)
        )
        entries = write_cases(out, listed, file_format=file_format)
        command = f"npu-model diagnose {kernel} {out}"
    rows = [(name, entry["covers"]) for name, entry in entries.items()]
    names = ", ".join(f"{name}.{file_format}" for name in next(iter(entries.values()))["outputs"])
    sections = [
        Section(f"Wrote {len(entries)} cases to {out}", ("case", "what"), rows),
        Section(f"Save your results in each CASE/output as {names}. Then run: {command}"),
    ]
    output.show(render(sections), {"folder": out, "cases": entries}, as_json=as_json)
    return 0
