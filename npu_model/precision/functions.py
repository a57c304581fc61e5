"""A plain function as a `Kernel`, so that whatever studies a kernel can study it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from npu_model.chips import Chip, get_chip
from npu_model.kernel import FunctionKernel, Inputs, Kernel, as_inputs
from npu_model.kernel.sizes import ValueCounts
from npu_model.numerics import EXACT, FLOAT32, FLOAT64, Arithmetic
from npu_model.numerics.arithmetic import as_arithmetic
from npu_model.numerics.sites import on_top_of
from npu_model.precision.emulation import Emulated, emulate

_RESERVED = ("tiling", "arithmetic")
# Enough for a diagnosis, which goes back and forth between a few arithmetics.
_COMPILED_FORMS = 16


def kernel_for(
    fun: Kernel | Callable[..., Any], inputs: Inputs, chip: Chip | str | None = None
) -> Kernel:
    """A `Kernel` as it is. For a function, one whose reference is `emulate(fun)(**inputs)`.

    Its definition is the same function in float64, with no rounding. Both return a dict: one array
    is "out", a tuple's are "out0", "out1" and so on, and a dict's keep their keys.

    Args:
        fun: It may be what `emulate` returned, which then gives the chip and the routed kernels.
        inputs: Its arguments by name. Only their shapes, types and static values are used here.
        chip: None for that of `emulate`.

    Example:
        >>> kernel = kernel_for(lambda x: (x / 3, x > 0), {"x": np.float16([1])})
        >>> kernel.outputs, kernel.reference(x=np.float16([1]))["out0"].item()
        (('out0', 'out1'), 0.333251953125)
    """
    return kernel_and_arithmetic(fun, inputs, chip, EXACT)[0]


def kernel_and_arithmetic(
    fun: Kernel | Callable[..., Any],
    inputs: Inputs,
    chip: Chip | str | None,
    arithmetic: Arithmetic,
) -> tuple[Kernel, Arithmetic]:
    """`kernel_for`, and what `arithmetic` means for it: for a function, `EXACT` is its own."""
    as_arithmetic(arithmetic)
    if isinstance(fun, Kernel):
        if chip is not None:
            raise ValueError(f"chip is for a plain function; give {fun.name} a chip's arithmetic")
        return fun, arithmetic
    if not callable(fun):
        raise TypeError(
            f"kernel must be a Kernel, such as gdr_jax.KERNEL, or a function; got {fun!r}"
        )
    if not isinstance(fun, Emulated):
        fun = emulate(fun) if chip is None else emulate(fun, chip=chip)
    elif chip is not None and get_chip(chip) != fun.chip:
        raise ValueError(f"chip must be the {fun.chip.name} that emulate was given; got {chip}")
    chosen = fun.arithmetic if arithmetic is EXACT else on_top_of(fun.arithmetic, arithmetic)
    return _kernel(fun, as_inputs(inputs)), chosen


def _kernel(emulated: Emulated, inputs: Inputs) -> FunctionKernel:
    name = getattr(emulated, "__name__", type(emulated.fun).__name__)
    if reserved := [key for key in _RESERVED if key in inputs]:
        raise ValueError(f"an input of a function cannot be called {reserved[0]!r}; rename it")

    @functools.lru_cache(maxsize=_COMPILED_FORMS)
    def under(arithmetic: Arithmetic) -> Emulated:
        return Emulated(emulated.fun, emulated.chip, arithmetic, emulated.kernels)

    def reference(*, tiling: None = None, arithmetic: Arithmetic = EXACT, **inputs: Any) -> Any:
        if tiling is not None:
            raise ValueError(f"a plain function has no tiling; got {tiling!r}")
        return results_by_name(under(arithmetic)(**inputs))

    def definition(**inputs: Any) -> dict[str, Any]:
        return {key: np.asarray(x) for key, x in reference(**inputs, arithmetic=FLOAT64).items()}

    def no_program(*args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(f"{name} is a plain function, so it has no tile program")

    definition.__signature__ = inspect.signature(emulated.fun)  # type: ignore[attr-defined]
    try:
        shapes = results_by_name(under(FLOAT32).result_shapes(**inputs))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            f"{name} must be a function that jax.jit can trace, written with jax.numpy; got: "
            f"{str(error).splitlines()[0]}"
        ) from error
    if not shapes:
        raise ValueError(f"{name} must return at least one array; got none")
    forms: tuple[Any, Any, Any, Any] = definition, reference, {}, no_program
    return FunctionKernel(
        name,
        *forms,
        outputs=tuple(shapes),
        problem_of=lambda inputs: None,
        value_counts=lambda problem: ValueCounts(sum(map(np.size, shapes.values()))),
        chip=emulated.chip.name,
        function=emulated.fun,
    )


def results_by_name(results: Any) -> dict[str, Any]:
    prefix = "" if isinstance(results, Mapping) or hasattr(results, "_fields") else "out"
    return {
        prefix + jax.tree_util.keystr(path, simple=True, separator="/"): x
        for path, x in jax.tree.leaves_with_path(results)
    }
