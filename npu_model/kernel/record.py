"""`Kernel`: the record by which a kernel plugs into replay, check and estimate."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from npu_model.arguments import one_of
from npu_model.chips import Chip
from npu_model.kernel.faults import Fault
from npu_model.kernel.guide import Guide
from npu_model.kernel.routes import Route
from npu_model.kernel.sizes import ValueCounts
from npu_model.numerics import EXACT
from npu_model.tile import Program

Inputs = Mapping[str, Any]
# At most this many are read, since a user's kernel may list tilings without end.
MAX_TILINGS = 20_000


class Version(NamedTuple):
    """A named form of a kernel: keywords for its `build_program` and for its `reference`."""

    program: Mapping[str, Any] = {}
    reference: Mapping[str, Any] = {}


class Misfit(NamedTuple):
    """Values of a tiling's fields that do not fit the problem or the chip, and why."""

    choice: Mapping[str, Any]
    reason: str


class Sample(NamedTuple):
    """A small job on one core, of which a tiling's work is made.

    The busiest core does at least `busiest` times its work, and all cores `total` times.
    """

    problem: Any
    tiling: Any
    busiest: float
    total: float


def _no_misfits(problem: Any, chip: Chip) -> Iterable[Misfit]:
    return []


def _no_tiling(problem: Any, chip: Chip) -> Iterable[None]:
    return [None]


def _not_counted(problem: Any) -> ValueCounts:
    return ValueCounts()


def _as_given(arrays: Inputs) -> tuple[dict[str, Any], list[str]]:
    return dict(arrays), []


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """One kernel in its three forms, with what the commands need to drive them.

    `inputs` is always one dict under the reference's argument names. A form returns its outputs
    in the order of `outputs`; a single output needs no tuple.

    Attributes:
        name: What commands and reports call it.
        definition: `(**inputs)`: the plain mathematics, in float64.
        reference: `(**inputs, tiling, arithmetic)`: the algorithm, rounding as the kernel does.
        stages: The names of its intermediates, each with a description.
        build_program: `(problem, *, chip, tiling)`: the kernel in the tile language.
        tilings: `(problem, chip)`: the tilings that fit, the default first. A tiling is a frozen
            dataclass, or None if the kernel has no such choice.
        cases: Functions that return example inputs. The first is the commands' default.
        faults: Known ways to get the kernel, or a call to it, wrong.
        outputs: The names of the outputs, the main one first.
        problem_of: `(inputs)`: checks the inputs and returns their sizes as a frozen dataclass.
        run_stages: `(**inputs, names, given, tiling, arithmetic)`: a dict of intermediates.
        variants: Other forms of the kernel by name, each a pair of keyword dicts: one for
            `build_program` and one for `reference`.
        complete_inputs: `(arrays)`: a file's arrays as inputs, and a note on each thing filled in.
        misfits: `(problem, chip)`: choices that `tilings` leaves out, for `tune` to explain. Each
            is a pair: a dict of field values, and the reason.
        sample: `(problem, chip, tiling)`: what `tune` screens a large space by. It returns a small
            problem for one core, its tiling, and how many times the busiest core and all cores
            together do that work.
        size_aliases: Short names for the problem's fields on the command line.
        chip: The chip that the commands use if they are given none.
        guide: For the built-in kernels, what `diagnose` needs to know about them. Not public.
        cases_for: `(problem, tiling)`: inputs that test a kernel of these sizes, by name, each with
            a line on what it covers. Without it, `golden` writes `cases`.
        route: For the built-in kernels, how `emulate` hands them their work. Not public.
        value_counts: The size of a problem's results, if known without tracing. Not public.

    Example:
        >>> from streamk_jax import KERNEL
        >>> KERNEL.problem_of(KERNEL.cases["ragged"]()).k, KERNEL.outputs
        (203, ('c',))
    """

    name: str
    definition: Callable[..., Any]
    reference: Callable[..., Any]
    stages: Mapping[str, str]
    build_program: Callable[..., Program]
    tilings: Callable[[Any, Chip], Iterable[Any]] = _no_tiling
    cases: Mapping[str, Callable[..., dict[str, Any]]] = dataclasses.field(default_factory=dict)
    faults: Mapping[str, Fault] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    outputs: tuple[str, ...]
    problem_of: Callable[[Inputs], Any]
    run_stages: Callable[..., Mapping[str, Any]] | None = None
    variants: Mapping[str, tuple[Inputs, Inputs]] = dataclasses.field(default_factory=dict)
    complete_inputs: Callable[[Inputs], tuple[dict[str, Any], list[str]]] = _as_given
    misfits: Callable[[Any, Chip], Iterable[tuple[Inputs, str]]] = _no_misfits
    sample: Callable[[Any, Chip, Any], tuple[Any, Any, float, float]] | None = None
    size_aliases: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    chip: str = "310P3"
    guide: type[Guide] = Guide
    cases_for: Callable[[Any, Any], Iterable[tuple[str, str, dict[str, Any]]]] | None = None
    route: Route | None = None
    value_counts: Callable[[Any], ValueCounts] = _not_counted

    def __post_init__(self) -> None:
        if isinstance(self.outputs, str) or not self.outputs:
            raise TypeError(f"outputs must list names, such as ('y',); got {self.outputs!r}")
        for name in ("definition", "reference", "build_program", "tilings", "problem_of"):
            if not callable(value := getattr(self, name)):
                raise TypeError(f"{name} must be a function; got a {type(value).__name__}")
        for name in ("stages", "cases", "faults", "variants"):
            if not isinstance(value := getattr(self, name), Mapping):
                raise TypeError(f"{name} must be a dict by name; got a {type(value).__name__}")

    def __repr__(self) -> str:
        return f"<Kernel {self.name!r}>"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FunctionKernel(Kernel):
    """A plain function under `emulate`. It has no program, and its inputs may be pytrees."""

    function: Callable[..., Any]


