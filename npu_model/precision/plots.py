"""Plots of budgets and sweeps. Each draws on matplotlib axes and returns them."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from npu_model.arguments import one_of, whole_number
from npu_model.precision.budget import ErrorBudget

_TITLES = {"nrmse": "nrmse against float64", "time_us": "modelled time (us)"}
_MARKERS = "os^Dv<>Ph*"
# An axis whose values span this ratio is logarithmic.
_WIDE_SPAN = 20


def plot_budget(budget: ErrorBudget, *, top: int = 8, ax: Axes | None = None) -> Axes:
    """Bars for the `top` largest shares, on `ax` or in a new pyplot figure."""
    if not isinstance(budget, ErrorBudget):
        raise TypeError(f"budget must come from error_budget; got a {type(budget).__name__}")
    rows, ax = budget.rows()[: whole_number("top", top, least=1)], _axes(ax)
    bars = ax.barh(range(len(rows)), [row["share"] for row in rows])
    ax.bar_label(bars, [f"{row['share']:.1%}" for row in rows], padding=3)
    ax.set_yticks(range(len(rows)), [_text(f"{row['site']} ({row['format']})") for row in rows])
    ax.yaxis.set_inverted(True)
    ax.margins(x=0.25)
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.set_xlabel("share of the squared error")
    ax.set_title(_text(f"Predicted nrmse of {budget.output}: {budget.nrmse:.2e}"))
    return ax


def plot_sweep(
    table: Any, x: str, y: str = "nrmse", *, by: str | None = None, ax: Axes | None = None
) -> Axes:
    """Column `y` against column `x`, with a series for each value of column `by`.

    Numbers on `x` give lines, and anything else points. Rows that share a place, such as seeds,
    are drawn as their median with a bar over their range. Rows with no finite `y` are left out,
    and counted in the legend.

    Args:
        table: From `sweep`; or any list of dicts, or a DataFrame.
        x: A column.
        y: A column of numbers.
        by: A column, or None for one series.
        ax: Where to draw; None for a new pyplot figure.
    """
    rows = table.to_dict("records") if hasattr(table, "columns") else list(table)
    if not rows or not isinstance(rows[0], Mapping):
        raise ValueError("table must hold rows, each a dict of its columns; got none")
    for name, column in {"x": x, "y": y, "by": by or x}.items():
        one_of(name, column, rows[0])
    places, ax = list(dict.fromkeys(row[x] for row in rows)), _axes(ax)
    numeric = all(
        isinstance(p, int | float | np.number) and not isinstance(p, bool) for p in places
    )
    series: dict[Any, list[Any]] = defaultdict(list)
    for row in rows:
        series[row[by] if by else None].append(row)
    drawn = []
    for index, (group, members) in enumerate(series.items()):
        values = defaultdict(list)
        for row in members:
            if row[y] is not None and np.isfinite(row[y]):
                values[row[x] if numeric else places.index(row[x])].append(row[y])
        at, missing = sorted(values), len(members) - sum(map(len, values.values()))
        low, middle, high = (
            np.array([f(values[p]) for p in at]) for f in (min, statistics.median, max)
        )
        label = " ".join([str(group)] * bool(by) + [f"({missing} not finite)"] * bool(missing))
        shift = 0 if numeric else (index - (len(series) - 1) / 2) * 0.5 / len(series)
        style = _MARKERS[index % len(_MARKERS)] + ("-" if numeric else "")
        spread = (middle - low, high - middle) if (low < high).any() else None
        ax.errorbar(np.add(at, shift), middle, spread, fmt=style, markersize=5, label=_text(label))
        drawn += [*low, *high]
    if not numeric:
        crowded = sum(len(str(place)) + 2 for place in places) > 55
        slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if crowded else {}
        ax.set_xticks(range(len(places)), [_text(place) for place in places], **slant)
        ax.set_xlim(-0.5, len(places) - 0.5)
    elif _is_wide(places) and min(places) > 0:
        ax.set_xscale("log")
    if _is_wide(drawn):
        ax.set_yscale("log")
    else:
        ax.set_ylim(min([0, *drawn]), 1.1 * max([0, *drawn]) or 1)
        ax.ticklabel_format(axis="y", scilimits=(-2, 5))
    ax.set(xlabel=_text(_TITLES.get(x, x)), ylabel=_text(_TITLES.get(y, y)))
    ax.grid(alpha=0.3)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(title=by and _text(by), fontsize="small")
    return ax


def _is_wide(values: Iterable[float]) -> bool:
    positive = [value for value in values if value > 0]
    return bool(positive) and max(positive) >= _WIDE_SPAN * min(positive)


def _text(value: object) -> str:
    """Names are the user's text, not TeX."""
    return str(value).replace("$", r"\$")


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    # Importing pyplot chooses a backend, which a caller with axes of their own may not want.
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(6, 3.4), layout="constrained")[1]
