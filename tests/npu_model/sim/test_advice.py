"""Kernels with one known fault each, and what their estimates say of them."""

import pytest

import streamk_jax
from npu_model import estimate, get_chip
from npu_model.tile import Builder

CHIP = get_chip("910B3")


def scaling(*, tile=8192, depth=2, exps=0, by_scalars=False, shares=(2**21,) * 40):
    """Core i takes `shares[i]` values through UB."""
    b = Builder(CHIP)
    x, y = b.input("x", sum(shares), "float32"), b.output("y", sum(shares), "float32")
    loads = b.queue("loads", tile, "float32", producer="MTE2", consumer="V", depth=2)
    stores = b.queue("stores", tile, "float32", producer="V", consumer="MTE3", depth=2)

    def run(count, *, first):
        for at, size in b.pieces(count, tile):
            b.data_copy(values := loads.alloc_tensor(), x[first + at], size)
            loads.en_que(values)
            b.muls(result := stores.alloc_tensor(), loads.de_que(), 2.0, size)
            for _ in b.repeat(exps):
                b.exp(result, result, size)
            for index in b.repeat(size * by_scalars):
                b.set_value(result, index, b.get_value(values, index))
            loads.free_tensor(values)
            stores.en_que(result)
            b.data_copy(y[first + at], stores.de_que(), size)
            stores.free_tensor(result)
            if depth == 1:
                b.pipe_barrier("ALL")

    for core, share in enumerate(shares):
        with b.vector_core(core):
            b.call(run, share, first=sum(shares[:core]))
    return estimate(b.finish())


@pytest.mark.parametrize(
    ("fault", "limits"),
    [
        ({}, ["bandwidth"]),
        ({"shares": (64,)}, ["launch"]),
        ({"tile": 64, "shares": (2**16,) * 40}, ["small copies"]),
        ({"depth": 1, "exps": 8}, ["missing double buffer"]),
        ({"exps": 40}, ["vector"]),
        ({"by_scalars": True}, ["scalar issue"]),
        ({"exps": 40, "shares": (2**22, *(2**20,) * 39)}, ["uneven cores", "vector"]),
        ({"shares": (2**21,) * 4}, ["idle cores", "bandwidth"]),
    ],
)
def test_the_limit_is_named(fault, limits):
    result = scaling(**fault)
    assert [each.limit for each in result.advice][: len(limits)] == limits
    assert len(result.advice) == len(limits) or "tile" in fault
    assert f"- {limits[0]}. " in str(result).lower()


def test_bandwidth_and_cube_use_are_the_work_over_the_time():
    copy = scaling()
    assert copy.bandwidth_gb_per_s == pytest.approx(8 * 40 * 2**21 / copy.time_us / 1e3)
    assert copy.cube_use == 0
    problem = streamk_jax.Problem(2560, 2048, 2048, "float16")
    product = estimate(streamk_jax.build_program(problem, chip=CHIP))
    at_peak_us = 2560 * 2048 * 2048 / (4096 * 20 * 1800)
    assert product.cube_use == pytest.approx(at_peak_us / product.time_us)
    assert f"Cube use: {product.cube_use:.0%} of peak" in str(product)
    assert "missing double buffer" not in str(product)


@pytest.mark.parametrize(("tile", "short_rows"), [(32, True), (248, False)])
def test_small_copies_are_told_to_lengthen_their_rows_only_if_those_are_short(tile, short_rows):
    text = " ".join(str(scaling(tile=tile, shares=(tile * 256,) * 40)).split())
    assert "The average copy moves" in text
    assert ("in rows of at least 512 bytes" in text) == short_rows
