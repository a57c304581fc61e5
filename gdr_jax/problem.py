"""`Problem`: the sizes of one call of the kernel."""

import dataclasses

from npu_model.arguments import whole_number
from npu_model.kernel.operands import true_or_false

# The kernel holds token offsets in int32.
MAX_TOKENS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Problem:
    """The sizes of one call: everything that the kernel's control flow depends on.

    Attributes:
        lengths: Tokens in each packed sequence. A length may be 0.
        key_heads: Query and key heads; must divide `value_heads`.
        value_heads: Value heads. Head `h` reads key head `h // (value_heads // key_heads)`.
        key_dim: Dk.
        value_dim: Dv.
        has_g: Whether log decays are given.

    Example:
        >>> Problem([70, 5], key_heads=1, value_heads=2, key_dim=64, value_dim=32).lengths
        (70, 5)
    """

    lengths: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    has_g: bool = True

    def __post_init__(self) -> None:
        try:
            given = list(self.lengths)
        except TypeError:
            raise TypeError(
                f"lengths must list the tokens of each sequence, such as (2048,); "
                f"got {self.lengths!r}"
            ) from None
        lengths = tuple(whole_number("each of lengths", n, least=0) for n in given)
        if sum(lengths) > MAX_TOKENS:
            raise ValueError(f"lengths add up to {sum(lengths)}; the limit is {MAX_TOKENS}")
        object.__setattr__(self, "lengths", lengths)
        for name in ("key_heads", "value_heads", "key_dim", "value_dim"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least=1))
        object.__setattr__(self, "has_g", true_or_false("has_g", self.has_g))
        if self.value_heads % self.key_heads:
            raise ValueError(
                f"value_heads must be a multiple of key_heads; got {self.value_heads} value "
                f"heads and {self.key_heads} key heads"
            )


def check_problem(problem: Problem) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a gdr_jax.Problem; got {type(problem).__name__}")
