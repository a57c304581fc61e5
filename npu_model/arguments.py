"""Plain arguments: checks that word their errors alike in every package, and rounding of sizes."""

import operator
from collections.abc import Collection
from typing import Any, TypeVar

T = TypeVar("T")


def whole_number(name: str, value: Any, *, least: int, most: int | None = None) -> int:
    """`value` as an int within `least..most`, or an error that names the argument."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number; got {value!r}") from None
    if number < least or (most is not None and number > most):
        expected = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {expected}; got {number}")
    return number


def one_of(name: str, value: T, choices: Collection[Any]) -> T:
    """`value` if it is among `choices`, or an error that lists them."""
    if not any(value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")
    return value


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
