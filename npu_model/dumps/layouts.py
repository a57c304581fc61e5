"""Turns stored values into a row-major array without padding."""

import math

from npu_model.arguments import ceil_div, round_up
from npu_model.dumps.forms import Form, Shape, Values

_FRACTAL_ROWS = 16


def stored_shape(form: Form, itemsize: int) -> Shape:
    """The shape in memory, padding included. It may hold the -1 of `form.shape`."""
    shape = (-1,) if form.shape is None else form.shape
    if form.row_pitch is not None:
        return (*shape[:-1], form.row_pitch)
    if form.layout == "ND":
        return shape
    *batch, rows, columns = shape
    width = 8 if form.layout == "NZ8" else 32 if itemsize == 1 else 16
    return (*batch, ceil_div(columns, width), round_up(rows, _FRACTAL_ROWS), width)


def fits(count: int, form: Form, itemsize: int) -> bool:
    """Whether `count` stored values make an array of this form."""
    shape = stored_shape(form, itemsize)
    size = abs(math.prod(shape))
    return count % size == 0 if -1 in shape else count == size


def arrange(values: Values, form: Form) -> Values:
    """The array that `values`, taken in row-major order, store. Their count must fit."""
    stored = values.reshape(stored_shape(form, values.itemsize))
    if form.is_plain or form.shape is None:
        return stored
    if form.layout != "ND":
        *batch, strips, rows, width = stored.shape
        stored = stored.swapaxes(-3, -2).reshape(*batch, rows, strips * width)
        stored = stored[..., : form.shape[-2], :]
    return stored[..., : form.shape[-1]].copy()


def describe(form: Form) -> str:
    if form.shape is None:
        return "a flat array"
    if form.row_pitch is not None:
        return f"shape {form.shape} with row_pitch {form.row_pitch}"
    return f"shape {form.shape}" + ("" if form.layout == "ND" else f" in layout {form.layout}")
