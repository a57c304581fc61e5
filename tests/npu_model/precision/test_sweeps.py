"""Sweeps, their plots, and how reports look in a notebook."""

import dataclasses
import html.parser

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import gdr_jax
import softmax_jax
import streamk_jax
from npu_model import ErrorBudget, Rounding, change_sites, estimate, get_chip, intermediates, sweep
from npu_model.compare.metrics import nrmse
from npu_model.precision.plots import plot_budget, plot_sweep
from streamk_jax import KERNEL
from streamk_jax.diagnosis.cases import random_inputs

PROBLEM = streamk_jax.Problem(16, 16, 64, "float16")
BUDGET = ErrorBudget(
    output="y",
    nrmse=5.0,
    site_nrmse={"<b>$a_$": 4.0, "b": 3.0},
    formats={"<b>$a_$": "", "b": ""},
    method="forward",
    casts_only=False,
)


def inputs(seed=0):
    return random_inputs(PROBLEM, seed=seed)


def test_pandas_takes_one_row_for_each_point():
    chopped = Rounding("bfloat16", mode="towards_zero")
    frame = pd.DataFrame(sweep(KERNEL, inputs, {"site.cast": [None, chopped], "seed": range(2)}))
    assert list(frame) == ["site.cast", "seed", "stage", "nrmse"]
    assert list(frame["site.cast"]) == ["default"] * 2 + ["bfloat16 towards_zero"] * 2
    c = streamk_jax.matmul(**inputs(1), arithmetic=change_sites({"cast": chopped}))
    assert frame["nrmse"].iloc[-1] == nrmse(c, KERNEL.definition(**inputs(1)))
    assert frame["nrmse"].iloc[-1] > 10 * frame["nrmse"].iloc[1]


def test_time_is_given_only_where_a_program_does_the_same():
    over = {"tiling.base_k": [16], "sites": {"as is": {}, "coarse": {"cast": "bf16"}}}
    plain, coarse = sweep(KERNEL, inputs(), over, chip="950PR")
    tiling = streamk_jax.default_tiling(PROBLEM, get_chip("950PR"))
    tiling = type(tiling)(**vars(tiling) | {"base_k": 16})
    program = streamk_jax.build_program(PROBLEM, chip="950PR", tiling=tiling)
    assert (plain["time_us"], coarse["time_us"]) == (estimate(program).time_us, None)


def test_stages_and_the_fields_of_the_arithmetic():
    table = sweep(KERNEL, inputs(), {"arithmetic.narrowing": ["ieee", "none"]}, stages=True)
    errors = pd.DataFrame(table).pivot(
        index="stage", columns="arithmetic.narrowing", values="nrmse"
    )
    assert set(errors.index) == set(KERNEL.stages)
    assert errors["ieee"]["sum"] == errors["none"]["c"] < 1e-6 < 1e-4 < errors["ieee"]["c"]


def test_a_keyword_of_the_reference_alone():
    logits = {"x": np.random.default_rng(0).standard_normal((64, 8), np.float32)}
    templates = ["ar_small_r", "ar_full_load"]
    table = sweep(softmax_jax.KERNEL, logits, {"reference.template": templates}, chip="950PR")
    truth = softmax_jax.KERNEL.definition(**logits)
    errors = [nrmse(softmax_jax.softmax(**logits, template=name), truth) for name in templates]
    assert [(row["nrmse"], row["time_us"]) for row in table] == [(x, None) for x in errors]
    assert errors[0] != errors[1]


@pytest.mark.slow
def test_a_field_of_the_variant():
    case = gdr_jax.KERNEL.cases["full_chunks"]
    split, whole = sweep(gdr_jax.KERNEL, case, {"variant.split": [True, False]})
    assert whole["nrmse"] > 1.1 * split["nrmse"]
    variant, given = gdr_jax.Variant(split=False), case()
    out = intermediates(gdr_jax.KERNEL, given, names=["out", "final_state"], variant=variant)["out"]
    assert nrmse(out, gdr_jax.KERNEL.definition(**given)[0]) == whole["nrmse"]


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"site.c": ["bf16"]}, "no rounding site is called 'c'"),
        ({"variant.split": [True]}, "no variant record"),
        ({"tiling.k": [1]}, "a field of tiling must be one of"),
        ({"chip.cores": [1]}, "prefix must be one of"),
        ({"site.cast": "bf16"}, "must list values"),
        ({"length": [1]}, "inputs function cannot take .* 'length'"),
        ({"seed": []}, "at least one value"),
        ({"nrmse": [1]}, "needs a name other than"),
        ({"seed": range(10**12)}, "at most 100,000 points"),
    ],
)
def test_bad_axes_are_named(over, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(KERNEL, inputs, over)


def test_an_axis_of_a_dict_of_inputs_must_be_an_input():
    with pytest.raises(ValueError, match=r"'cast' is none of matmul's arguments .* needs 'site.'"):
        sweep(KERNEL, inputs(), {"cast": ["bf16"]})
    assert len(sweep(KERNEL, inputs(), {"out_dtype": ["float16"]})) == 1


def test_stages_need_not_include_the_outputs():
    def run_stages(**arguments):
        return KERNEL.run_stages(**arguments | {"names": ["sum"]})

    kernel = dataclasses.replace(KERNEL, run_stages=run_stages)
    assert [row["stage"] for row in sweep(kernel, inputs, {}, stages=True)] == ["sum", "c"]


def test_a_sweep_is_drawn_as_medians_and_counts_what_is_left_out():
    errors = {1: [1e-4, 3e-4, 9e-4], 100: [0.1, np.nan]}
    rows = [{"k": k, "kind": "a", "nrmse": x} for k, xs in errors.items() for x in xs]
    for table in (rows, pd.DataFrame(rows)):
        ax = plot_sweep(table, "k", by="kind", ax=Figure().subplots())
        assert ax.lines[0].get_xydata().tolist() == [[1, 3e-4], [100, 0.1]]
        assert (ax.get_xlabel(), ax.get_xscale(), ax.get_yscale()) == ("k", "log", "log")
        assert ax.get_legend().get_texts()[0].get_text() == "a (1 not finite)"
    with pytest.raises(ValueError, match="x must be one of k, kind, nrmse"):
        plot_sweep(rows, "K")
    with pytest.raises(ValueError, match="several stages"):
        plot_sweep([row | {"stage": n} for n, row in enumerate(rows)], "k")


def test_a_plot_says_which_axes_it_pools():
    rows = [
        {"k": 1, "type": t, "seed": s, "nrmse": s + len(t)} for t in ("a", "bb") for s in (0, 1)
    ]
    for by, pooled in ((None, "type, seed"), ("type", "seed")):
        ax = plot_sweep(rows, "k", by=by, ax=Figure().subplots())
        assert ax.get_xlabel() == f"k\n(median and range over {pooled})"
    assert plot_sweep(rows, "seed", by="type", ax=Figure().subplots()).get_xlabel() == "seed"


def test_a_budget_is_drawn_with_its_names_as_text():
    ax = plot_budget(BUDGET, ax=Figure().subplots())
    assert [bar.get_width() for bar in ax.patches] == [0.64, 0.36]
    ax.figure.draw_without_rendering()


def test_a_users_text_stays_text_in_html():
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(BUDGET._repr_html_())
    assert tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert {"<b>$a_$", "64.0%"} <= set(texts)
