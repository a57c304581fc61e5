"""Checks a dump's arrays, and brings them into the reference's layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from npu_model.compare.metrics import is_float
from npu_model.diagnosis.exhibit import Exhibit
from npu_model.diagnosis.runs import Runs
from npu_model.guide import Values
from npu_model.kernel import Kernel, named_outputs


def by_name(kernel: Kernel, observed: Any) -> dict[str, Any]:
    """A mapping as it is, a tuple as all outputs, and one array as the main output."""
    if isinstance(observed, Mapping):
        return {name: x for name, x in observed.items() if x is not None}
    if isinstance(observed, tuple):
        return by_name(kernel, named_outputs(kernel, observed))
    return {kernel.outputs[0]: observed}


def known_names(kernel: Kernel) -> list[str]:
    """What a dump may hold, in the order of the computation."""
    return list(dict.fromkeys([*(kernel.stages if kernel.run_stages else ()), *kernel.outputs]))


def exhibit_of(name: str, value: Any, resolution: float, runs: Runs) -> Exhibit:
    reference = runs.reference[name]
    stored = _in_shape(name, _floats(name, value, reference.dtype), reference.shape)
    judged = np.ones(reference.shape, bool)
    if np.ma.is_masked(value):
        judged &= ~np.ma.getmaskarray(value).reshape(reference.shape)
    if (unwritten := runs.guide.unwritten(name)) is not None:
        judged &= ~unwritten
    return Exhibit(name, stored, judged, resolution, runs)


def _floats(name: str, value: Any, own: np.dtype[Any]) -> Values:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(
            f"observed[{name!r}] must be an array; got a {type(value).__name__}"
        ) from None
    if is_float(array.dtype):
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if not is_float(own) and array.dtype.kind in "iub":
        return array
    advice = (
        f"; if these are its bits, use .view('{own}')" if array.itemsize == own.itemsize else ""
    )
    raise TypeError(
        f"observed[{name!r}] must hold floats, such as {own}; got {array.dtype}{advice}"
    )


def _in_shape(name: str, array: Values, shape: tuple[int, ...]) -> Values:
    """Takes a flat array, and ignores axes of length 1. Another reshape could hide a transpose."""
    long_axes, own_long_axes = ([n for n in sizes if n != 1] for sizes in (array.shape, shape))
    if long_axes == own_long_axes or long_axes == [np.prod(shape)]:
        return array.reshape(shape)
    advice = ", which looks transposed" if sorted(long_axes) == sorted(own_long_axes) else ""
    if 0 < array.size < np.prod(shape):
        advice = (
            "; to give only a part, mask the rest (numpy.ma), or name one chunk of the delta rule "
            "as in chunk0_head0_T"
        )
    raise ValueError(f"observed[{name!r}] must have shape {shape}; got {array.shape}{advice}")
