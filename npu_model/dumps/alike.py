"""Reads files that hold the same array, so that one can lend its shape to the others."""

from collections.abc import Mapping
from typing import Any

from npu_model.dumps.forms import Form, Shape, Values
from npu_model.dumps.loading import read_as
from npu_model.dumps.sources import Source

_VAGUENESS = {"text": 1, "raw": 2}


def read_alike(
    sources: Mapping[str, Source],
    dtypes: Mapping[str, Any],
    shape: Shape | None,
    layouts: Mapping[str, tuple[str, int | None]],
) -> tuple[dict[str, Values], list[str]]:
    """The arrays under the sources' names, and notes on how they were read.

    Args:
        sources: The files.
        dtypes: For each, the type to use if it states none.
        shape: The shape of all. Without it, the first array read gives it.
        layouts: A layout and a row pitch for some.
    """
    padded = {n for n, (kind, pitch) in layouts.items() if kind.upper() != "ND" or pitch}
    order = sorted(sources, key=lambda n: (n in padded, _VAGUENESS.get(sources[n].format, 0)))
    arrays, notes, is_given = {}, [], shape is not None
    for name in order:
        source, form = sources[name], Form(dtypes[name], shape, *layouts.get(name, ()))
        array = arrays[name] = read_as(source, form, same_shape=is_given)
        shape = array.shape if shape is None else shape
        if source.format == "text":
            notes.append(f"{source.path} has six decimals, so errors up to 5e-7 are the print's.")
        elif form.dtype is not None and form.dtype != array.dtype and name == next(iter(sources)):
            notes.append(f"{source.path} holds {array.dtype}, so it was not read as {form.dtype}.")
    return arrays, notes
