"""The record of a known way to get a kernel wrong."""

import dataclasses
from collections.abc import Callable, Mapping

from jax import Array


@dataclasses.dataclass(frozen=True)
class Fault:
    """A bug in a kernel or a slip in calling it, with the results that it gives.

    Attributes:
        name: The key of this fault in its kernel's `FAULTS`.
        description: What goes wrong, in one line.
        stage: The first intermediate or output that is wrong.
        outputs: `outputs(inputs, *, tiling=None, arithmetic=EXACT)` gives the wrong outputs by
            name. On inputs that do not trigger the fault it gives the right ones.
    """

    name: str
    description: str
    stage: str
    outputs: Callable[..., Mapping[str, Array]] = dataclasses.field(repr=False)
