"""Loop indices: whole numbers that are known only when a recorded loop is expanded."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from npu_model.arguments import whole_number
from npu_model.ir.arrays import Ints

_NUMBERS = itertools.count()


class Index:
    """A sum of loop variables times constants. It adds, subtracts and scales like an int."""

    __slots__ = ("constant", "terms")
    __array_ufunc__ = None  # makes a NumPy integer on the left defer to this class

    def __init__(self, terms: Mapping[int, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = constant

    def __add__(self, other: "Int") -> "Int":
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + operator.index(other))
        terms = dict(self.terms)
        for variable, factor in other.terms.items():
            terms[variable] = terms.get(variable, 0) + factor
        return _simplest(terms, self.constant + other.constant)

    def __mul__(self, other: "Int") -> "Int":
        if isinstance(other, Index):
            raise TypeError("two loop indices cannot be multiplied; make one loop a Python range")
        factor = operator.index(other)
        return _simplest({v: f * factor for v, f in self.terms.items()}, self.constant * factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Int":
        return self * -1

    def __sub__(self, other: "Int") -> "Int":
        return self + -other

    def __rsub__(self, other: "Int") -> "Int":
        return -self + other

    def __floordiv__(self, divisor: int) -> "Int":
        self._require_multiple_of(divisor)
        return Index({v: f // divisor for v, f in self.terms.items()}, self.constant // divisor)

    def __mod__(self, divisor: int) -> int:
        self._require_multiple_of(divisor)
        return self.constant % divisor

    def _require_multiple_of(self, divisor: int) -> None:
        if any(factor % divisor for factor in self.terms.values()):
            raise TypeError(
                f"a loop index has no fixed remainder by {divisor}; "
                f"use repeat(count, unroll={divisor}), or list the values for each()"
            )

    def _no_value(self, *_: Any) -> NoReturn:
        raise TypeError(
            "a loop index has no value while its loop is recorded; use a Python range for a "
            "loop that branches on its index or needs it as a plain number"
        )

    __bool__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _no_value

    def __repr__(self) -> str:
        return " + ".join([*(f"{f}*i{v}" for v, f in self.terms.items()), str(self.constant)])


Int = int | Index


def _simplest(terms: Mapping[int, int], constant: int) -> Int:
    terms = {variable: factor for variable, factor in terms.items() if factor}
    return Index(terms, constant) if terms else constant


def new_variable() -> int:
    return next(_NUMBERS)


def variables(value: Int) -> frozenset[int]:
    return frozenset(value.terms) if isinstance(value, Index) else frozenset()


def evaluate(value: Int, bound: Mapping[int, Ints], size: int) -> Ints:
    """`value` for each of `size` settings of the variables."""
    if not isinstance(value, Index):
        return np.full(size, value, np.int64)
    result = np.full(size, value.constant, np.int64)
    for variable, factor in value.terms.items():
        result += factor * bound[variable]
    return result


def checked_size(name: str, value: Int, most: int | None = None) -> Int:
    """`value` if it is an index or a whole number in `0..most`, else an error that names it."""
    return value if isinstance(value, Index) else whole_number(name, value, least=0, most=most)
