"""Ready pytest cases: a kernel's hard inputs, each with a check whose tolerance is derived."""

from collections.abc import Callable
from typing import Any, TypeVar

from npu_model.cases import Case, cases
from npu_model.kernel import Kernel
from npu_model.numerics import EXACT, Arithmetic

__all__ = ["Case", "cases", "parametrize"]

Test = TypeVar("Test", bound=Callable[..., Any])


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
