"""Runs a reference so that its derivative carries each site's own rounding error.

Every site has a probe, an array of zeros. A rounding returns the bits that it always does, but
differentiates as `unrounded(operands) + probe * error`. So the output's derivative by a probe is
the first-order effect of that site, and no kernel needs a model of its errors.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.numerics import Arithmetic
from npu_model.numerics.changes import Changed
from npu_model.numerics.guards import with_tangent_of
from npu_model.numerics.sites import Sited, Step, hardware_fields, is_mask, unrounded

MAX_SITES = 128
# Element i of a site reads entry i of its probe, modulo this. One value that is rounded in two
# places so adds its two effects before they are squared, which matters where they cancel.
PROBE_SIZE = 4096


class Ledger:
    """Hands each site its probe as a trace meets it."""

    def __init__(self) -> None:
        self.formats: dict[str, str] = {}
        self.probes: Sequence[Array] = ()

    def probe(self, site: str, format: str) -> Array:
        self.formats.setdefault(site, format)
        if len(self.formats) > MAX_SITES:
            raise ValueError(f"a kernel may name at most {MAX_SITES} rounding sites; got more")
        return self.probes[list(self.formats).index(site)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tracked(Sited):
    """`inner`'s values in the working type, with the probes' derivatives."""

    inner: Arithmetic
    ledger: Ledger
    casts_only: bool = False  # other operations are then plain `jnp`, which compiles far sooner

    def __post_init__(self) -> None:
        """`inner` has checked the fields."""

    def step(self, site: str, step: Step, *operands: Any) -> Array:
        inner = self.inner
        with jax.enable_x64(True):
            arrays = [x if is_mask(x) else inner.widen(x) for x in operands]
            if self.casts_only and not step.format:
                return unrounded(step, *arrays)
            fixed = [lax.stop_gradient(x) if isinstance(x, Array) else x for x in operands]
            if isinstance(inner, Changed):
                result, format = inner.step(site, step, *fixed), inner.format_at(site, step)
            else:
                result, format = step.rounded(inner, *fixed), step.format or inner.working_type
            # Without its name, so that sites of one shape share a trace.
            bare = Step(unrounded, step.unrounded, step.format and "cast")
            tapped: Array = _tap(
                bare, inner.widen(result), self.ledger.probe(site, format), *arrays
            )
        return tapped

    def read(self, site: str, value: Array, error: Array) -> Array:
        """An input that lost `error` on its way into the working type."""
        return _with_error(value, value, self.ledger.probe(site, "float32"), error)


def tracked(arithmetic: Arithmetic, ledger: Ledger, *, casts_only: bool) -> Tracked:
    return Tracked(
        **hardware_fields(arithmetic), inner=arithmetic, ledger=ledger, casts_only=casts_only
    )


@functools.partial(jax.jit, static_argnums=0)
def _tap(step: Step, result: Array, probe: Array, *operands: Array) -> Array:
    # A cast's error is exact in the working type.
    wide = result.dtype if step.format else np.float64
    fixed = [x if is_mask(x) else lax.stop_gradient(x).astype(wide) for x in operands]
    error = (result.astype(wide) - unrounded(step, *fixed)).astype(result.dtype)
    # Such as -inf - max in a masked softmax. An overflow that matters shows in the output.
    error = lax.select(lax.is_finite(error), error, lax.full_like(error, 0))
    return _with_error(result, unrounded(step, *operands), probe, error)


def _with_error(result: Array, smooth: Array, probe: Array, error: Array) -> Array:
    rounds = -(-error.size // PROBE_SIZE)
    spread = lax.broadcast(probe.astype(error.dtype), (rounds,)).ravel()
    spread = lax.slice_in_dim(spread, 0, error.size).reshape(error.shape)
    return with_tangent_of(result, jnp.add(smooth, spread * error))
