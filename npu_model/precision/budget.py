"""`error_budget`: how much of a kernel's error each rounding causes."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from npu_model.arguments import one_of, whole_number
from npu_model.chips import Chip
from npu_model.kernel import (
    FunctionKernel,
    Inputs,
    Kernel,
    as_inputs,
    counted_values,
    variant_arguments,
)
from npu_model.kernel.operands import check_size
from npu_model.kernel.sizes import ValueCounts, check_results
from npu_model.numerics import EXACT, Arithmetic
from npu_model.numerics.arithmetic import as_arithmetic
from npu_model.numerics.sites import Changed, matching_sites
from npu_model.precision.functions import kernel_and_arithmetic
from npu_model.precision.propagation import FEW_SITES, Propagation, propagation
from npu_model.reports import Report, Section

METHODS = ("auto", "forward", "reverse")
_UNBIASED_MODES = (None, "ties_even", "ties_away", "to_odd", "stochastic")


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ErrorBudget(Report):
    """The predicted error of one output, and where it comes from.

    Attributes:
        output: The output's name.
        nrmse: Its predicted `rms(error) / rms(output)`; NaN if the output is not finite.
        site_nrmse: The nrmse that each site would cause alone, largest first.
        formats: What each site rounds to.
        method: "forward" or "reverse".
        casts_only: Whether the fp32 operations were left out.
    """

    output: str
    nrmse: float
    site_nrmse: Mapping[str, float]
    formats: Mapping[str, str]
    method: str
    casts_only: bool

    @property
    def shares(self) -> dict[str, float]:
        """Each site's part of the squared error, largest first. They add up to 1, or all are 0."""
        total = sum(error**2 for error in self.site_nrmse.values())
        return {site: error**2 / total if total else 0.0 for site, error in self.site_nrmse.items()}

    def by_scope(self, depth: int = 1) -> dict[str, float]:
        """The shares added up by layer, largest first. Sites outside every scope are under "".

        At depth 2, the site "block/attention/query.cast" counts for "block/attention".
        """
        depth = whole_number("depth", depth, least=1)
        totals: dict[str, float] = defaultdict(float)
        for site, share in self.shares.items():
            totals["/".join(site.rpartition(".")[0].split("/")[:depth])] += share
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def without(self, *sites: str) -> float:
        """The predicted nrmse once these sites are exact. A name may be a pattern.

        It is `nrmse * sqrt(1 - their shares)`: halving the error takes three quarters.
        """
        gone = matching_sites(sites, self.site_nrmse)
        return self.nrmse * math.sqrt(sum(x for s, x in self.shares.items() if s not in gone))

    def rows(self) -> list[dict[str, Any]]:
        """One record for each site, as `pandas.DataFrame` takes them."""
        return [
            {"site": site, "format": self.formats[site], "share": share, "nrmse": error}
            for (site, error), share in zip(
                self.site_nrmse.items(), self.shares.values(), strict=True
            )
        ]

    def to_dict(self) -> dict[str, Any]:
        head = {"output": self.output, "nrmse": self.nrmse, "method": self.method}
        return head | {"casts_only": self.casts_only, "sites": self.rows()}

    def sections(self, top: int = 12) -> list[Section]:
        if math.isnan(self.nrmse):
            return [Section(f"No error budget: {self.output} or its derivative is not finite.")]
        causes = [row for row in self.rows() if row["share"] > 0]
        if len(rest := causes[top:]) > 1:
            share, error = sum(x["share"] for x in rest), math.hypot(*(x["nrmse"] for x in rest))
            others = {"site": f"{len(rest)} others", "format": "", "share": share, "nrmse": error}
            causes[top:] = [others]
        rows = [(x["site"], x["format"], f"{x['share']:.1%}", f"{x['nrmse']:.2e}") for x in causes]
        source = " from the casts" if self.casts_only else ""
        title = f"Predicted nrmse of {self.output}{source}: {self.nrmse:.2e}"
        if not rows:
            return [Section(f"{title}. No rounding reaches it.")]
        header = ("site", "format", "share", "nrmse alone")
        return [Section(f"{title}. Shares of the squared error", header, rows)]


