"""Known faults of both kernels and of calls to them, then those of the fused kernel alone.

Example:
    >>> FAULTS["sum_reversed"].stage, "tail_offset" in FAULTS, "tail_offset" in FUSED_FAULTS
    ('sum', False, True)
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from npu_model.isa.types import FRACTAL
from npu_model.kernel.faults import Effect, FaultTable
from npu_model.kernel.stages import Results
from streamk_jax.exact.api import MatmulCall, make_call, make_fused_call
from streamk_jax.exact.k_split import add_partials, most_partials
from streamk_jax.exact.stages import cast_to

FAULTS, FUSED_FAULTS = FaultTable(make_call), FaultTable(make_fused_call)


def _of_both(
    stage: str, description: str, *, less_precise: bool = False
) -> Callable[[Effect[MatmulCall]], Effect[MatmulCall]]:
    """Lists a fault for both kernels. The fused one calls its output y."""
    fused = FUSED_FAULTS.add("y" if stage == "c" else stage, description, less_precise=less_precise)
    return lambda effect: fused(FAULTS.add(stage, description, less_precise=less_precise)(effect))


def _by_element(call: MatmulCall, by_item: NDArray[Any]) -> NDArray[np.int32]:
    """[..., M, N]: for each element, the sum of `by_item` over its tile's items."""
    plan, items = call.plan, call.plan.table
    by_tile = np.zeros((plan.batches, *plan.grid), np.int32)
    np.add.at(by_tile, (items.batch_index, items.mi, items.ni), by_item)
    rows, cols = np.arange(plan.m) // plan.tiling.base_m, np.arange(plan.n) // plan.tiling.base_n
    return by_tile[:, rows[:, None], cols].reshape(call.shape)


def _counts(call: MatmulCall) -> NDArray[np.int32]:
    """[..., M, N]: how many partials each element has."""
    return _by_element(call, np.ones(call.plan.item_count, np.int32))


def _partial_numbers(call: MatmulCall) -> NDArray[np.int32]:
    """The first index of `partials`, shaped to broadcast with it."""
    return np.arange(most_partials(call.plan), dtype=np.int32).reshape(-1, *[1] * len(call.shape))


def _only_k(call: MatmulCall, start: int, stop: int) -> MatmulCall:
    """The call with zeros in a and b outside a range of k."""

    def masked(x: Array, from_end: int) -> Array:
        k = lax.broadcasted_iota(np.int32, x.shape, x.ndim - from_end)
        return jnp.where((k >= start) & (k < stop), x, 0)

    a = masked(call.a, 2 if call.problem.trans_a else 1)
    return call.replace(a=a, b=masked(call.b, 1 if call.problem.trans_b else 2))


def _without_bias(call: MatmulCall) -> MatmulCall:
    return call.replace(bias=np.zeros(call.bias.shape, call.bias.dtype))


@_of_both("sum", "partials are cast and added in the result's type", less_precise=True)
def sum_in_output_type(call: MatmulCall) -> Results:
    def cast(x: Array) -> Array:
        return cast_to(x, call.problem.result_dtype, call.arithmetic, "cast")

    def add(total: Array, partial: Array) -> tuple[Array, None]:
        return cast(call.arithmetic.add(total, partial)), None

    partials = call.stage("partials")
    narrow = cast(partials)
    total, _ = lax.scan(add, narrow[0], narrow[1:])
    return call.run_with(sum=jnp.where(_counts(call) > 1, total, partials[0]))


@_of_both("sum", "partials are added as they arrive, here the last first")
def sum_reversed(call: MatmulCall) -> Results:
    return call.run_with(sum=add_partials(call.arithmetic, call.stage("partials")[::-1]))


@_of_both(
    "sum", "the core with a tile's last partial waits only for the first, and reads zeros between"
)
def middle_partials_missed(call: MatmulCall) -> Results:
    number = _partial_numbers(call)
    arrived = jnp.where((number == 0) | (number == _counts(call) - 1), call.stage("partials"), 0)
    return call.run_with(sum=add_partials(call.arithmetic, arrived))


@_of_both("sum", "a core whose slice of K is empty repeats the last Mmad")
def empty_slice_runs(call: MatmulCall) -> Results:
    plan = call.plan
    if plan.tiling.scheduler != "stream_k" or not plan.tail_tiles:
        return call.run()
    spare_slices = plan.tiling.cores // plan.tail_tiles - plan.slices
    last_step = (plan.k - 1) // plan.tiling.base_k * plan.tiling.base_k
    repeated = _without_bias(_only_k(call, last_step, plan.k)).replace(given={}).stage("sum")
    right = call.stage("sum")
    wrong = lax.fori_loop(0, spare_slices, lambda _, x: call.arithmetic.add(x, repeated), right)
    return call.run_with(sum=jnp.where(_by_element(call, plan.table.is_sk) > 0, wrong, right))


