"""The reports of `estimate` and `replay` when they compare several forms of one kernel."""

from collections.abc import Mapping

from npu_model.chips.catalog import chip_text
from npu_model.replaying import Replay, outputs_source
from npu_model.reports import SCREEN_COLUMNS, Section, columns_of, first_rows, render, wrapped
from npu_model.sim.timing.estimate import Estimate, caveat_text, time_text

_VARIANTS_SHOWN, _ROWS_SHOWN = 18, 20


def estimates_side_by_side(named: Mapping[str, Estimate], full: bool) -> list[Section]:
    quickest = min(each.time_us for each in named.values())
    rows = [
        (
            name,
            f"{each.time_us:,.1f}",
            f"{each.time_us / quickest:,.2f}" if quickest else "-",
            each.limiting_pipe,
            f"{each.program.counts().total():,}",
        )
        for name, each in _fastest_first(named)
    ]
    header = ("variant", "us", "times the fastest", "limiting pipe", "calls")
    table = Section("Fastest first", header, first_rows(rows, None if full else _VARIANTS_SHOWN))
    return [Section(_fastest(named)), table, *_stages(named, full)]


def replays_side_by_side(named: Mapping[str, Replay], full: bool) -> list[Section]:
    estimates = {name: each.estimate for name, each in named.items()}
    rows = [
        (name, f"{each.nrmse:.2e}", f"{each.time_us:,.1f}", outputs_source(each))
        for name, each in named.items()
    ]
    table = Section(
        "Error against float64 (nrmse: rms error / rms value), and modelled time",
        ("variant", "nrmse", "us", "outputs from"),
        first_rows(rows, None if full else _VARIANTS_SHOWN),
        wraps=True,
    )
    return [table, Section(_fastest(estimates)), *_stages(estimates, full)]


def _fastest_first(named: Mapping[str, Estimate]) -> list[tuple[str, Estimate]]:
    return sorted(named.items(), key=lambda each: each[1].time_us)


def _fastest(named: Mapping[str, Estimate]) -> str:
    name, best = _fastest_first(named)[0]
    by_caveat: dict[str, list[str]] = {}
    for variant, each in named.items():
        by_caveat.setdefault(caveat_text(each), []).append(variant)
    return wrapped(
        f"Fastest on the {chip_text(best.chip)}: {name}, at {time_text(best)}.",
        *(
            f"For {', '.join(names)}: {text}" if len(by_caveat) > 1 else text
            for text, names in by_caveat.items()
        ),
    )


def _stages(named: Mapping[str, Estimate], full: bool) -> list[Section]:
    """The table of stages, unless it would not fit the screen beside the rest."""
    estimates = list(named.values())
    stages = dict.fromkeys(stage for each in estimates for stage in each.stage_us)
    times = {stage or "-": [each.stage_us.get(stage, 0) for each in estimates] for stage in stages}
    times["launch"] = [each.launch_us for each in estimates]
    times["total"] = [each.time_us for each in estimates]
    rows = [
        (stage, *(f"{us:,.1f}" for us in row), f"{row[0] / row[-1]:,.2f}" if row[-1] else "-")
        for stage, row in times.items()
    ]
    table = Section("Critical path by stage, in us", ("stage", *named, "first / last"), rows)
    fits = len(rows) + len(named) <= _ROWS_SHOWN and columns_of(render([table])) <= SCREEN_COLUMNS
    return [table] if full or fits else []
