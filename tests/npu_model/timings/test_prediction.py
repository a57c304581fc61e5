import dataclasses

import numpy as np
import pytest

import streamk_jax
from npu_model import Measurement, compare, execute, get_chip, predict, read_table
from npu_model.reports import render
from npu_model.timings.prediction import save_predictions
from npu_model.timings.prediction_report import errors_of
from streamk_jax.program.build import record
from streamk_jax.program.product import Loads
from streamk_jax.program.timed import program_for
from tests.datasets import data_path

PUBLISHED = {
    row.id: row
    for name in ("published", "profiles")
    for row in read_table(data_path(f"timings/{name}.csv"))
}
MATMUL = Measurement(chip="910B3", op="matmul", dtype="f16", shape={"m": 64, "k": 64, "n": 64})


@pytest.mark.parametrize(
    ("quicker", "slower"),
    [
        ("p213", "p214"),  # Stream-K
        ("p208", "p207"),  # a split last round
        ("p204", "p203"),
        ("p190", "p189"),  # a tile that fits one round
        ("p198", "p197"),  # a swizzle that balances tall and short tiles
        ("p192", "p191"),
        ("p196", "p195"),
        ("p188", "p187"),  # cores that start at different k
        ("p125", "p124"),  # L1 double buffered
        ("p149", "p148"),  # reads that bypass L2
        ("p173", "p171"),  # slices that fit L2
        ("q021", "q022"),  # unaligned rows of A that are loaded once
    ],
)
def test_published_pairs_are_ranked_rightly(quicker, slower):
    first, second = predict([PUBLISHED[quicker], PUBLISHED[slower]]).rows
    assert first.time_us < second.time_us
    assert first.row.time_us < second.row.time_us


@pytest.mark.parametrize(
    "name",
    [
        "q045",  # rows of 59 values on the 310P
        "q009",  # m = 1
        "q022",  # unaligned K
        "q019",  # the smallest matmul
        "q150",  # a user's kernel in a loop
        "q027",  # the 310P's launch
        "q061",  # a softmax on its 15 cores
        "p104",  # one on A2
    ],
)
def test_kinds_of_kernel_that_are_easily_misjudged_are_within_a_third(name):
    assert predict([PUBLISHED[name]]).rows[0].ratio == pytest.approx(1, abs=1 / 3)


@pytest.mark.parametrize("chip", ["910B3", "310P3"])
@pytest.mark.parametrize(
    "shape", [(1, 896, 151936), (1000, 1176, 1280), (100, 70000, 64), (50000, 3, 100)]
)
def test_the_library_matmul_is_competent_at_awkward_sizes(chip, shape):
    row = dataclasses.replace(
        MATMUL, chip=chip, shape=dict(zip("mkn", shape, strict=True)), params={"b_layout": "nk"}
    )
    (found,), (m, k, n), chip = predict([row]).rows, shape, get_chip(chip)
    cube_us = m * k * n / (4096 * chip.cube_cores * chip.clock_mhz)
    memory_us = 2 * (m * k + k * n + m * n) / chip["memory_gb_per_s"] / 1e3
    assert found.time_us - found.launch_us < 4 * max(cube_us, memory_us)


def test_the_resident_panel_kernel_gives_the_product():
    params = {"l1_mnk": [32, 16, 32], "l0_k": 16, "split_k": "in core"}
    row = dataclasses.replace(MATMUL, cores=2, shape={"m": 70, "k": 80, "n": 40}, params=params)
    program, rng = program_for(row, get_chip("910B3")), np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, shape).astype(np.float16) for shape in ((70, 80), (80, 40)))
    sums = execute(program, {"a": a.ravel(), "b": b.ravel()})["sums"]
    np.testing.assert_array_equal(sums.reshape(70, 40), a @ b)


def test_pipe_times_are_those_of_a_mean_core():
    for each in predict([PUBLISHED[name] for name in ("p122", "p129", "p145", "p150")]).rows:
        pipe = "M" if each.row.op == "matmul" else "V"
        assert each.pipes_us[pipe] == pytest.approx(each.row.pipes_us[pipe], rel=0.15)


@pytest.mark.slow
def test_the_whole_table():
    rows = predict(PUBLISHED.values()).rows
    assert {each.row.op for each in rows if each.time_us is None} == {"gdr", "gdr_stage"}
    described = [each.ratio for each in rows if each.row.source.startswith("asc-")]
    assert errors_of(described)[0] < 0.10


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"op": "conv"}, "no program for 'conv'"),
        ({"chip": ""}, "names no chip"),
        ({"chip": "../secret.toml"}, "must be a name"),
        ({"chip": "H100"}, "unknown chip"),
        ({"dtype": "int8"}, "the type must be one of"),
        ({"chip": "310P3", "dtype": "bf16"}, "310P3 lacks"),
        ({"shape": {"m": 2**20, "k": 64, "n": 2**20}}, "tiles"),
        ({"params": {"base_mnk": [512, 512, 64]}}, "bytes of L0C"),
        ({"params": {"base_mnk": "big"}}, "must list"),
        ({"params": {"base_mnk": []}}, "must list"),
        ({"params": {"l1_mnk": [16, 16, 64], "swizzle": 3}}, "must list"),
        ({"params": {"core_mn": [1, 1]}, "shape": {"m": 9999, "k": 9, "n": 9999}}, "core_mn"),
        ({"op": "gdr", "shape": {"chunk": 128}}, "chunks of 128"),
        ({"op": "add", "shape": {"inputs": [[3], [4]]}}, "broadcast"),
        ({"l2": "tepid"}, "l2 must be one of"),
        ({"params": {"b_layout": "zz"}}, "b_layout must be one of"),
        ({"params": {"split_k": "across cores"}}, "only 'in core'"),
        ({"flaw": "shape is not JSON"}, "shape is not JSON"),
    ],
)
def test_a_row_that_cannot_be_modelled_keeps_its_place_and_says_why(changes, reason):
    bad, good = predict([dataclasses.replace(MATMUL, **changes), MATMUL]).rows
    assert bad.time_us is None
    assert reason in bad.reason
    assert good.range[0] < good.time_us < good.range[1]


