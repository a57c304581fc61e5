"""How `emulate` hands a part of a function to a kernel, whose package it knows nothing of."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from npu_model.numerics import Arithmetic

BACKWARD = "backward"
_TRANSFORM = re.compile(r"(jvp|vmap|transpose)\((.*)\)")
# The scopes that JAX opens itself: for a checkpoint, and an einsum's subscripts.
_JAXS_OWN = re.compile(
    r"|checkpoint|rematted_computation|[\w., ]*->[\w. ]*|[a-zA-Z.]+(,[a-zA-Z.]+)+"
)


class Route(NamedTuple):
    """What a kernel takes over. `run` gets and gives values of the working type.

    Attributes:
        replaces: "product": `run(arithmetic, a, b, format, chip)` gives the fp32 sums of
            [..., M, K] and [..., K, N]. "softmax": `run(arithmetic, x, axis, dtype, chip)` gives y
            before its cast. Any other word names a call of the kernel's own package, which asks
            `routed_arithmetic` whether to run the kernel.
        run: None for such a call.
    """

    replaces: str
    run: Callable[..., Array] | None = None


# Pairs of a call's name and its arithmetic, while `emulate` traces. The context is part of jit's
# cache key, so a function that was first traced outside is traced again.
ROUTED_CALLS = jax.make_user_context(())  # type: ignore[no-untyped-call]


def routed_arithmetic(name: str) -> Arithmetic | None:
    """The arithmetic under which this call is to run its exact kernel; None if it is not routed."""
    found: Arithmetic | None = dict(ROUTED_CALLS.value).get(name)
    return found


def scope_of(name_stack: Any, outer: str = "") -> str:
    """`outer`, followed by the scopes that a user's code opened. A backward pass is one more."""
    parts, backward = [outer], False
    for part in str(name_stack).split("/"):
        while transform := _TRANSFORM.fullmatch(part):
            backward, part = backward or transform[1] == "transpose", transform[2]
        if not _JAXS_OWN.fullmatch(part):
            parts.append(part)
    if backward and outer.partition("/")[0] != BACKWARD:
        parts.insert(0, BACKWARD)
    return "/".join(filter(None, parts))
