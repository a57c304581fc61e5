"""Ready test cases: a kernel's hard inputs, each with a check whose tolerance is derived."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from npu_model.diagnosis import Diagnosis, diagnose
from npu_model.diagnosis.report import BUG
from npu_model.kernel import Kernel, as_kernel
from npu_model.numerics import EXACT, Arithmetic

__all__ = ["Case", "cases", "parametrize"]

Test = TypeVar("Test", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """One call of a kernel.

    Attributes:
        kernel: The kernel that it tests.
        name: A short name that can name a folder.
        covers: What it is meant to expose.
        inputs: The reference's arguments, by name.
        tiling: The reference's tiling; None for its default.
        arithmetic: The reference's arithmetic.
    """

    kernel: Kernel
    name: str
    covers: str
    inputs: dict[str, Any] = dataclasses.field(repr=False)
    tiling: Any = None
    arithmetic: Arithmetic = dataclasses.field(default=EXACT, repr=False)

    def diagnose(self, observed: Any) -> Diagnosis:
        """`diagnose` for these inputs."""
        options = {"tiling": self.tiling, "arithmetic": self.arithmetic}
        return diagnose(self.kernel, self.inputs, observed, **options)

    def check(self, observed: Any) -> Diagnosis:
        """The same, but raises an AssertionError with the place and the cause of a bug."""
        __tracebackhide__ = True
        if (found := self.diagnose(observed)).verdict == BUG:
            raise AssertionError(f"{self.kernel.name}, case {self.name} ({self.covers})\n{found}")
        return found


def cases(
    kernel: Kernel,
    problem: Any = None,
    *,
    tiling_for: Callable[[Any], Any] = lambda problem: None,
    arithmetic: Arithmetic = EXACT,
) -> Iterator[Case]:
    """Seeded cases that cover a kernel's paths, its tails and its hard values.

    Args:
        kernel: Such as `gdr_jax.KERNEL`.
        problem: The sizes to test; None for those of the kernel's first case. A few cases change
            the lengths, to reach the other paths.
        tiling_for: From a problem to its tiling. By default the reference chooses.
        arithmetic: The reference's arithmetic.

    Example:
        >>> from streamk_jax import KERNEL, Problem
        >>> [case.name for case in cases(KERNEL, Problem(8, 8, 8, "float16"))][:4]
        ['typical', 'integers', 'scaled', 'special_values']
    """
    if not as_kernel(kernel).cases and (problem is None or kernel.cases_for is None):
        raise ValueError(f"{kernel.name} has no cases; give its Kernel some")
    if kernel.cases:
        usual = kernel.problem_of(next(iter(kernel.cases.values()))())
        problem = usual if problem is None else problem
        if not isinstance(problem, type(usual)):
            kind = f"{type(usual).__module__}.{type(usual).__name__}"
            raise TypeError(f"problem must be a {kind}; got {problem!r}")
    if kernel.cases_for is not None:
        listed = kernel.cases_for(problem, tiling_for(problem))
    elif problem == usual:
        listed = ((name, "a built-in case", make()) for name, make in kernel.cases.items())
    else:
        raise ValueError(f"{kernel.name} has only its built-in sizes: its Kernel has no cases_for")
    return (
        Case(kernel, name, covers, inputs, tiling_for(kernel.problem_of(inputs)), arithmetic)
        for name, covers, inputs in listed
    )


def parametrize(
    kernel: Kernel,
    problem: Any = None,
    *,
    tiling_for: Callable[[Any], Any] = lambda problem: None,
    arithmetic: Arithmetic = EXACT,
) -> Callable[[Test], Test]:
    """Runs a pytest test once for each of `cases`, whose arguments it shares, as `case`.

    Example:
        >>> from softmax_jax import KERNEL, Problem
        >>> @parametrize(KERNEL, Problem((4, 1000), -1, "float16"))
        ... def test_my_softmax(case):
        ...     case.check(my_softmax(**case.inputs))
    """
    # Only those who call this need pytest.
    import pytest

    listed = list(cases(kernel, problem, tiling_for=tiling_for, arithmetic=arithmetic))
    return pytest.mark.parametrize("case", listed, ids=[case.name for case in listed])
