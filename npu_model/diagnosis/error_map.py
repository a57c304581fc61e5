"""Draws an array's errors, with the borders of its tiles."""

import os
from collections.abc import Callable

import numpy as np
from matplotlib import colormaps
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from npu_model.arguments import ceil_div
from npu_model.diagnosis.dumped import DumpedArray, flat_indices, labels_at
from npu_model.kernel.guide import Values
from npu_model.plots import save_figure

_HEAVY, _LIGHT = ("sequence", "batch", "head", "a1"), ("chunk", "tile", "bin")
_PIXELS = 500, 1000
_MOST_BORDERS, _MOST_TICKS = 130, 16


def save_error_map(array: DumpedArray, title: str, path: str | os.PathLike[str]) -> None:
    save_figure(lambda: draw(array, title), path)


def draw(array: DumpedArray, title: str) -> Figure:
    """The blocks stand side by side. A pixel shows the largest error under it.

    Rows and columns in which nothing was judged are left out, and other such values are grey.
    """
    figure = Figure(figsize=(13, 7), layout="constrained")
    figure.suptitle(title, fontsize=10)
    if not array.judged.any():
        return figure
    judged = _side_by_side(array.rows(array.judged))
    kept = np.ix_(judged.any(axis=1), judged.any(axis=0))
    with np.errstate(all="ignore"):
        errors = np.where(judged, _side_by_side(abs(array.deviation.errors)), np.nan)[kept]
    flat, (height, width) = _side_by_side(flat_indices(array))[kept], errors.shape
    for axis, pixels in enumerate(_PIXELS):
        size = errors.shape[axis]
        errors = np.fmax.reduceat(errors, np.arange(0, size, ceil_div(size, pixels)), axis)
    axes = figure.subplots()
    image = axes.imshow(
        errors.clip(1, 100),
        cmap=colormaps["YlOrRd"].with_extremes(bad="lightgrey"),
        norm=LogNorm(1, 100),
        aspect="auto",
        interpolation="nearest",
        extent=(0, width, height, 0),
    )
    figure.colorbar(
        image, label=f"error of {array.name} / expected error", extend="both", format="%g"
    )
    _label(axes.yaxis, labels_at(array, flat[:, 0]), axes.axhline)
    _label(axes.xaxis, labels_at(array, flat[0]), axes.axvline)
    return figure


def _side_by_side(x: Values) -> Values:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)


def _label(axis: Axis, labels: dict[str, Values], line: Callable[..., object]) -> None:
    """Draws the borders along one axis, and numbers it in the kernel's words."""
    edges = {word: np.flatnonzero(np.diff(x)) + 1 for word, x in labels.items() if np.ptp(x)}
    heavy = [word for word in edges if word in _HEAVY or word.startswith("axis")]
    borders = [w for w in edges if w in (*heavy, *_LIGHT) and len(edges[w]) <= _MOST_BORDERS]
    for word in borders:
        for edge in edges[word].tolist():
            line(edge, color="navy", linewidth=1.0 if word in heavy else 0.4)
    if not edges:
        axis.set_ticks([])
        return
    title = finest = max(edges, key=lambda word: len(edges[word]))
    size, blocks = len(labels[finest]), [word for word in edges if word in (*heavy, "chunk")]
    if blocks and (np.diff(labels[finest]) < 0).any():
        # The numbers start again in each block, so the ticks name the blocks.
        bounds = np.unique(np.concatenate([[0, size], *(edges[word] for word in blocks)]))
        ticks = ((bounds[:-1] + bounds[1:]) // 2)[:: ceil_div(len(bounds) - 1, _MOST_TICKS)]
        names = ["\n".join(f"{word} {labels[word][at]}" for word in blocks) for at in ticks]
        title = f"{finest} within each {' and '.join(blocks)}"
    else:
        steps = MaxNLocator(8, integer=True, steps=[1, 2, 4, 8]).tick_values(0, size - 1)
        ticks = np.array([int(at) for at in steps if 0 <= at < size])
        names = [str(labels[finest][at]) for at in ticks]
    axis.set_ticks(ticks + 0.5, names)
    axis.set_label_text(
        f"{title}; a line where the {' or '.join(borders)} changes" if borders else title
    )