@_of_both("partials", "K is rounded down to a multiple of 16")
def k_tail_dropped(call: MatmulCall) -> Results:
    return _only_k(call, 0, call.plan.k // FRACTAL * FRACTAL).run()


@_of_both(
    "c", "the tiles fill whole rounds, yet the last round is taken as split and never written"
)
def last_round_lost(call: MatmulCall) -> Results:
    plan, (*_, output) = call.plan, call.stages
    if plan.tiling.scheduler != "stream_k" or plan.tail_tiles or not plan.k:
        return call.run()
    lost = _by_element(call, np.arange(plan.item_count) >= plan.item_count - plan.tiling.cores)
    return call.run_with(**{output: jnp.where(lost > 0, 0, call.stage(output))})


@_of_both("partials", "each slice of K adds the bias")
def bias_in_every_partial(call: MatmulCall) -> Results:
    if not call.problem.bias:
        return call.run()
    partials, number = call.stage("partials"), _partial_numbers(call)
    biased = call.arithmetic.add(partials, call.bias)
    later = (number > 0) & (number < _counts(call))
    return call.run_with(partials=jnp.where(later, biased, partials))


@_of_both("partials", "the bias is added to the sum instead of starting it")
def bias_added_last(call: MatmulCall) -> Results:
    if not call.problem.bias:
        return call.run()
    product = _without_bias(call)
    return product.run_with(sum=call.arithmetic.add(product.stage("sum"), call.bias))


@_of_both("partials", "the bias is never read")
def bias_left_out(call: MatmulCall) -> Results:
    return _without_bias(call).run()


@_of_both(
    "partials", "HF32 is on where it should be off, or the reverse; set hf32 as the kernel ran"
)
def hf32_switched(call: MatmulCall) -> Results:
    return call.replace(problem=dataclasses.replace(call.problem, hf32=not call.problem.hf32)).run()


@_of_both("partials", "a is stored transposed but not declared so, or the reverse; flip trans_a")
def a_transposed(call: MatmulCall) -> Results:
    # The kernel sees only bytes, so this happens even when the matrix is not square.
    return call.replace(a=call.a.mT.reshape(call.a.shape)).run()


@_of_both("partials", "b is stored transposed but not declared so, or the reverse; flip trans_b")
def b_transposed(call: MatmulCall) -> Results:
    return call.replace(b=call.b.mT.reshape(call.b.shape)).run()


@_of_both("partials", "b is stored as NZ and read as rows; convert it to ND, or declare it as NZ")
def b_in_nz(call: MatmulCall) -> Results:
    (*leading, rows, cols), width = call.b.shape, 32 // call.problem.element_bytes
    padded = jnp.pad(call.b, [*[(0, 0)] * len(leading), (0, -rows % FRACTAL), (0, -cols % width)])
    height, strips = padded.shape[-2], padded.shape[-1] // width
    stored = padded.reshape(*leading, height, strips, width).swapaxes(-2, -3)
    flat = stored.reshape(*leading, height * strips * width)
    return call.replace(b=flat[..., : rows * cols].reshape(call.b.shape)).run()


@_of_both("partials", "bfloat16 operands are read as float16; give the kernel their real type")
def input_type_misread(call: MatmulCall) -> Results:
    if call.problem.dtype != "bfloat16":
        return call.run()
    a, b = (lax.bitcast_convert_type(x, np.float16) for x in (call.a, call.b))
    return call.replace(a=a, b=b).run()


@FUSED_FAULTS.add("sum", "each partial is activated, and not their sum")
def activation_on_partials(call: MatmulCall) -> Results:
    each = call.arithmetic.leaky_relu(call.stage("partials"), call.slope)
    wrong, split = add_partials(call.arithmetic, each), _counts(call) > 1
    return call.run_with(activation=jnp.where(split, wrong, call.stage("activation")))


@FUSED_FAULTS.add("cast", "the cast is on the other side of the activation")
def cast_order_swapped(call: MatmulCall) -> Results:
    return call.replace(cast_first=not call.cast_first).run()


@FUSED_FAULTS.add("activation", "a float16 sum meets a slope that is not rounded")
def slope_in_float32(call: MatmulCall) -> Results:
    return call.replace(cast_first=False).run_with(cast=call.stage("cast"))


@FUSED_FAULTS.add(
    "activation",
    "in a short tile the second vector core starts at base_m / 2, so rows are not activated",
)
def tail_offset(call: MatmulCall) -> Results:
    m, full = call.plan.m, call.plan.tiling.base_m
    tile, row = np.divmod(np.arange(m), full)
    half = np.minimum(m - tile * full, full) // 2
    activated = (row < half) | ((row >= full // 2) & (row < full // 2 + half))
    skipped = (_by_element(call, call.plan.table.is_sk) == 0) & ~activated[:, None]
    return call.run_with(
        activation=jnp.where(skipped, call.stage("cast"), call.stage("activation"))
    )