def test_only_a_figure_whose_chip_and_kind_were_timed_is_called_calibrated():
    sizes = {"seqs": 1, "t": 64, "hk": 8, "hv": 8, "dk": 64, "dv": 64}
    rows = [MATMUL, PUBLISHED["p072"], PUBLISHED["q027"]]
    rows += [dataclasses.replace(MATMUL, chip="Ascend910_9392")]
    found = predict([*rows, Measurement(chip="310P3", op="gdr", shape=sizes)])
    caveats = [each.caveat for each in found.rows]
    assert caveats == ["calibrated", "what-if, calibrated", "calibrated", *["uncalibrated"] * 2]
    assert "910_9392 (modelled as the A3" in str(found)
    # The vendor's test gives 1,242 us for this delta rule.
    assert found.rows[-1].time_us < 1242 / 3 < 1242 < found.rows[-1].range[1]


def test_a_launch_pays_for_stated_cores_and_only_a_library_operator_for_its_code():
    def launch_us(cores, **fields):
        row = Measurement(op="add", dtype="f16", shape={"inputs": [[64]]}, cores=cores, **fields)
        return predict([row], chip="910B3").rows[0].launch_us

    chip, own = get_chip("910B3"), {"tile_elems": 128}
    assert launch_us(32) - launch_us(8) == pytest.approx(24 * chip["launch_per_core_us"])
    assert launch_us(32, l2="in_model", params=own) == launch_us(32, l2="warm") == launch_us(32)
    extra_us = launch_us(32, l2="in_model") - launch_us(32)
    assert extra_us == pytest.approx(32 * chip["library_per_core_us"])


def test_a_row_can_say_that_its_matmul_loads_ahead():
    shape, params = {"m": 128, "k": 4096, "n": 256}, {"core_mn": [128, 256]}
    rows = [
        dataclasses.replace(MATMUL, shape=shape, params=params | {"fetch_ahead": x}) for x in (0, 1)
    ]
    calls = [[x.call for x in program_for(row, get_chip("910B3")).listing()] for row in rows]
    assert [each[: each.index("mmad")].count("data_copy_nd2nz") for each in calls] == [2, 4]


def test_the_report_gives_the_share_of_the_time_that_was_modelled():
    changes = ({"time_us": 30}, {"op": "conv", "time_us": 70}, {})
    found = predict([dataclasses.replace(MATMUL, **each) for each in changes])
    assert found.to_dict()["modelled_share"] == pytest.approx(0.3)
    assert found.to_dict()["unmodelled_us"] == {"conv": 70}
    assert "They take 30.0% of the measured time" in str(found)
    assert predict([MATMUL]).modelled_share is None


def test_fetching_ahead_does_the_same_work_and_gives_the_same_bits():
    problem = streamk_jax.Problem(32, 48, 200, "float16")
    tiling = streamk_jax.Tiling(1, 32, 48, 16, 200, 64, scheduler="data_parallel")
    chip, plan = get_chip("910B3"), streamk_jax.schedule(32, 48, 200, tiling=tiling)
    in_turn, ahead = (
        record(problem, chip, plan, loads=Loads(fetch_ahead=x)) for x in (False, True)
    )
    assert ahead.counts() == in_turn.counts()

    def loads_before_the_first_mmad(program):
        calls = [each.call for each in program.listing()]
        return calls[: calls.index("mmad")].count("data_copy_nd2nz")

    assert [loads_before_the_first_mmad(program) for program in (in_turn, ahead)] == [2, 4]
    inputs = streamk_jax.random_inputs(problem)
    compare.assert_bit_equal(execute(ahead, inputs)["c"], execute(in_turn, inputs)["c"])


def test_the_report_explains_its_words_and_the_plot_labels_its_axes_in_plain_text(tmp_path):
    row = Measurement(
        op="add", dtype="f16", shape={"inputs": [[64]]}, time_us=90, pipes_us={"V": 1}
    )
    found = predict([row], chip="310P1")
    assert "* uncalibrated: no such kernel was timed" in str(found)
    assert "V (vector)" in render(found.sections(full=True))
    assert "what-if" not in str(found)
    save_predictions(found, tmp_path / "plot.svg")
    assert "mathdefault" not in (tmp_path / "plot.svg").read_text()
