"""The `Kernel` record: stages, faults, cases and inputs from files."""

import ml_dtypes
import numpy as np
import pytest

from npu_model import FLOAT64, intermediates
from npu_model.compare.metrics import differing_values, nrmse
from softmax_jax import KERNEL, default_tiling, softmax
from tests.datasets import load_arrays
from tests.softmax_jax import oracle
from tests.softmax_jax.oracle import assert_same_bits, logits

INPUTS = KERNEL.cases["folded_bins"]()


def test_the_stages():
    stages, x = intermediates(KERNEL, INPUTS), INPUTS["x"].astype(np.float32)
    assert list(stages) == ["max", "exponentials", "bin_sums", "sum", "y"]
    assert_same_bits(stages["max"], x.max(axis=1))
    e = oracle.exp(x - x.max(axis=1, keepdims=True))
    assert_same_bits(stages["exponentials"], e)
    rows = e.swapaxes(0, 1)
    # Main bin 1 takes the short last bin, and main bin 2 has no partner.
    second = oracle.cached_sum(np.concatenate([rows[128:256], rows[640:]]))
    assert_same_bits(stages["bin_sums"][:, 1], second)
    assert_same_bits(stages["bin_sums"][:, 2], oracle.cached_sum(rows[256:384]))
    assert_same_bits(stages["sum"], oracle.cached_sum(rows))
    assert_same_bits(stages["y"], softmax(**INPUTS))


def test_later_stages_read_a_given_one():
    right = intermediates(KERNEL, INPUTS)
    given = {"bin_sums": 2 * right["bin_sums"]}
    stages = intermediates(KERNEL, INPUTS, given=given)
    assert_same_bits(stages["exponentials"], right["exponentials"])
    assert_same_bits(stages["bin_sums"], given["bin_sums"])
    assert_same_bits(stages["sum"], 2 * right["sum"])
    recomputed = KERNEL.run_stages(**INPUTS, given=given, recomputed=True)
    assert_same_bits(recomputed["bin_sums"], right["bin_sums"])
    assert_same_bits(recomputed["sum"], 2 * right["sum"])


def test_a_given_stage_may_keep_the_axes_of_x():
    x, e = np.zeros((2, 3, 4), np.float32), np.ones((2, 3, 4), np.float32)
    for total in (np.full((2, 3), 8.0), np.full((2, 3, 1), 8.0), np.full((6, 1), 8.0)):
        y = KERNEL.run_stages(x, given={"exponentials": 2 * e, "sum": total}, names="y")["y"]
        assert (y == 0.25).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ["mean"]}, "each of names must be one of max, "),
        ({"given": {"mean": 0.0}}, "each key of given"),
        ({"given": {"sum": np.ones((40, 2))}}, r"\[A1, A0\] = \(2, 40\); got \(40, 2\)"),
        ({"fault": "typo"}, "fault must be one of"),
    ],
)
def test_bad_stage_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        KERNEL.run_stages(**INPUTS, **options)


def with_columns(*columns):
    """`INPUTS` with its first columns replaced."""
    x = INPUTS["x"].copy()
    for index, column in enumerate(columns):
        x[:, :, index] = column
    return INPUTS | {"x": x}


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNEL.faults)
def test_a_fault_first_shows_in_its_stage_and_reaches_y(name):
    rows = np.arange(700)
    inputs = with_columns(-200, 200, np.where(rows < 200, -np.inf, 0), -np.inf)
    if name == "times_reciprocal":  # its one ulp of fp32 seldom survives a cast
        inputs = {"x": logits((8, 4))}
    fault, right = KERNEL.faults[name], intermediates(KERNEL, inputs)
    wrong = KERNEL.run_stages(**inputs, fault=fault)
    spoiled = [stage for stage in right if differing_values(wrong[stage], right[stage])]
    assert (spoiled[0], spoiled[-1]) == (fault.stage, "y")
    assert_same_bits(fault.outputs(inputs)["y"], wrong["y"])


