"""The commands that model a kernel: `replay`, `estimate`, `check` and `tune`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from npu_model.cli import options, output
from npu_model.cli.output import Answer, answer
from npu_model.reports import SCREEN_LINES, Section, first_rows, render, wrapped

if TYPE_CHECKING:
    from npu_model.sim.hazards.findings import Findings

_LINES_AFTER_HAZARDS, _VARIANTS_SHOWN = 8, 12


def replay(
    kernel: options.KernelName,
    size: options.Sizes = None,
    inputs: options.InputsFile = None,
    case: options.CaseName = None,
    chip: options.ChipName = None,
    tiling: options.TilingFields = None,
    variant: options.Variants = None,
    template: options.Templates = None,
    scheduler: options.Schedulers = None,
    arithmetic: options.ArithmeticFields = None,
    execute: Annotated[
        bool,
        typer.Option(
            "--execute",
            help="Execute the kernel's instructions, and check that the results equal the "
            "reference's bit for bit. The exit code is 1 if they differ.",
        ),
    ] = False,
    trace: options.TraceFile = None,
    plot: options.PlotFile = None,
    full: options.Full = False,
    as_json: options.AsJson = False,
    l2: options.L2Start = None,
) -> Answer:
    """Show a kernel's rounding error and its modelled time.

    The error is measured against the same mathematics in float64. The inputs come from --inputs,
    from a built-in --case, or from random values of a given --size.

    \b
    Examples:
      npu-model replay gdr --inputs activations.npz --chip 310P3
      npu-model replay gdr --size tokens=2048
      npu-model replay softmax --template all
      npu-model replay matmul --scheduler fixed_split_k --tiling single_core_k=1024
    """
    output.check_paths(trace, plot, inputs, chip)
    from npu_model import replaying
    from npu_model.cli.job import prepare, with_overrides
    from npu_model.cli.side_by_side import replays_side_by_side

    job = prepare(kernel, chip, path=inputs, case=case, sizes=size, needs_values=True, l2=l2)
    configs = job.configs(tiling, variant, template=template, scheduler=scheduler)
    output.check_one_config(configs, trace, plot)
    chosen = with_overrides("--arithmetic", arithmetic, job.chip.arithmetic)
    shared: dict[str, Any] = {"chip": job.chip, "arithmetic": chosen, "execute": execute}
    results = {
        name: replaying.replay(job.kernel, job.inputs, **shared, **vars(config))
        for name, config in configs.items()
    }
    if len(configs) == 1:
        output.save_pictures(results[""].estimate, trace, plot)
        text = render(results[""].sections(full))
    else:
        text = render([*replays_side_by_side(results, full), Section(job.heading(configs, full))])
    if not full:
        text += "\nAdd --full for every row. To see where the time goes, run npu-model estimate."
    notes = job.notes
    if variant and not execute:
        notes = [
            *notes,
            "This is the error of the reference. To see a variant's bug, add --execute.",
        ]
    differs = any(any((result.differing or {}).values()) for result in results.values())
    return answer(
        text,
        lambda: job.to_dict(configs, results),
        as_json=as_json,
        notes=notes,
        is_finding=differs,
    )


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
    full: options.Full = False,
    as_json: options.AsJson = False,
    l2: options.L2Start = None,
    constants: Annotated[
        bool,
        typer.Option("--constants", help="Also name the chip constants that affect the time most."),
    ] = False,
) -> Answer:
    """Estimate a kernel's time, and say what limits it.

    Nothing is executed, so the sizes are all that it needs.

    \b
    Examples:
      npu-model estimate gdr --size tokens=2048 --size heads=16
      npu-model estimate gdr --variant vector-only --variant repaired
      npu-model estimate softmax --size shape=4096,4096 --template all
      npu-model estimate matmul --size m=256,n=256,k=16384 --scheduler all
      npu-model estimate matmul-leaky-relu --variant unfused --variant fused
    """
    output.check_paths(trace, plot, inputs, chip)
    from npu_model.cli.job import prepare
    from npu_model.cli.side_by_side import estimates_side_by_side
    from npu_model.sim.timing.estimate import estimate as estimate_program

    job = prepare(kernel, chip, path=inputs, case=case, sizes=size, l2=l2)
    configs = job.configs(tiling, variant, template=template, scheduler=scheduler)
    output.check_one_config(configs, trace, plot)
    estimates = {name: estimate_program(job.program(config)) for name, config in configs.items()}
    first = next(iter(estimates.values()))
    output.save_pictures(first, trace, plot)
    tables = estimates_side_by_side(estimates, full) if len(configs) > 1 else first.sections(full)
    matter = [
        f"Constants that matter most{name and ' to '}{name}: "
        f"{'; '.join(map(str, x.sensitivities))}."
        for name, x in (estimates.items() if constants else ())
    ]
    more = "" if full else "Add --full for every stage, call, buffer and copy."
    ending = "\n".join(filter(None, [wrapped(*matter), job.heading(configs, full), more]))
    return answer(
        render([*tables, Section(ending)]),
        lambda: job.to_dict(configs, estimates),
        as_json=as_json,
        notes=job.notes,
    )


def check(
    kernel: options.KernelName,
    size: options.Sizes = None,
    inputs: options.InputsFile = None,
    case: options.CaseName = None,
    chip: options.ChipName = None,
    tiling: options.TilingFields = None,
    variant: options.Variants = None,
    template: options.Templates = None,
    scheduler: options.Schedulers = None,
    auto_sync: Annotated[
        bool,
        typer.Option(
            help="Assume that the compiler adds barriers between vector calls, and flags for "
            "scalar accesses, as the vendor's does by default."
        ),
    ] = True,
    full: options.Full = False,
    as_json: options.AsJson = False,
) -> Answer:
    """Check a kernel for races, bad addresses and deadlocks.

    The check needs sizes only. The exit code is 1 if it finds an error, and 0 if it finds only
    warnings or nothing.

    \b
    Examples:
      npu-model check gdr --variant cast-in-place
      npu-model check softmax --template all
      npu-model check matmul-leaky-relu --size m=2000,n=2000 --variant no-signal-back
    """
    from npu_model.cli.job import prepare
    from npu_model.sim import hazards

    job = prepare(kernel, chip, path=inputs, case=case, sizes=size)
    configs = job.configs(tiling, variant, template=template, scheduler=scheduler)
    found = {
        name: hazards.check(job.program(config), auto_sync=auto_sync)
        for name, config in configs.items()
    }
    return answer(
        f"{_hazards(found, full)}\n\n{job.heading(configs, full)}",
        lambda: job.to_dict(configs, found),
        as_json=as_json,
        notes=job.notes,
        is_finding=any(findings.errors for findings in found.values()),
    )


def _hazards(found: "Mapping[str, Findings]", full: bool) -> str:
    """With several variants: a table of counts, then the hazards of the first that has errors."""
    room = SCREEN_LINES - _LINES_AFTER_HAZARDS
    if len(found) == 1:
        return output.hazards_text(found[""], None if full else room)
    rows = [(name, str(len(x.errors)), str(len(x) - len(x.errors))) for name, x in found.items()]
    shown = first_rows(rows, None if full else _VARIANTS_SHOWN)
    table = render([Section("Hazards found", ("variant", "errors", "warnings"), shown)])
    names = sorted(filter(found.__getitem__, found), key=lambda name: not found[name].errors)
    lines = None if full else room - len(shown) - 6
    details = [f"In {name}:\n{output.hazards_text(found[name], lines)}" for name in names]
    if not full and len(details) > 1:
        return f"{table}\n\n{details[0]}\nThe other variants' hazards are shown with --full."
    return "\n\n".join([table, *details])


def tune(
    kernel: options.KernelName,
    size: options.Sizes = None,
    inputs: options.InputsFile = None,
    case: options.CaseName = None,
    chip: options.ChipName = None,
    tiling: options.TilingFields = None,
    template: options.Template = None,
    scheduler: options.Scheduler = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many tilings to list.")] = 10,
    variant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Tune another version of the kernel.")
    ] = None,
    error: Annotated[
        bool, typer.Option("--error", help="Also show each tiling's rounding error.")
    ] = False,
    effort: Annotated[
        float,
        typer.Option(
            min=0,
            metavar="X",
            help="Search X times as long. It matters only if there are over 128 tilings.",
        ),
    ] = 1,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Simulate every tiling, however long it takes.")
    ] = False,
    trace: options.TraceFile = None,
    plot: options.PlotFile = None,
    full: options.Full = False,
    as_json: options.AsJson = False,
    l2: options.L2Start = None,
) -> Answer:
    """Find the tilings with the shortest modelled time.

    The search also covers softmax templates and matmul schedulers. Whatever you give in --tiling,
    --template or --scheduler stays fixed. --trace and --plot show the fastest tiling.

    \b
    Examples:
      npu-model tune matmul --size m=1024,n=3072,k=8192 --chip 910B3
      npu-model tune softmax --size shape=64,50257 --size axis=1 --template ar_recompute
      npu-model tune gdr --inputs activations.npz --error
    """
    output.check_paths(trace, plot, inputs, chip)
    from npu_model import tuning
    from npu_model.cli.job import TilingOptions, prepare

    job = prepare(kernel, chip, path=inputs, case=case, sizes=size, needs_values=error, l2=l2)
    fixed = TilingOptions(tiling or (), template, scheduler)
    ranking = tuning.tune(
        job.kernel,
        job.problem,
        chip=job.chip,
        top=top,
        tilings=fixed.matching(job.kernel, job.problem, job.chip) if any(fixed) else None,
        inputs=job.inputs if error else None,
        variant=variant,
        effort=effort,
        exhaustive=exhaustive,
    )
    if not ranking:
        raise ValueError(f"no such tiling fits: {ranking.misfits[0].reason}")
    assert ranking[0].estimate is not None
    output.save_pictures(ranking[0].estimate, trace, plot)
    data = {"variant": variant, **ranking.to_dict()}
    more = "" if full else "\nAdd --full for each tiling's buffer use, and all that do not fit."
    return answer(
        render(ranking.sections(full)) + more, lambda: data, as_json=as_json, notes=job.notes
    )
