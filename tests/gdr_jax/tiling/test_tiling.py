"""The host tiling and work split against the vendor's."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gdr_jax import random_inputs
from gdr_jax.definition import Problem
from gdr_jax.tiling.host import default_tiling, tilings
from gdr_jax.tiling.tiles import Tiling, work_split
from npu_model.chips import chip_names, get_chip
from tests.datasets import read_text

VENDOR = json.loads(read_text("gdr/tiling.json"))


@pytest.mark.parametrize("case", VENDOR["tiling"], ids=lambda c: f"{c['Dk']}x{c['Dv']}")
def test_tiling_is_the_vendors(case):
    tiling = default_tiling(Problem((64,), 1, 1, case["Dk"], case["Dv"]), "310P3")
    assert (tiling.align_k, tiling.v_step) == (case["P"], case["W"])
    assert tiling.ub_bytes == case["ub_bytes"]


@pytest.mark.parametrize("case", VENDOR["work_split"], ids=lambda c: str(c["lengths"]))
def test_work_split_is_the_vendors(case):
    problem = Problem(case["lengths"], 1, case["Hv"], case["Dk"], case["Dv"])
    items = work_split(problem, default_tiling(problem, "310P3"))
    assert [item.core for item in items] == case["core_of_item"]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    lengths=st.lists(st.integers(0, 300), max_size=5),
    heads=st.integers(1, 9),
    key_dim=st.integers(1, 256),
    value_dim=st.integers(1, 400),
    chip=st.sampled_from(chip_names()),
)
def test_every_tiling_fits_and_deals_each_item_once(lengths, heads, key_dim, value_dim, chip):
    problem = Problem(lengths, 1, heads, key_dim, value_dim)
    for tiling in tilings(problem, chip):
        assert tiling.ub_bytes <= get_chip(chip).ub_bytes
        items = work_split(problem, tiling)
        tiles = -(-value_dim // tiling.v_step)
        assert len({item[:3] for item in items}) == sum(map(bool, lengths)) * heads * tiles
        assert all(item.core < tiling.cores for item in items)


def test_wide_keys_run_the_96_kernel():
    assert [Tiling(width, 16).key for width in (64, 80, 96, 128, 144)] == [0, 1, 2, 3, 2]


def test_a_key_too_wide_for_ub_names_the_widest_that_fits():
    default_tiling(Problem((1,), 1, 1, 384, 16), "310P3")
    with pytest.raises(ValueError, match=r"key_dim \(Dk\) 385 needs .* at most 384"):
        default_tiling(Problem((1,), 1, 1, 385, 16), "310P3")


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ((64, 1, 1, 8, 8), TypeError, "lengths must list"),
        (((-1,), 1, 1, 8, 8), ValueError, "each of lengths must be at least 0; got -1"),
        (((1.5,), 1, 1, 8, 8), TypeError, "whole number; got 1.5"),
        (((2**31,), 1, 1, 8, 8), ValueError, "the limit is 2147483647"),
        (((1,), 2, 3, 8, 8), ValueError, "multiple of key_heads"),
        (((1,), 1, 1, 0, 8), ValueError, "key_dim must be at least 1"),
        (((1,), 1, 1, 8, 8, "no"), TypeError, "has_g must be True or False; got 'no'"),
    ],
)
def test_bad_problems_are_refused(sizes, error, message):
    with pytest.raises(error, match=message):
        Problem(*sizes)


@pytest.mark.parametrize("function", [default_tiling, random_inputs])
def test_sizes_in_place_of_a_problem_are_refused(function):
    with pytest.raises(TypeError, match=r"problem must be a gdr_jax\.Problem; got tuple"):
        function((64, 1, 1, 8, 8))
