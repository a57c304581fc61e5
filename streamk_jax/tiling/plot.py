"""Draws a schedule: the tiles of the result, and each core's work in running order."""

import itertools
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from streamk_jax.tiling.schedulers import Item, Scheduler

_MOST_LABELS = 200
_WHOLE_GREY = (0.88, 0.88, 0.88, 1.0)

# Left, top, width and height.
Box = tuple[float, float, float, float]
Items = Sequence[Item[int]]
Colours = dict[tuple[int, int], Any]  # of the split tiles


def draw(plan: Scheduler, items: Items, by_core: Sequence[Items]) -> Figure:
    """Whole tiles are grey. A split tile has the same colour on both sides."""
    split = dict.fromkeys(_tile(plan, item) for item in items if item.is_sk)
    palette = matplotlib.colormaps["Set3"].resampled(12)
    # The palette's ninth colour is a grey, like a whole tile's.
    hues = [palette(index) for index in range(12) if index != 8]
    colours = dict(zip(split, itertools.cycle(hues)))
    figure = Figure(figsize=(14, max(4, min(0.3 * plan.tiling.cores, 12))), layout="constrained")
    figure.suptitle(
        f"{plan.tiling.scheduler}: M={plan.m}, N={plan.n}, K={plan.k}; {plan.tiles} tiles, "
        f"{len(split)} through the workspace, on {plan.tiling.cores} cores"
    )
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    _draw_tiles(left, plan, items, colours)
    _draw_cores(right, plan, by_core, colours)
    return figure


def _draw_tiles(axes: Axes, plan: Scheduler, items: Items, colours: Colours) -> None:
    cores: dict[tuple[int, int], list[Item[int]]] = {}
    for item in items:
        cores.setdefault(_tile(plan, item), []).append(item)
    boxes = [(column - 0.5, row - 0.5, 1.0, 1.0) for row, column in cores]
    labels = [
        f"{own[0].core}..{own[-1].core}" if len(own) > 1 else str(own[0].core)
        for own in cores.values()
    ]
    _draw_boxes(axes, boxes, [colours.get(tile, _WHOLE_GREY) for tile in cores], labels)
    axes.set(title="The cores of each tile", xlabel="tile column", ylabel="tile row")


def _draw_cores(axes: Axes, plan: Scheduler, by_core: Sequence[Items], colours: Colours) -> None:
    boxes: list[Box] = []
    for core, own in enumerate(by_core):
        starts = np.cumsum([0, *(item.k_len for item in own)]).tolist()
        boxes += [(at, core - 0.45, item.k_len, 0.9) for at, item in zip(starts, own, strict=False)]
    items = [item for own in by_core for item in own]
    labels = [
        str(_tile(plan, item))
        + (f"\n{item.k_start}:{item.k_start + item.k_len}" if item.is_sk else "")
        for item in items
    ]
    faces = [colours.get(_tile(plan, item), _WHOLE_GREY) for item in items]
    _draw_boxes(axes, boxes, faces, labels)
    axes.set(title="Tile and K range, in running order", xlabel="values of k summed", ylabel="core")
    axes.set_ylim(plan.tiling.cores - 0.5, -0.5)


def _tile(plan: Scheduler, item: Item[int]) -> tuple[int, int]:
    """The row and column of an item's tile. The batches are stacked downwards."""
    return item.batch_index * plan.grid[0] + item.mi, item.ni


def _draw_boxes(axes: Axes, boxes: list[Box], faces: list[Any], labels: list[str]) -> None:
    corners = [[(x, y), (x + w, y), (x + w, y + h), (x, y + h)] for x, y, w, h in boxes]
    axes.add_collection(PolyCollection(corners, facecolors=faces, edgecolors="0.4", linewidths=0.4))
    axes.margins(0)
    axes.autoscale_view()
    axes.invert_yaxis()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len(boxes) <= _MOST_LABELS:
        for (x, y, width, height), label in zip(boxes, labels, strict=True):
            axes.text(x + width / 2, y + height / 2, label, ha="center", va="center", fontsize=7)