def error_budget(
    kernel: Kernel | Callable[..., Any],
    inputs: Inputs,
    *,
    output: str | None = None,
    tiling: Any = None,
    variant: Any = None,
    casts_only: bool = False,
    method: str = "auto",
    cotangents: int = 2,
    seed: int = 0,
    chip: Chip | str | None = None,
    arithmetic: Arithmetic = EXACT,
) -> ErrorBudget:
    """Predicts a kernel's error on these inputs, and each rounding site's share of it.

    Site s makes the error `e_s = rounded - unrounded`, which changes the output by `J_s e_s`,
    where J is the reference's derivative. Its share is `|J_s e_s|^2 / sum of all those`. This is
    first order in the errors, and does not use the kernel's definition.

    Args:
        kernel: Such as `gdr_jax.KERNEL`. Or a plain JAX function, which runs under `emulate`.
        inputs: The arguments of the reference or the function, by name.
        output: One of `kernel.outputs`; None for the main one. A function's are called "out0",
            "out1" and so on, or by their keys.
        tiling: None for the reference's default.
        variant: A key of `kernel.variants`, or a record such as `gdr_jax.Variant(split=False)`.
        casts_only: Leave out the fp32 operations, and let the backend run them its own way. That
            compiles in under half the time. An operation that `arithmetic` changes still counts.
        method: "forward" carries one tangent for each site. "reverse" gives all sites at once from
            random cotangents, and takes different values' errors as independent. "auto" is
            forward for up to 12 sites, or if a site rounds in one direction.
        cotangents: How many "reverse" draws, up to 64.
        seed: Of those draws.
        chip: For a function: the chip to emulate. None is the default of `emulate`.
        arithmetic: How to round. It may come from `change_sites`. A function starts from its
            chip's own, unless you name another here or in `change_sites`.

    Example:
        >>> from streamk_jax import KERNEL
        >>> budget = error_budget(KERNEL, KERNEL.cases["hf32"]())
        >>> {site: round(share, 1) for site, share in sorted(budget.shares.items())}
        {'a': 0.5, 'b': 0.5, 'sum': 0.0}
    """
    kernel, arithmetic = kernel_and_arithmetic(kernel, inputs, chip, arithmetic)
    output = kernel.outputs[0] if output is None else output
    one_of("output", output, kernel.outputs)
    one_of("method", method, METHODS)
    draws = whole_number("cotangents", cotangents, least=1, most=64)
    seed = whole_number("seed", seed, least=0, most=2**32 - 1)
    call = {"tiling": tiling, **as_inputs(inputs), **variant_arguments(kernel, variant)}
    check_results(_value_counts(kernel, inputs, tiling))
    traced, operands = _traced(kernel, call, output, arithmetic, bool(casts_only))
    if method == "auto":
        few = len(traced.formats) <= FEW_SITES
        method = "forward" if few or _is_biased(arithmetic) or traced.has_while else "reverse"
    elif method == "reverse" and traced.has_while:
        raise ValueError("method must be 'forward' for a while loop, which JAX cannot reverse")
    # JAX evaluates the float64 errors again as it differentiates.
    with jax.enable_x64(True):
        if method == "forward" or not traced.formats:
            effects = traced.forward(operands)
        else:
            effects = traced.reverse(operands, np.uint32(seed), draws)
    errors = dict(zip(traced.formats, np.sqrt(np.asarray(effects.by_site)).tolist(), strict=True))
    ranked = dict(sorted(errors.items(), key=lambda item: -item[1]))
    return ErrorBudget(
        output=output,
        nrmse=math.sqrt(effects.total),
        site_nrmse=ranked,
        formats=dict(traced.formats),
        method=method,
        casts_only=bool(casts_only),
    )


def rounding_sites(
    kernel: Kernel | Callable[..., Any],
    inputs: Inputs,
    *,
    tiling: Any = None,
    variant: Any = None,
    chip: Chip | str | None = None,
    arithmetic: Arithmetic = EXACT,
) -> dict[str, str]:
    """The names that `change_sites` takes for this call, each with its format. Nothing is run.

    The arguments are those of `error_budget`.

    Example:
        >>> from softmax_jax import KERNEL
        >>> list(rounding_sites(KERNEL, KERNEL.cases["folded_bins"]()))
        ['exponentials.sub', 'exponentials.exp', 'bin_sums.add', 'sum.add', 'y.div', 'y']
    """
    kernel, arithmetic = kernel_and_arithmetic(kernel, inputs, chip, arithmetic)
    call = {"tiling": tiling, **as_inputs(inputs), **variant_arguments(kernel, variant)}
    return dict(_traced(kernel, call, kernel.outputs[0], arithmetic, False)[0].all_formats)


def _value_counts(kernel: Kernel, inputs: Inputs, tiling: Any) -> ValueCounts:
    try:
        return counted_values(kernel, inputs, tiling)
    except (ValueError, TypeError):
        # A reference may take options that its problem lacks. It reports bad inputs itself.
        return ValueCounts()


def _traced(
    kernel: Kernel, call: Inputs, output: str, arithmetic: Arithmetic, casts_only: bool
) -> tuple[Propagation, Any]:
    if not isinstance(kernel, FunctionKernel):
        check_size("inputs", sum(np.size(x) for x in call.values()))
    with jax.enable_x64(as_arithmetic(arithmetic).dtype == np.float64):
        traced, operands = propagation(kernel, call, output, arithmetic, casts_only)
    if isinstance(arithmetic, Changed):
        matching_sites([pattern for pattern, _ in arithmetic.changes], traced.all_formats)
    return traced, operands


def _is_biased(arithmetic: Arithmetic) -> bool:
    changes = arithmetic.changes if isinstance(arithmetic, Changed) else ()
    return any(change.mode not in _UNBIASED_MODES for _, change in changes)
