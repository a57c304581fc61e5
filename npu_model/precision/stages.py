"""A kernel's intermediates, and how far each is from float64."""

from collections.abc import Iterable, Mapping
from typing import Any

from jax import Array

from npu_model.compare.metrics import nrmse
from npu_model.kernel import Inputs, Kernel, as_inputs, as_kernel, variant_arguments
from npu_model.numerics import EXACT, FLOAT64, Arithmetic


def intermediates(
    kernel: Kernel,
    inputs: Inputs,
    *,
    names: Iterable[str] | None = None,
    given: Mapping[str, Any] | None = None,
    tiling: Any = None,
    variant: Any = None,
    arithmetic: Arithmetic = EXACT,
) -> dict[str, Array]:
    """The values that a kernel's reference computes on the way.

    Args:
        kernel: Such as `gdr_jax.KERNEL`.
        inputs: The reference's arguments, by name.
        names: Keys of `kernel.stages`; None for all.
        given: Arrays that later stages read in place of the named intermediates, such as dumps.
        tiling: None for the reference's default.
        variant: A key of `kernel.variants`, or a record such as `gdr_jax.Variant(split=False)`.
        arithmetic: How to round.

    Example:
        >>> from gdr_jax import KERNEL
        >>> intermediates(KERNEL, KERNEL.cases["full_chunks"](), names=["G"])["G"].shape
        (2, 1, 64)
    """
    if as_kernel(kernel).run_stages is None:
        raise ValueError(f"{kernel.name} has no intermediates: its Kernel has no run_stages")
    assert kernel.run_stages is not None
    options = {"names": names, "given": given, "tiling": tiling, "arithmetic": arithmetic}
    return dict(
        kernel.run_stages(**as_inputs(inputs), **options, **variant_arguments(kernel, variant))
    )


def stage_errors(
    kernel: Kernel, inputs: Inputs, stages: Mapping[str, Array], tiling: Any
) -> dict[str, float]:
    """The nrmse of each of `stages` against the same algorithm in float64."""
    truth = intermediates(kernel, inputs, tiling=tiling, arithmetic=FLOAT64)
    return {name: nrmse(x, truth[name]) for name, x in stages.items() if name not in kernel.outputs}
