"""The record of a known way to get a kernel wrong, and a kernel's table of them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Generic, NamedTuple, TypeVar

from jax import Array

from npu_model.arguments import one_of

Recipe = TypeVar("Recipe")


@dataclasses.dataclass(frozen=True)
class Fault:
    """A bug in a kernel or a slip in calling it, with the results that it gives.

    Attributes:
        name: The key of this fault in its kernel's `faults`.
        description: What goes wrong, in one line.
        stage: The first intermediate or output that is wrong.
        outputs: `outputs(inputs, *, tiling=None, arithmetic=EXACT)` gives the wrong outputs by
            name. On inputs that do not trigger the fault it gives the right ones.
    """

    name: str
    description: str
    stage: str
    outputs: Callable[..., Mapping[str, Array]] = dataclasses.field(repr=False)


class Mistake(NamedTuple, Generic[Recipe]):
    """A fault as its package writes it down. Only that package knows how to follow `recipe`."""

    stage: str
    description: str
    recipe: Recipe


def fault_table(
    mistakes: Mapping[str, Mistake[Recipe]], outputs: Callable[..., Mapping[str, Array]]
) -> Mapping[str, Fault]:
    """A `Fault` for each mistake, which runs `outputs(name, inputs, *, tiling, arithmetic)`."""
    return MappingProxyType(
        {
            name: Fault(name, description, stage, functools.partial(outputs, name))
            for name, (stage, description, _) in mistakes.items()
        }
    )


def find_mistake(fault: str | Fault, mistakes: Mapping[str, Mistake[Recipe]]) -> Mistake[Recipe]:
    """The mistake behind a fault or its name."""
    return mistakes[one_of("fault", fault.name if isinstance(fault, Fault) else fault, mistakes)]
