"""Scaled formats: which values share a scale, and the rules that choose it.

A scaled value is `element * scale`. Arrays here are float64, and callers hold a local x64 context.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from npu_model.arguments import ceil_div, one_of, whole_number
from npu_model.numerics.formats import (
    MX_ELEMENTS,
    Format,
    exponent_of,
    from_wide,
    power_of_two,
    to_wide,
)
from npu_model.numerics.guarded import guarded_divide, pin

Block = int | str | tuple[int, ...]
RULES = ("absmax", "ocp", "round_up")
MX_BLOCK = 32
# An MX scale is an E8M0: a power of two whose exponent is within this of 0.
_E8M0_RANGE = 127


class Scaling(NamedTuple):
    """A checked `block`, `axis` and `scale` of `round_to_format`."""

    block: Block
    axis: int
    rule: str | float

    @property
    def in_powers_of_two(self) -> bool:
        return self.rule in ("ocp", "round_up")

    def block_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The block's length along each axis of an array."""
        if self.block == "tensor" or not shape:
            return shape
        if not -len(shape) <= self.axis < len(shape):
            raise ValueError(f"axis must be an axis of an array of shape {shape}; got {self.axis}")
        last = self.axis % len(shape)
        own = (shape[last],) if isinstance(self.block, str) else self.block
        own = own if isinstance(own, tuple) else (own,)
        if len(own) > last + 1:
            raise ValueError(f"block {own} has more axes than shape {shape} up to axis {self.axis}")
        lengths = (1,) * (last + 1 - len(own)) + own + (1,) * (len(shape) - last - 1)
        return tuple(map(min, lengths, shape))


def scaling_of(element: Format, block: Any, axis: Any, scale: Any) -> Scaling | None:
    """Checks the arguments and fills in the format's defaults. None if nothing is scaled."""
    is_mx, axis = element.name in MX_ELEMENTS, whole_number("axis", axis, least=-64, most=63)
    if isinstance(scale, numbers.Real) and not isinstance(scale, bool):
        if not 2.0**-126 <= float(scale) < 2.0**127:
            raise ValueError(f"a fixed scale must be a positive float32; got {scale}")
        if block is not None or is_mx:
            raise ValueError("a fixed scale holds for the whole array, so it takes no blocks")
        scale = float(np.float32(float(scale)))
    elif scale is not None:
        one_of("scale, unless it is a number,", scale if np.isscalar(scale) else type(scale), RULES)
    if isinstance(block, str):
        one_of("block, unless it is a length,", block, ("row", "tensor"))
    elif isinstance(block, tuple) and block:
        block = tuple(whole_number("each length of block", x, least=1) for x in block)
    elif block is not None:
        block = whole_number("block", block, least=1)
    elif is_mx:
        block = MX_BLOCK
    elif axis != -1:
        raise ValueError(f"axis says where blocks lie, so it needs a block; got axis={axis} alone")
    elif scale is None and not element.is_integer:
        return None
    if not element.fits_float32:
        raise ValueError(f"only a format that float32 holds takes a scale; got {element.name}")
    return Scaling(block or "tensor", axis, scale or ("ocp" if is_mx else "absmax"))


class Quantized(NamedTuple):
    """Elements, and the scale of each. Both have the array's shape."""

    elements: Array
    scales: Array

    @property
    def values(self) -> Array:
        return pin(self.elements * self.scales)


def quantize(
    x: Array, element: Format, scaling: Scaling, rounder: Callable[[Array], Array]
) -> Quantized:
    """`rounder` gives an element's value, and saturates."""
    if not x.size:
        return Quantized(x, x)
    if isinstance(scaling.rule, float):
        scales = jnp.full_like(x, scaling.rule)
    else:
        block = scaling.block_shape(x.shape)
        peaks = _peaks(x, block)
        scales = jnp.where(jnp.isfinite(peaks), _scales(peaks, element, scaling.rule), np.nan)
        scales = _spread(scales, block, x.shape)
    quotients = guarded_divide(x, scales)
    return Quantized(rounder(quotients if scaling.in_powers_of_two else _fp32(quotients)), scales)


def _scales(peaks: Array, element: Format, rule: str) -> Array:
    if rule == "absmax":
        # As the vendor's DynamicQuant, which multiplies by the rounded reciprocal.
        scales = _fp32(peaks * float(np.float32(1) / np.float32(element.largest)))
        return jnp.where(scales == 0, 1, scales)
    exponents = exponent_of(peaks) - math.floor(math.log2(element.largest))
    scales = power_of_two(jnp.clip(exponents, -_E8M0_RANGE, _E8M0_RANGE))
    if rule == "ocp":
        return scales
    clips = (peaks > element.largest * scales) & (exponents < _E8M0_RANGE)
    return jnp.where(clips, 2 * scales, scales)


def _fp32(x: Array) -> Array:
    return to_wide(from_wide(x, np.dtype(np.float32)))


def _peaks(x: Array, block: tuple[int, ...]) -> Array:
    """Each block's largest magnitude, with an axis of 1 after each axis. NaN counts as infinite."""
    sizes = jnp.where(jnp.isnan(x), np.inf, abs(x))
    if not x.ndim:
        return sizes
    pairs = list(zip(x.shape, block, strict=True))
    padded = jnp.pad(sizes, [(0, -size % length) for size, length in pairs])
    blocks = padded.reshape([n for size, length in pairs for n in (ceil_div(size, length), length)])
    return blocks.max(tuple(range(1, blocks.ndim, 2)), keepdims=True)


def _spread(scales: Array, block: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    pairs = list(zip(scales.shape[::2], block, strict=True))
    blocks = jnp.broadcast_to(scales, [n for pair in pairs for n in pair])
    return blocks.reshape([count * length for count, length in pairs])[tuple(map(slice, shape))]
