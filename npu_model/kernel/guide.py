"""`Guide`: what `diagnose` needs to know about one call of a kernel, beyond its forms.

It is not public: the built-in kernels subclass it, and any other kernel gets these defaults.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from npu_model.numerics import Arithmetic

Values = NDArray[Any]
Arrays = Mapping[str, Any]
Implementation = Callable[[Arrays], Arrays]
"""From a kernel's inputs to some of its outputs and intermediates."""


def native(arithmetic: Arithmetic) -> Arithmetic:
    """The same casts with the backend's own Exp, Div and products, which is much faster."""
    return dataclasses.replace(arithmetic, exp="native", div="native", mmad="native")


@dataclasses.dataclass(frozen=True, eq=False)
class Guide:
    """The defaults suit any kernel. A subclass makes a diagnosis sharper, and names its places.

    In every method, `name` is that of an output or an intermediate.

    Attributes:
        inputs: The reference's arguments.
        tiling: As the reference takes it; None is its default.
        arithmetic: The reference's.
        conclusive_score: An output with a higher score is a bug, whatever other implementations
            give, so they are not run.
        unit_ulps: The fp32 ulps by which any value may be off, for the errors of Exp and Div.
    """

    inputs: Arrays
    tiling: Any
    arithmetic: Arithmetic
    conclusive_score: ClassVar[float] = math.inf
    unit_ulps: ClassVar[float] = 2.0

    @staticmethod
    def stage_of(key: str) -> str:
        """The output or intermediate that a dump's array of this name is, or is a part of."""
        return key

    def gather(self, observed: Arrays) -> dict[str, Any]:
        """A dump's arrays under the kernel's names, as masked arrays where it holds only a part."""
        return dict(observed)

    def as_rows(self, name: str, x: Values) -> Values:
        """`x` as [blocks, rows, columns], where errors scale by row and by column of a block."""
        *blocks, rows, columns = 1, 1, *x.shape
        return x.reshape(math.prod(blocks), rows, columns)

    def unwritten(self, name: str) -> Values | None:
        """A mask, which broadcasts to the array, of the values that may hold anything."""
        return None

    def weights(self, name: str, truth: Values, dtype: np.dtype[Any]) -> Values | None:
        """Positive numbers that each value's error is proportional to, if its row does not say."""
        return None

    def order_allowance(self, name: str, truth: Values) -> Values | None:
        """An error that is forgiven each value of a dump that sums in an order of its own."""
        return None

    def feeds(self, source: str, name: str, stages: Iterable[str]) -> bool:
        """Whether the intermediate `source` can reach `name`. By default, if it is listed first."""
        order = [*stages, name]
        return order.index(source) < order.index(name)

    def variations(self) -> dict[str, Arrays]:
        """Keywords of the reference under which it errs as another chip or port might, by name."""
        coarse = dataclasses.replace(self.arithmetic, exp="ulp_up", div="reciprocal", mmad="serial")
        return {"native": {"arithmetic": native(self.arithmetic)}, "coarse": {"arithmetic": coarse}}

    def alternatives(self, run: Callable[..., Arrays]) -> dict[str, Implementation]:
        """Other correct implementations in the same precision, by name.

        Unlike a variation, one is named in the report if the dump has its bits.

        Args:
            run: `(inputs, **options)`: the reference, with these of its keywords changed.
        """
        return {}

    def trial_arithmetic(self) -> Arithmetic:
        """What the known faults are tried under."""
        return self.arithmetic

    def locate(self, name: str, index: tuple[Values, ...]) -> dict[str, Values]:
        """Where values lie, in the kernel's words, given an array of indices for each axis.

        A plot draws a border wherever the sequence, batch, head, chunk, bin or tile changes.
        By default the last two axes are "row" and "column", and those before "axis0" and so on.
        """
        words = [*(f"axis{axis}" for axis in range(len(index) - 2)), "row", "column"]
        return dict(zip(words[len(words) - len(index) :], index, strict=True))
