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
# Each template and each pair of types, and special values in two of the templates.
QUICK_RUNS = {"c008", "c039", "c071", "c084", "c017", "c093", "c099"}
QUICK_SUMS = {
    "nlast": (7, 100),
    "ara_recompute": (700, 70001),
    "ara_full_load": (197,),
    "ar_recompute": (4104, 50257),
    "ar_full_load": (8193,),
    "ar_small_r": (11,),
}


def run_params():
    return [
        pytest.param(case, id=case["id"], marks=[pytest.mark.slow] * (case["id"] not in QUICK_RUNS))
        for case in recorded("softmax_cases")
    ]


def sum_params():
    return [
        pytest.param(
            case,
            id=f"{case['tree']}-{case['R']}",
            marks=[pytest.mark.slow] * (case["R"] not in QUICK_SUMS[case["tree"]]),
        )
        for case in recorded("sum_cases")
    ]


@pytest.mark.parametrize("case", run_params())
def test_outputs_and_denominators_eager_jitted_and_mapped(case):
    x, y, total = arrays_of(case)
    template = case["template"] if case["forced"] else "auto"
    options = {"template": template, "chip": chip_of(case), "out_dtype": TYPES[case["dtype"]][1]}
    run = functools.partial(softmax, axis=1, **options)
    assert_same_bits(run(x), y)
    assert_same_bits(jax.jit(run)(x), y)
    assert_same_bits(jax.vmap(run)(np.stack([x[::-1], x])), np.stack([y[::-1], y]))
    stages = KERNEL.run_stages(x, 1, **options, names=["sum", "y"])
    assert_same_bits(stages["sum"], total)
    assert_same_bits(stages["y"], y)


def test_the_host_chooses_the_recorded_template():
    for case in recorded("softmax_cases"):
        chosen = default_tiling(Problem(case["shape"], 1, *TYPES[case["dtype"]]), chip_of(case))
        assert (chosen.template != case["template"]) == case["forced"], case


@pytest.mark.parametrize("case", sum_params())
def test_sums_eager_jitted_and_mapped(case):
    pool, sums = (archive("sum_trees.npz")[name] for name in ("pool", "sums"))
    places = case["offset"] + np.arange(case["R"] * case["columns"])
    values = pool.take(places, mode="wrap").reshape(case["R"], -1)
    expected = sums[case["start"] :][: case["columns"]]
    bins = {"bin_size": case["ubFactor"]} if "ubFactor" in case else {}
    tree = functools.partial(TREES[case["tree"]], axis=0, **bins)
    assert_same_bits(tree(values), expected)
    # One program for both, since compiling is what takes the time.
    jitted, mapped = jax.jit(lambda v: (tree(v), jax.vmap(tree, 1)(v)))(values)
    assert_same_bits(jitted, expected)
    assert_same_bits(mapped, expected)