@pytest.mark.slow
def test_faults_that_nothing_triggers_give_the_right_output():
    inputs = {"x": np.zeros((3, 8), np.float32), "axis": 1}
    for name, fault in KERNEL.faults.items():
        assert (fault.outputs(inputs)["y"] == 1 / 8).all(), name


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("max_starts_at_zero", np.full(700, -200), np.nan),
        ("infinity_hidden", np.full(700, -np.inf), 1 / 700),
        ("last_bin_dropped", np.zeros(700), 1 / 640),
        ("fold_bins_dropped", np.zeros(700), 1 / 512),
        ("wrong_cache_slot", np.zeros(700), 1 / (256 + 188)),
        ("padding_counted", np.zeros(700), 1 / 768),
        ("last_bin_dropped", np.zeros(4096), 1 / 3968),
        ("sum_in_16_bits", np.zeros(4096), 1 / 2048),
        ("sum_stored_in_16_bits", np.zeros(70000), 0),
    ],
)
def test_what_a_fault_gives(name, column, expected):
    x = np.broadcast_to(
        np.float16(column)[:, None], (2, len(column), 40 if len(column) == 700 else 2)
    )
    y = KERNEL.faults[name].outputs({"x": x, "axis": 1})["y"]
    assert_same_bits(y, np.full(x.shape, expected, np.float16))


def test_calling_slips():
    x = logits((4, 6), ml_dtypes.bfloat16)
    wrong = {name: fault.outputs for name, fault in KERNEL.faults.items()}
    assert_same_bits(wrong["last_axis"]({"x": x, "axis": 0})["y"], softmax(x))
    misread = np.asarray(softmax(x.view(np.float16), 0)).view(x.dtype)
    assert_same_bits(wrong["other_16_bit_type"]({"x": x, "axis": 0})["y"], misread)


@pytest.mark.slow
def test_every_fault_runs_in_the_online_template_and_in_float64():
    inputs = {"x": logits((200, 2), np.float16), "axis": 0}
    online = default_tiling(KERNEL.problem_of(inputs), template="ara_online")
    for fault in KERNEL.faults.values():
        assert fault.outputs(inputs, tiling=online)["y"].dtype == np.float16
        assert fault.outputs(inputs, arithmetic=FLOAT64)["y"].dtype == np.float64


def test_the_cases_take_every_template_of_the_vendors():
    chosen = {default_tiling(KERNEL.problem_of(case())).key for case in KERNEL.cases.values()}
    assert chosen == {500, 1000, 2000, 10000, 20000}


def test_the_definition():
    x, where = np.log([[1, 3, 100], [1, 1, 1]]), np.array([[True, True, False], [False] * 3])
    np.testing.assert_allclose(KERNEL.definition(x=x, where=where), [[0.25, 0.75, 0], [0, 0, 0]])


@pytest.mark.slow
def test_a_trained_models_logits():
    inputs, notes = KERNEL.complete_inputs(load_arrays("real/softmax.npz"))
    assert KERNEL.problem_of(inputs).sizes == (1, 50257, 16)
    assert notes == ["No axis: taking axis 1 of the 3-D x, as in [A1, R, A0]."]
    y = KERNEL.reference(**inputs)
    assert_same_bits(y[0], oracle.softmax_with(lambda _, e: oracle.cached_sum(e), inputs["x"][0]))
    assert nrmse(y, KERNEL.definition(**inputs)) < 2**-11


def test_inputs_as_a_file_holds_them():
    arrays = {"x": np.zeros((2, 2)), "where": np.array([True, False]), "y": np.zeros(1)}
    inputs, notes = KERNEL.complete_inputs(arrays)
    assert_same_bits(inputs.pop("x"), np.float32([[0, -np.inf]] * 2))
    assert inputs == {"axis": -1}
    causes = ("last axis", "float32", "-inf", "ignored: y")
    assert all(cause in note for cause, note in zip(causes, notes, strict=True))
    x = np.zeros((2, 2, 2), np.float16)
    inputs, notes = KERNEL.complete_inputs({"x": x, "axis": [0], "out_dtype": np.array("float32")})
    assert (inputs["axis"], inputs["out_dtype"], notes) == (0, "float32", [])
    inputs, _ = KERNEL.complete_inputs({"x": x.astype(">f2"), "batch_invariant": np.int8(1)})
    assert (inputs["x"].dtype, inputs["batch_invariant"]) == (np.float16, True)


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ({"logits": np.zeros(2)}, ValueError, "lack x; they hold logits"),
        ({"x": np.zeros(2, np.uint16)}, TypeError, "of uint16"),
        ({"x": np.zeros(2), "axis": np.arange(2)}, ValueError, "axis must be a single value"),
    ],
)
def test_a_bad_file(arrays, error, message):
    with pytest.raises(error, match=message):
        KERNEL.complete_inputs(arrays)
