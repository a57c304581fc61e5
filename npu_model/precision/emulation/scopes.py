"""The scope of each step's sites, from the scopes around it and the parameter that it reads.

Flax's Linen modules open a `jax.named_scope` each. Other module libraries open none, so there a
layer is known only by the path of its parameters, such as "blocks/0/attention/query/kernel".
"""

import collections
import difflib
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from npu_model.kernel.routes import BACKWARD

# The last key of a parameter's path, which says nothing of its layer.
_PARAMETER_KEYS = ("kernel", "weight", "embedding", "bias", "scale", "w", "b")


class Scoped(Protocol):
    kind: str
    scope: str
    weight: str


def is_parameter(weight: str) -> bool:
    return "/" in weight


def layer_of(weight: str) -> str:
    """The layer that owns a parameter; "" if the path does not end in a parameter's usual name."""
    layer, _, key = weight.rpartition("/")
    return layer if key in _PARAMETER_KEYS else ""


def name_scopes(steps: Sequence[Scoped]) -> None:
    """Extends the scopes of the steps that round, so that layers and products are told apart."""
    shortened = _without_repeats({step.scope for step in steps})
    by_scope = collections.defaultdict(list)
    for step in steps:
        step.scope = shortened[step.scope]
        by_scope[step.scope].append(step)
    for scope, members in by_scope.items():
        _tell_apart(scope, members)


def _without_repeats(scopes: Collection[str]) -> dict[str, str]:
    """Each scope without the parts that only wrap one of the same name.

    Linen opens a module's scope again for `super().__call__`, and as "cell.scan_fn" around a
    scanned cell. A part that holds anything else stays, so no two scopes become one.
    """
    children = collections.defaultdict(set)  # None stands for a scope's own steps
    for scope in scopes:
        parts = scope.split("/")
        for end, child in enumerate([*parts, None]):
            children[*parts[:end]].add(child)

    def kept(parts: list[str]) -> Iterable[str]:
        for end, part in enumerate(parts, 1):
            module = _module(part)
            namesakes = [x for x in children[*parts[: end - 1]] if x and _module(x) == module]
            if part.isdigit() or len(namesakes) > 1 or children[*parts[:end]] != {module}:
                yield part

    return {scope: "/".join(kept(scope.split("/"))) for scope in scopes}


def _module(part: str) -> str:
    return part.partition(".")[0]


def _tell_apart(scope: str, steps: Sequence[Scoped]) -> None:
    products = [step for step in steps if step.kind == "product"]
    layers = {layer_of(step.weight) for step in steps} - {""}
    at_top = scope in ("", BACKWARD)
    paths = {
        step: layer_of(step.weight) or step.weight
        for step in products
        if len(products) > 1 or (at_top and is_parameter(step.weight))
    }
    # A lone layer needs no name beside its scope's, unless its product has just been given one.
    if not at_top and len(layers) == 1:
        layers &= set(paths.values())
    paths |= {step: layer_of(step.weight) for step in steps if layer_of(step.weight) in layers}
    names = {} if at_top else _relative_paths(scope, set(filter(is_parameter, paths.values())))
    unnamed = (f"product_{number}" for number in range(1, len(products) + 1))
    for step, path in paths.items():
        name = names.get(path, path) if path else next(unnamed)
        step.scope = "/".join(filter(None, (scope, name)))


def _relative_paths(scope: str, paths: Collection[str]) -> dict[str, str]:
    """Each path without what the scope says already. Paths that differ stay different.

    The part that repeats the scope is dropped, and so is the start that the paths share. In the
    scope "blocks/0" or "first", "model/blocks/0/up" and "model/blocks/0/down" are "up" and "down".
    """
    opened = scope.split("/")
    halves, others = {}, {}
    for path in paths:
        parts = path.split("/")
        _, start, size = difflib.SequenceMatcher(None, opened, parts).find_longest_match()
        # A number alone may be the index of anything.
        if all(map(str.isdigit, parts[start : start + size])):
            others[path] = parts
        else:
            halves[path] = parts[:start], parts[start + size :]
    # A scope that every block opens, such as "attention", needs the blocks' paths to stay.
    shared = _shared_length(before for before, _ in halves.values())
    names = {path: before[shared:] + after for path, (before, after) in halves.items()}
    shared = _shared_length(parts[:-1] for parts in others.values())
    names |= {path: parts[shared:] for path, parts in others.items()}
    relative = {path: "/".join(parts) for path, parts in names.items()}
    uses = collections.Counter(relative.values())
    return {path: name if uses[name] == 1 else path for path, name in relative.items()}


def _shared_length(paths: Iterable[Sequence[str]]) -> int:
    """How many leading parts all the paths have in common."""
    columns = zip(*paths, strict=False)
    return len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)))