def as_kernel(kernel: Kernel) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a Kernel, such as gdr_jax.KERNEL; got {kernel!r}")
    return kernel


def as_inputs(inputs: Inputs) -> Inputs:
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"inputs must map names to arrays; got a {type(inputs).__name__}. "
            "Pass a dict with a key for each argument, such as {'x': x}"
        )
    return inputs


def counted_values(kernel: Kernel, inputs: Inputs, tiling: Any) -> ValueCounts:
    """The kernel's own count, or else the size of its reference's results. Nothing is run."""
    if kernel.value_counts is not _not_counted:
        return kernel.value_counts(kernel.problem_of(inputs))
    return ValueCounts(sum(output_sizes(kernel, inputs, tiling).values()))


def output_sizes(kernel: Kernel, inputs: Inputs, tiling: Any) -> dict[str, int]:
    """How many values each output has, found by tracing the reference; empty if that fails."""

    def is_data(x: Any) -> bool:
        # A list of integers, such as the lengths of sequences, may decide the shapes.
        return isinstance(x, np.ndarray | jax.Array) and x.ndim > (x.dtype.kind in "iu")

    leaves, tree = jax.tree.flatten(dict(inputs))
    arrays = {n: x for n, x in enumerate(leaves) if is_data(x)}

    def results(traced: dict[int, Any]) -> Any:
        given = jax.tree.unflatten(tree, [traced.get(n, x) for n, x in enumerate(leaves)])
        return named_outputs(kernel, kernel.reference(**given, tiling=tiling, arithmetic=EXACT))

    try:
        return {name: x.size for name, x in jax.eval_shape(results, arrays).items()}
    except Exception:
        # A user's reference need not be traceable, and the real run reports its own errors.
        return {}


def version_of(kernel: Kernel, variant: str | None) -> Version:
    if variant is None:
        return Version()
    if not kernel.variants:
        raise ValueError(f"{kernel.name} has no variants; got {variant!r}")
    return Version(*kernel.variants[one_of("variant", variant, kernel.variants)])


def variant_arguments(kernel: Kernel, variant: Any) -> Inputs:
    """The reference's keywords for a named version or a record of algorithm choices."""
    if variant is None or isinstance(variant, str):
        return version_of(kernel, variant).reference
    return {"variant": variant}


def known_names(kernel: Kernel) -> list[str]:
    """What a dump may hold, in the order of the computation."""
    return list(dict.fromkeys([*(kernel.stages if kernel.run_stages else ()), *kernel.outputs]))


def named_outputs(kernel: Kernel, results: Any) -> dict[str, Any]:
    """What a form returned, under the outputs' names."""
    if isinstance(results, Mapping):
        return {name: results[name] for name in kernel.outputs}
    listed = results if isinstance(results, tuple) else (results,)
    if len(listed) != len(kernel.outputs):
        raise ValueError(
            f"{kernel.name} must return {', '.join(kernel.outputs)}; got {len(listed)} results"
        )
    return dict(zip(kernel.outputs, listed, strict=True))
