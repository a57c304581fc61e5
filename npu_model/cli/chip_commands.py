"""The commands about chips and their timings: `chips`, `predict` and `calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from npu_model.cli import options, output
from npu_model.cli.output import Answer, answer
from npu_model.files import require_writable
from npu_model.reports import Section, render, size_text

if TYPE_CHECKING:
    from npu_model.chips.chip import Chip, Value
    from npu_model.timings.own_kernels import Kernels

_MEMORIES = ("UB", "L1", "L0C", "L2")


def chips(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="A chip or a chip file to show.")
    ] = None,
    as_json: options.AsJson = False,
) -> Answer:
    """Show the modelled chips, and each constant with its source.

    \b
    Example:
      npu-model chips 910B3
    """
    from npu_model.chips import chip_names, get_chip
    from npu_model.chips.catalog import chip_text, part_names

    chosen = [get_chip(each) for each in ([name] if name else chip_names())]
    shown = get_chip(name or "310P3")
    rows = [(c.name, _text(c.value), c.basis, c.source) for c in shown.constants]
    more = "" if name else " (npu-model chips NAME shows another's)"
    header = ("chip", "family", "cube cores", "vector cores", "MHz", *_MEMORIES)
    sections = [
        Section("Chips", header, [_summary(chip) for chip in chosen]),
        Section(
            f"Constants of the {chip_text(shown)}{more}", ("name", "value", "basis", "source"), rows
        ),
    ]
    if not name:
        sections.reverse()  # so that the list is what stays on the screen
        sections.append(Section(f"Other part numbers: {', '.join(part_names())}."))
    data = {"chips": [chip.to_dict() for chip in chosen]}
    return answer(render(sections), lambda: data, as_json=as_json)


def _summary(chip: "Chip") -> tuple[str, ...]:
    sizes = (size_text(chip.capacity(memory)) for memory in _MEMORIES)
    counts = (chip.cube_cores, chip.vector_cores, round(chip.clock_mhz))
    return (chip.name, chip.family, *map(str, counts), *sizes)


def _text(value: "Value") -> str:
    return (",".join(map(str, value)) or "none") if isinstance(value, tuple) else str(value)


def predict(
    table: options.TimingTable,
    chip: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A chip or a chip file, in place of each row's own."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw predicted against measured (.png, .svg or .pdf)."),
    ] = None,
    as_json: options.AsJson = False,
    kernel: options.OwnKernels = None,
    include: options.KernelHeaders = None,
    l2: options.L2Start = None,
) -> Answer:
    """Put the model's time beside each row of a table of timings.

    \b
    Examples:
      npu-model predict op_summary.csv --chip 910B3 --plot times.png
      npu-model predict op_summary.csv --chip 910B3 --kernel RmsNorm=rmsnorm:KERNEL
    """
    output.check_paths(None, plot, table, chip)
    from npu_model.timings import prediction
    from npu_model.timings.table import read_table

    rows = read_table(table)
    if chip is None and rows and not any(row.chip for row in rows):
        raise ValueError(f"{table} names no chip; give --chip, such as --chip 910B3")
    result = prediction.predict(rows, chip=chip, kernels=_kernels(kernel, include, chip), l2=l2)
    if plot:
        from npu_model.timings.prediction import save_predictions

        save_predictions(result, plot)
    return answer(result, result.to_dict, as_json=as_json)


def calibrate(
    table: options.TimingTable,
    chip: Annotated[
        str, typer.Option(metavar="NAME", help="The chip that was timed, or a chip file.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the fitted chip, for --chip to read.")
    ] = None,
    as_json: options.AsJson = False,
    kernel: options.OwnKernels = None,
    include: options.KernelHeaders = None,
    l2: options.L2Start = None,
) -> Answer:
    """Fit a chip's constants to timings.

    \b
    Example:
      npu-model calibrate op_summary.csv --chip 910B3 --out mine.toml
    """
    if out and require_writable(out) == table.resolve():
        raise ValueError("--out must not be the table itself")
    from npu_model.chips.files import save_chip
    from npu_model.timings.calibration import calibration_of

    result = calibration_of(chip, table, kernels=_kernels(kernel, include, chip), l2=l2)
    if out:
        save_chip(result.chip, out)
    notes = [f"Saved as {out}." if out else "Nothing was saved; give --out FILE to keep the chip."]
    return answer(result, result.to_dict, as_json=as_json, notes=notes)


def _kernels(given: list[str] | None, include: list[Path] | None, chip: str | None) -> "Kernels":
    """Each --kernel, under every op that may stand for it."""
    from npu_model import ascendc
    from npu_model.cli.job import load_kernel

    kernels: dict[str, Any] = {}
    for text in given or ():
        op, _, name = text.rpartition("=")
        file, _, entry = (name, "", "") if Path(name).exists() else name.partition(":")
        path = Path(file)
        if not entry or (path / "op_kernel").is_dir() or (path.is_file() and path.suffix != ".py"):
            options: dict[str, Any] = {"chip": chip or "910B3", "include": include or ()}
            source = ascendc.load(path, entry or None, **options)
            kernels |= dict.fromkeys([op] if op else [name, path.name, path.stem], source)
        else:
            kernel = load_kernel(name)
            kernels |= dict.fromkeys([op] if op else [name, kernel.name], kernel)
    return kernels
