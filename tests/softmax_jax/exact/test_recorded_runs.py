"""The vendor's kernels' results, bit for bit."""

import functools

import jax
import numpy as np
import pytest

from softmax_jax import KERNEL, Problem, default_tiling, softmax, trees
from tests.softmax_jax.oracle import assert_same_bits
from tests.softmax_jax.recorded import TYPES, archive, arrays_of, chip_of, recorded

TREES = {
    "nlast": trees.nlast_reduce_sum,
    "ara_recompute": trees.bin_fold_sum,
    "ara_full_load": trees.ara_full_load_sum,
    "ar_recompute": trees.ar_recompute_sum,
    "ar_full_load": trees.ar_full_load_sum,
    "ar_small_r": trees.ar_small_r_sum,
}
# Each template and each pair of types, special values, and each tree.
QUICK = {
    *("c008", "c039", "c071", "c084", "c017", "c093"),
    *("nlast-100", "ara_recompute-700", "ara_full_load-197"),
    *("ar_recompute-4104", "ar_full_load-8193", "ar_small_r-11"),
}
IN_EVERY_MODE = {"c008", "ara_recompute-700"}
MODES = {
    "eager": lambda function, x: function(x),
    "jit": lambda function, x: jax.jit(function)(x),
    "vmap": lambda function, x: jax.vmap(function)(np.stack([x[::-1], x]))[1],
}


def in_turns(cases, name_of):
    """Compiling is what takes the time, so most cases get one mode each."""
    return [
        pytest.param(case, run, id=f"{name}-{mode}", marks=[pytest.mark.slow] * (name not in QUICK))
        for number, (case, name) in enumerate((case, name_of(case)) for case in recorded(cases))
        for turn, (mode, run) in enumerate(MODES.items())
        if name in IN_EVERY_MODE or turn == number % len(MODES)
    ]


def assert_as_recorded(case, run, x, y, total):
    template = case["template"] if case["forced"] else "auto"
    options = {"template": template, "chip": chip_of(case), "out_dtype": TYPES[case["dtype"]][1]}
    assert_same_bits(run(lambda x: softmax(x, 1, **options), x), y)
    assert_same_bits(KERNEL.run_stages(x, 1, **options, names=["sum"])["sum"], total)


@pytest.mark.parametrize(("case", "run"), in_turns("softmax_cases", "{id}".format_map))
def test_outputs_and_denominators(case, run):
    assert_as_recorded(case, run, *arrays_of(case))


@pytest.mark.slow
def test_the_larger_cases_of_the_full_data_set():
    larger = [x for x in recorded("softmax_cases", True) if x not in recorded("softmax_cases")]
    assert len(larger) == 17
    for case in larger:
        assert_as_recorded(case, MODES["jit"], *arrays_of(case, full=True))


def test_the_host_chooses_the_recorded_template():
    for case in recorded("softmax_cases"):
        chosen = default_tiling(Problem(case["shape"], 1, *TYPES[case["dtype"]]), chip_of(case))
        assert (chosen.template != case["template"]) == case["forced"], case


@pytest.mark.parametrize(("case", "run"), in_turns("sum_cases", "{tree}-{R}".format_map))
def test_sums(case, run):
    pool, sums = (archive("sum_trees.npz")[name] for name in ("pool", "sums"))
    places = case["offset"] + np.arange(case["R"] * case["columns"])
    values = pool.take(places, mode="wrap").reshape(case["R"], -1)
    expected = sums[case["start"] :][: case["columns"]]
    bins = {"bin_size": case["ubFactor"]} if "ubFactor" in case else {}
    tree = functools.partial(TREES[case["tree"]], axis=0, **bins)
    assert_same_bits(run(tree, values), expected)
