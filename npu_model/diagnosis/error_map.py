"""Draws an array's errors, with the borders of its tiles."""

import os

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from npu_model.arguments import ceil_div
from npu_model.diagnosis.exhibit import Exhibit
from npu_model.diagnosis.places import flat_indices, labels_at
from npu_model.files import atomic_writer
from npu_model.guide import Values
from npu_model.plots import picture_format

_HEAVY, _LIGHT = ("sequence", "batch", "head", "a1"), ("chunk", "tile", "bin")
_PIXELS = 500, 1000
_MOST_BORDERS = 130


def save_error_map(exhibit: Exhibit, title: str, path: str | os.PathLike[str]) -> None:
    suffix = picture_format(path)
    with matplotlib.rc_context({"text.parse_math": False}), atomic_writer(path) as file:
        draw(exhibit, title).savefig(file, format=suffix, dpi=110)


def draw(exhibit: Exhibit, title: str) -> Figure:
    """The blocks stand side by side. A pixel shows the largest error under it."""
    figure = Figure(figsize=(13, 7), layout="constrained")
    figure.suptitle(title, fontsize=10)
    if not exhibit.stored.size:
        return figure
    with np.errstate(all="ignore"):
        errors = _side_by_side(abs(exhibit.marks.errors))
    flat, (height, width) = _side_by_side(flat_indices(exhibit)), errors.shape
    for axis, pixels in enumerate(_PIXELS):
        size = errors.shape[axis]
        errors = np.maximum.reduceat(errors, np.arange(0, size, ceil_div(size, pixels)), axis)
    axes = figure.subplots()
    image = axes.imshow(
        errors.clip(1, 100),
        cmap="YlOrRd",
        norm=LogNorm(1, 100),
        aspect="auto",
        interpolation="nearest",
        extent=(0, width, height, 0),
    )
    figure.colorbar(
        image, label=f"error of {exhibit.name} / expected error", extend="both", format="%g"
    )
    axes.set_ylabel(_borders(axes, labels_at(exhibit, flat[:, 0]), across=False))
    axes.set_xlabel(_borders(axes, labels_at(exhibit, flat[0]), across=True))
    return figure


def _side_by_side(x: Values) -> Values:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)


def _borders(axes: Axes, labels: dict[str, Values], *, across: bool) -> str:
    """Draws the borders along one axis, and returns the words that vary along it."""
    varying = {word: np.flatnonzero(np.diff(x)) + 1 for word, x in labels.items() if np.ptp(x)}
    for word, edges in varying.items():
        if word in _HEAVY + _LIGHT and len(edges) <= _MOST_BORDERS:
            for edge in edges.tolist():
                line = axes.axvline if across else axes.axhline
                line(edge, color="navy", linewidth=1.0 if word in _HEAVY else 0.4)
    return ", ".join(varying)
