"""The paths of a function's arrays, such as "model/encoder/0/kernel". They only name sites."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax


def argument_paths(fun: Callable[..., Any], tree: Any) -> list[str]:
    """One for each leaf of `(module, args, kwargs)`, the same by position as by name."""
    module, args, kwargs = jax.tree.unflatten(tree, range(tree.num_leaves))
    names = []
    with contextlib.suppress(ValueError):  # A builtin has no signature.
        parameters = inspect.signature(fun).parameters.values()
        names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    names += [f"arg{at}" for at in range(len(names), len(args))]
    named = [("", module), *zip(names, args, strict=False), *kwargs.items()]
    paths = {at: path for name, value in named for path, at in _paths(name, value)}
    return [paths[at] for at in range(tree.num_leaves)]


def by_position(
    fun: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Moves named inputs into `args` where `fun` takes them only so, as `jnp.tanh` takes `x`."""
    rest = dict(kwargs)
    if rest:
        with contextlib.suppress(ValueError):  # A builtin has no signature.
            for x in list(inspect.signature(fun).parameters.values())[len(args) :]:
                if x.kind != x.POSITIONAL_ONLY or x.name not in rest:
                    break
                args = (*args, rest.pop(x.name))
    return args, rest


def closed_over(fun: Callable[..., Any]) -> dict[int, str]:
    """By `id`, the arrays of the variables that `fun`, or a helper in its module, uses."""
    found: dict[int, str] = {}
    functions = [fun]
    for function in functions:
        for name, value in _variables(function).items():
            is_helper = inspect.isfunction(value) and value.__module__ == function.__module__
            if (is_helper or name == "func") and not any(value is x for x in functions):
                functions.append(value)
            with contextlib.suppress(TypeError, ValueError):  # Not every variable is a pytree.
                arrays = ((path, x) for path, x in _paths(name, value) if isinstance(x, jax.Array))
                found = {id(x): path for path, x in arrays} | found
    return found


def _variables(fun: Any) -> dict[str, Any]:
    fun = inspect.unwrap(fun)
    if isinstance(fun, functools.partial):
        return {f"arg{at}": x for at, x in enumerate(fun.args)} | fun.keywords | {"func": fun.func}
    if inspect.ismethod(fun):
        return {"": fun.__self__}
    if inspect.isfunction(fun):
        with contextlib.suppress(ValueError):  # A variable may have no value yet.
            found = inspect.getclosurevars(fun)
            return {**found.globals, **found.nonlocals}
    return {}


def _paths(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    for keys, leaf in jax.tree.leaves_with_path(tree):
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        # Flax keeps a parameter in a box, under this name.
        yield "/".join(filter(None, (name, path.removesuffix("/value")))), leaf
