"""The commands about chips and their timings: `chips`, `predict` and `calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from npu_model.cli import options, output
from npu_model.cli.output import Answer, answer
from npu_model.files import require_writable
from npu_model.reports import Section, render, size_text, wrapped

if TYPE_CHECKING:
    from npu_model.chips.chip import Chip, Value
    from npu_model.timings.own_kernels import Kernels

_MEMORIES = ("UB", "L1", "L0C", "L2")


def chips(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="A chip or a chip file to describe.")
    ] = None,
    constants: Annotated[
        bool,
        typer.Option("--constants", help="List every constant of the chip, with its source."),
    ] = False,
    as_json: options.AsJson = False,
) -> Answer:
    """List the chips that can be modelled, or describe one.

    \b
    Examples:
      npu-model chips
      npu-model chips 910B3 --constants
    """
    from npu_model.chips import chip_names, get_chip
    from npu_model.chips.catalog import part_names

    if constants and not name:
        raise ValueError("--constants needs a chip, such as: npu-model chips 910B3 --constants")
    chosen = [get_chip(each) for each in ([name] if name else chip_names())]
    header = ("chip", "family", "cube cores", "vector cores", "MHz", *_MEMORIES)
    sections = [Section("Chips", header, [_summary(chip) for chip in chosen])]
    if name:
        sections.append(Section(_description(chosen[0])))
    else:
        others = f"These part numbers are accepted too: {', '.join(part_names())}."
        sections.append(Section(wrapped(others)))
    if constants:
        rows = [(c.name, _text(c.value), c.basis, c.source) for c in chosen[0].constants]
        sections.append(Section("Constants", ("name", "value", "basis", "source"), rows))
    else:
        command = "npu-model chips NAME --constants"
        sections.append(Section(f"For every constant of a chip, with its source, run {command}."))
    data = {"chips": [chip.to_dict() for chip in chosen]}
    return answer(render(sections), lambda: data, as_json=as_json)


def _description(chip: "Chip") -> str:
    from npu_model.chips.catalog import chip_text

    cores = (
        "Each core holds both a cube unit and a vector unit"
        if chip.unified
        else "Each cube core works with two vector cores"
    )
    fitted = "real timings of this chip" if chip.calibrated else "other chips of its family"
    return wrapped(
        f"This is the {chip_text(chip)}. {cores}, and the memory's peak rate is "
        f"{chip['memory_gb_per_s']:,.0f} GB/s. The model's times are fitted to {fitted}."
    )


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
        typer.Option(metavar="NAME", help="Use this chip or chip file for every row."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw predicted against measured (.png, .svg or .pdf)."),
    ] = None,
    full: options.Full = False,
    as_json: options.AsJson = False,
    kernel: options.OwnKernels = None,
    include: options.KernelHeaders = None,
    l2: options.L2Start = None,
    encoding: options.TableEncoding = None,
) -> Answer:
    """Compare the model's times with measured ones.

    Exit 1 if no row could be modelled. The report gives each row's reason.

    \b
    Examples:
      npu-model predict op_summary.csv --chip 910B3 --plot times.png
      npu-model predict op_summary.csv --chip 910B3 --kernel RmsNorm=rmsnorm:KERNEL
    """
    output.check_paths(None, plot, table, chip)
    from npu_model.timings import prediction
    from npu_model.timings.table import read_table

    rows = read_table(table, encoding=encoding)
    if chip is None and rows and not any(row.chip for row in rows):
        raise ValueError(f"{table} names no chip; give --chip, such as --chip 910B3")
    result = prediction.predict(rows, chip=chip, kernels=_kernels(kernel, include, chip), l2=l2)
    if plot:
        from npu_model.timings.prediction import save_predictions

        save_predictions(result, plot)
    more = "" if full else "\n\nAdd --full for every row, and the times of its pipes."
    text = render(result.sections(full)) + more
    is_empty = all(each.time_us is None for each in result.rows)
    return answer(text, result.to_dict, as_json=as_json, is_finding=is_empty)


def calibrate(
    table: options.TimingTable,
    chip: Annotated[
        str, typer.Option(metavar="NAME", help="The chip that was timed, or a chip file.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the fitted chip. Pass it to --chip later."),
    ] = None,
    full: options.Full = False,
    as_json: options.AsJson = False,
    kernel: options.OwnKernels = None,
    include: options.KernelHeaders = None,
    l2: options.L2Start = None,
    encoding: options.TableEncoding = None,
) -> Answer:
    """Fit the model of a chip to your own timings.

    \b
    Example:
      npu-model calibrate op_summary.csv --chip 910B3 --out mine.toml
    """
    if out and require_writable(out) == table.resolve():
        raise ValueError("--out must not be the table itself")
    from npu_model.chips.files import save_chip
    from npu_model.timings.calibration import calibration_of
    from npu_model.timings.table import read_table

    rows = read_table(table, encoding=encoding)
    result = calibration_of(chip, rows, kernels=_kernels(kernel, include, chip), l2=l2)
    if out:
        save_chip(result.chip, out)
    notes = [f"Saved as {out}." if out else "Nothing was saved; give --out FILE to keep the chip."]
    more = "" if full else "\n\nAdd --full for the fitted constants."
    return answer(
        render(result.sections(full)) + more, result.to_dict, as_json=as_json, notes=notes
    )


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
