"""How a program's time depends on its chip's constants: `modelled_time`, and sensitivities."""

import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from npu_model.chips import Chip, get_chip
from npu_model.ir.arrays import Floats
from npu_model.ir.program import Program, as_program
from npu_model.ir.table import condensed
from npu_model.sim.support import suitable_chip
from npu_model.sim.timing.constants import places, timing_names, vector_of
from npu_model.sim.timing.costs import Constants, Costs, Tally, empty_tally
from npu_model.sim.timing.features import profile_of
from npu_model.sim.timing.run import Run

_TRIED = 2
_RATES = ("_per_cycle", "_per_s")


def modelled_time(
    program: Program, constants: Mapping[str, ArrayLike], *, chip: Chip | str | None = None
) -> Array:
    """`estimate(program).time_us` with some constants replaced, for grad, vmap and jit.

    The critical path is found on the host for each setting, and is then priced in JAX. So the
    derivatives are those of that path; where two paths tie, they are those of one of them.

    Args:
        program: What to time.
        constants: Rates, delays and shares by name, each a number.
            `npu-model chips NAME --constants` lists them.
        chip: Where the other constants come from; by default the program's chip.

    Returns:
        Microseconds, in float32.

    Example:
        >>> from npu_model.tile import Builder
        >>> b = Builder("310P3")
        >>> x = b.buffer("x", 8192, "float32")
        >>> for _ in b.repeat(1060):
        ...     b.exp(x, x, 8192)
        >>> slopes = jax.grad(modelled_time, 1)(b.finish(), {"exp_32_cycles": 2.0})
        >>> round(float(slopes["exp_32_cycles"]))
        128
    """
    chip = suitable_chip(as_program(program), chip)
    names = _checked_names(constants, chip)
    given = jnp.array([jnp.asarray(constants[name], jnp.float32) for name in names], jnp.float32)
    classes = _classes(program, chip)
    place = {row.tobytes(): number for number, row in enumerate(classes)}

    def counts_on_path(values: Any) -> Any:
        path = Run(program, get_chip(chip, **dict(zip(names, values.tolist(), strict=True)))).path
        counts = no_counts.copy()
        counts[[place[row.tobytes()] for row in path.classes]] = path.counts
        return counts

    no_counts = np.zeros((len(classes), len(Costs._fields)), np.float32)
    fixed = jax.lax.stop_gradient(given)
    if isinstance(fixed, jax.core.Tracer):
        counts = jax.pure_callback(counts_on_path, no_counts, fixed, vmap_method="sequential")
    else:
        counts = counts_on_path(fixed)
    at = np.array([places()[name] for name in names], np.int32)
    values = jnp.asarray(vector_of(chip), jnp.float32).at[at].set(given)
    path = Tally(classes.astype(np.float32), counts, profile_of(program.recording, chip).launch)
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(path.time_us(Constants(jnp, values)), jnp.float32)


def _checked_names(constants: Mapping[str, ArrayLike], chip: Chip) -> list[str]:
    if not isinstance(constants, Mapping):
        raise TypeError(f"constants must map names to numbers; got a {type(constants).__name__}")
    for name, value in constants.items():
        if name not in (known := timing_names(chip)):
            near = difflib.get_close_matches(str(name), known, n=1)
            raise ValueError(
                f"constants must be rates, delays or shares of the {chip.name}"
                f"{f', such as {near[0]}' if near else ''}; got {name!r}: change a size or a "
                "count with get_chip"
            )
        if np.ndim(value):
            raise ValueError(f"{name} must be one number; got shape {np.shape(value)}: use vmap")
    return list(constants)


def _classes(program: Program, chip: Chip) -> Floats:
    """Every class of call that a path can hold."""
    profile = profile_of(program.recording, chip)
    found = [profile.classes(table)[0] for table in condensed(program.recording)]
    return np.unique(np.concatenate([empty_tally().classes, *found]), axis=0)


class Sensitivity(NamedTuple):
    """The share of the time that is saved when a constant is multiplied by `factor`."""

    constant: str
    factor: float
    saving: float

    def __str__(self) -> str:
        change = "doubling" if self.factor > 1 else "halving"
        return f"{change} {self.constant} saves {self.saving:.0%} of the time"


def sensitivities(program: Program, chip: Chip, path: Tally) -> tuple[Sensitivity, ...]:
    """The critical path picks the likeliest rates and delays, and each is then timed in full."""
    values = vector_of(chip)
    time_us = path.time_us(Constants(np, values))

    def along_path(name: str, factor: float) -> float:
        changed = values.copy()
        changed[places()[name]] *= factor
        return float(path.time_us(Constants(np, changed)))

    # The clock scales nearly everything, and a share is no part that could be built faster.
    names = (n for n in timing_names(chip) if not n.endswith(("_mhz", "_share", "_factor")))
    changes = [(name, 2.0 if name.endswith(_RATES) else 0.5) for name in names]
    found = []
    for name, factor in sorted(changes, key=lambda change: along_path(*change))[:_TRIED]:
        quicker = Run(program, get_chip(chip, **{name: chip[name] * factor})).time_us
        found.append(Sensitivity(name, factor, float(1 - quicker / time_us) if time_us else 0.0))
    return tuple(sorted(found, key=lambda each: -each.saving))
