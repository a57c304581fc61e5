"""The commands that model a kernel: `replay`, `estimate`, `check` and `tune`."""

from typing import Annotated, Any

import typer

from npu_model.cli import options, output
from npu_model.cli.output import Answer, answer
from npu_model.reports import render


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
            help="Take the outputs from the executed program; exit 1 if the reference differs.",
        ),
    ] = False,
    trace: options.TraceFile = None,
    plot: options.PlotFile = None,
    as_json: options.AsJson = False,
    l2: options.L2Start = None,
) -> Answer:
    """Show a kernel's error against float64 and its modelled time.

    It runs on --inputs, a built-in --case, or typical random values of a --size.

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
        text = f"{results['']}\n\nFor where the time goes, run npu-model estimate."
    else:
        text = f"{job.heading(configs)}\n\n{render(replaying.replays_side_by_side(results))}"
    notes = job.notes
    if variant and not execute:
        notes = [*notes, "The error is the reference's. A fault shows only with --execute."]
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
    as_json: options.AsJson = False,
    l2: options.L2Start = None,
    constants: Annotated[
        bool, typer.Option("--constants", help="Also name the chip constants that matter most.")
    ] = False,
) -> Answer:
    """Model a kernel's time from its sizes alone.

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
    from npu_model.replaying import estimates_side_by_side
    from npu_model.sim.timing.estimate import estimate as estimate_program

    job = prepare(kernel, chip, path=inputs, case=case, sizes=size, l2=l2)
    configs = job.configs(tiling, variant, template=template, scheduler=scheduler)
    output.check_one_config(configs, trace, plot)
    estimates = {name: estimate_program(job.program(config)) for name, config in configs.items()}
    first = next(iter(estimates.values()))
    output.save_pictures(first, trace, plot)
    tables = render(estimates_side_by_side(estimates)) if len(configs) > 1 else first
    matter = [
        f"Constants that matter most{name and ' to '}{name}: "
        f"{'; '.join(map(str, x.sensitivities))}."
        for name, x in (estimates.items() if constants else ())
    ]
    return answer(
        "\n\n".join([job.heading(configs), str(tables), *matter]),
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
        bool, typer.Option(help="Whether the compiler adds vector barriers and scalar flags.")
    ] = True,
    as_json: options.AsJson = False,
) -> Answer:
    """Find a kernel's races, overlaps, overruns and hangs.

    Exit 1 on a hazard whose severity is error.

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
    titles = {name: f"{name}\n{'-' * len(name)}\n" if name else "" for name in found}
    return answer(
        "\n\n".join([job.heading(configs), *(f"{titles[name]}{found[name]}" for name in found)]),
        lambda: job.to_dict(configs, found),
        as_json=as_json,
        notes=job.notes,
        is_finding=any(findings.errors for findings in found.values()),
    )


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
        str | None, typer.Option(metavar="NAME", help="Another form of the kernel, as in estimate.")
    ] = None,
    error: Annotated[
        bool, typer.Option("--error", help="Add each listed tiling's error on the inputs.")
    ] = False,
    effort: Annotated[
        float,
        typer.Option(
            min=0, metavar="X", help="Simulate X times as much of a space of over 128 tilings."
        ),
    ] = 1,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Simulate every tiling, however long it takes.")
    ] = False,
    trace: options.TraceFile = None,
    plot: options.PlotFile = None,
    as_json: options.AsJson = False,
    l2: options.L2Start = None,
) -> Answer:
    """Rank a kernel's tilings by modelled time.

    Templates and schedulers compete too. --tiling, --template and --scheduler hold those fields
    fixed. --trace and --plot show the winner.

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
    return answer(ranking, lambda: data, as_json=as_json, notes=job.notes)
