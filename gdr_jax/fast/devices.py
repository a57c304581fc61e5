"""Work on each device's share of an array, and values passed from one device to the next."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Int

from gdr_jax.fast.packing import latest

Value = TypeVar("Value")
AxisName = str | tuple[str, ...]


def on_each_share(
    work: Callable[..., Value],
    arguments: tuple[Any, ...],
    letters: tuple[Any, ...],
    result_letters: Any,
    *,
    like: Array,
    sequence_axis: AxisName | None,
    check_vma: bool = True,
) -> Value:
    """`work(*arguments, sequence_axis)`, under `jax.shard_map` if `like` is explicitly sharded.

    `like` is [B, T, H, ...]. The letters are pytree prefixes of the arguments and the result.
    Each string says where an array has those axes: "BH" for a state, ".H" for `x[:, heads]`.
    """
    sharding = jax.typeof(like).sharding
    axes = dict(zip("BTH", sharding.spec, strict=False))
    if not any(axes.values()):
        return work(*arguments, sequence_axis)

    def specs(tree: Any) -> Any:
        return jax.tree.map(lambda x: PartitionSpec(*map(axes.get, x)), tree)  # type: ignore[no-untyped-call]

    def place(spec: PartitionSpec, tree: Any) -> Any:
        return jax.sharding.reshard(tree, sharding.update(spec=spec))  # type: ignore[no-untyped-call]

    mapped: Callable[..., Value] = jax.shard_map(
        lambda *shares: work(*shares, axes["T"] or sequence_axis),
        mesh=sharding.mesh,
        in_specs=specs(letters),
        out_specs=specs(result_letters),
        axis_names=frozenset(sharding.mesh.explicit_axes),
        check_vma=check_vma,
    )
    placed = jax.jit(lambda *x: mapped(*jax.tree.map(place, specs(letters), x)))
    result: Value = placed(*arguments)
    return result


def vary_with(tree: Value, others: Any) -> Value:
    """Under `jax.shard_map`, marks `tree` as differing between devices wherever any of these do.

    A loop's carry and a custom gradient must have one such type from start to end.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    zero = sum(jnp.zeros_like(x, np.int32, ()) for x in jax.tree.leaves((tree, others)))
    varying: Value = jax.tree.map(lambda x: x + jnp.asarray(zero).astype(x.dtype), tree)
    return varying


def pass_along(advance: Callable[[Array], Array], first: Array, axis: AxisName) -> Array:
    """What reaches this device: `first` for the first, else `advance` of the one before."""
    count, is_first = jax.lax.axis_size(axis), jax.lax.axis_index(axis) == 0
    neighbours = [(index, index + 1) for index in range(count - 1)]

    def step(value: Array, _: None) -> tuple[Array, None]:
        received = jax.lax.ppermute(advance(value), axis, neighbours)  # type: ignore[no-untyped-call]
        return jnp.where(is_first, first, received), None

    # After n steps, the first n + 1 devices hold their value.
    start = vary_with(first, (advance(first), is_first))
    return jax.lax.scan(step, start, length=count - 1)[0]


def from_last_device(value: Array, axis: AxisName) -> Array:
    """The last device's value, on all of them."""
    is_last = jax.lax.axis_index(axis) == jax.lax.axis_size(axis) - 1
    shared: Array = jax.lax.psum(jnp.where(is_last, value, 0), axis)  # type: ignore[no-untyped-call]
    return shared


def continues_document(segment_ids: Int[Array, "B T"], axis: AxisName) -> Bool[Array, " B"]:
    """False where this device's first token, padding aside, ends an earlier device's document."""
    ids = segment_ids.astype(np.int32) if segment_ids.dtype == bool else segment_ids

    def last_id(ids: Array) -> Array:
        position = jnp.maximum(latest(ids != 0)[:, -1:], 0)
        return jnp.take_along_axis(ids, position, axis=1)[:, 0]

    first, last = last_id(ids[:, ::-1]), last_id(ids)
    before = pass_along(lambda x: jnp.where(last == 0, x, last), jnp.zeros_like(last), axis)
    return (before == 0) | (first == 0) | (before == first)
