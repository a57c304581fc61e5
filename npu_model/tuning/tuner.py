"""`tune`: checks its arguments, runs the search and measures the errors of the best."""

import dataclasses
import itertools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from npu_model.arguments import whole_number
from npu_model.chips import Chip, get_chip
from npu_model.compare.metrics import nrmse
from npu_model.kernel import (
    MAX_TILINGS,
    Inputs,
    Kernel,
    Misfit,
    as_inputs,
    as_kernel,
    named_outputs,
    version_of,
)
from npu_model.progress import track
from npu_model.replaying import check_runnable
from npu_model.reports import fields_text
from npu_model.tuning.ranking import Candidate, Ranking
from npu_model.tuning.search import Search

SMALL_SPACE = 128


def tune(
    kernel: Kernel,
    problem: Any,
    *,
    chip: Chip | str,
    top: int = 10,
    tilings: Iterable[Any] | None = None,
    inputs: Inputs | None = None,
    variant: str | None = None,
    effort: float = 1,
    exhaustive: bool = False,
) -> Ranking:
    """Ranks a kernel's tilings, with their templates and schedulers, by modelled time.

    Up to 128 tilings are all simulated. Of more, if the kernel offers samples of their work, the
    likeliest are screened on those and then simulated best first, until a fixed number of
    instructions has been timed. The result does not depend on the machine's speed.

    Args:
        kernel: Such as `streamk_jax.KERNEL`.
        problem: That kernel's `Problem`.
        chip: A chip or its name.
        top: How many candidates to return.
        tilings: Up to 20,000 tilings to rank in place of the kernel's own.
        inputs: Inputs of this problem, to add each returned candidate's error.
        variant: A key of `kernel.variants`.
        effort: Multiplies that number of instructions. 1 takes five to ten seconds.
        exhaustive: Simulate every tiling, however many there are.

    Returns:
        A list of candidates, fastest first, that prints as a table and has `misfits`.

    Raises:
        ValueError, TypeError: If the problem does not suit the kernel or the chip.

    Example:
        >>> from streamk_jax import KERNEL, Problem, Tiling
        >>> own = [Tiling(cores, 256, 256, 64, 32768 // cores, 256) for cores in (1, 8, 64)]
        >>> found = tune(KERNEL, Problem(256, 256, 32768, "float16"), chip="950PR", tilings=own)
        >>> [candidate.tiling.cores for candidate in found], found.misfits[0].reason
        ([8, 1], "tiling.cores must be at most the 950PR's 32; got 64")
    """
    kernel, chip, top = as_kernel(kernel), get_chip(chip), whole_number("top", top, least=1)
    effort = _checked_effort(effort)
    listed = _listed(kernel.tilings(problem, chip) if tilings is None else tilings)
    if inputs is not None:
        _check_inputs(kernel, problem, inputs, listed[0])
    search = Search(kernel, problem, chip, variant, listed)
    if tilings is None:
        # If the default tiling is refused, the problem itself is bad, so that error is raised.
        search.simulate(0, strict=True)
        search.misfits += itertools.starmap(Misfit, kernel.misfits(problem, chip))
    if exhaustive or len(listed) <= SMALL_SPACE or kernel.sample is None:
        search.simulate_all()
    else:
        search.best_first(top, effort)
    found = sorted(search.found.items(), key=lambda item: (item[1].time_us, item[0]))
    best = [candidate for _, candidate in found[:top]]
    return Ranking(
        best if inputs is None else _with_errors(best, kernel, inputs, chip, variant),
        kernel,
        problem,
        chip,
        default=search.found[0] if tilings is None else None,
        misfits=tuple(search.misfits),
        ranked=len(found),
        simulated=sum(candidate.estimate is not None for _, candidate in found),
    )


def _checked_effort(effort: Any) -> float:
    if isinstance(effort, bool) or not isinstance(effort, numbers.Real):
        raise TypeError(f"effort must be a number; got {effort!r}")
    if not float(effort) > 0:
        raise ValueError(f"effort must be above 0; got {effort}")
    return float(effort)


def _listed(tilings: Iterable[Any]) -> list[Any]:
    if not isinstance(tilings, Iterable) or isinstance(tilings, str):
        raise TypeError(f"tilings must be a list of tilings; got {tilings!r}")
    listed = list(itertools.islice(tilings, MAX_TILINGS + 1))
    if not 0 < len(listed) <= MAX_TILINGS:
        came = "more" if listed else "none"
        raise ValueError(f"tilings must list from 1 to {MAX_TILINGS:,} tilings; got {came}")
    try:
        return list(dict.fromkeys(listed))
    except TypeError as error:
        raise TypeError(f"each of tilings must be a frozen dataclass; got an {error}") from None


def _check_inputs(kernel: Kernel, problem: Any, inputs: Inputs, tiling: Any) -> None:
    if (own := kernel.problem_of(as_inputs(inputs))) != problem:
        raise ValueError(
            f"inputs must be those of the problem, {fields_text(problem)}; got {fields_text(own)}"
        )
    check_runnable(kernel, inputs, tiling)


def _with_errors(
    candidates: Sequence[Candidate], kernel: Kernel, inputs: Inputs, chip: Chip, variant: str | None
) -> list[Candidate]:
    main, arguments = kernel.outputs[0], {**inputs, **version_of(kernel, variant).reference}
    truth, measured = named_outputs(kernel, kernel.definition(**inputs))[main], []
    for candidate in track(candidates, "Measuring errors"):
        results = kernel.reference(**arguments, tiling=candidate.tiling, arithmetic=chip.arithmetic)
        error = nrmse(named_outputs(kernel, results)[main], truth)
        measured.append(dataclasses.replace(candidate, nrmse=error))
    return measured
