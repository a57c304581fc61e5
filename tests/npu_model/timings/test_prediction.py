import dataclasses

import pytest

import streamk_jax
from npu_model import Measurement, compare, execute, get_chip, predict, read_table
from npu_model.timings.prediction import errors_of, save_predictions
from streamk_jax.program.build import record
from streamk_jax.program.product import Loads
from tests.datasets import data_path

PUBLISHED = {row.id: row for row in read_table(data_path("timings/published.csv"))}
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
    ],
)
def test_published_pairs_are_ranked_rightly(quicker, slower):
    first, second = predict([PUBLISHED[quicker], PUBLISHED[slower]]).rows
    assert first.time_us < second.time_us
    assert first.row.time_us < second.row.time_us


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
        ({"flaw": "shape is not JSON"}, "shape is not JSON"),
    ],
)
def test_a_row_that_cannot_be_modelled_keeps_its_place_and_says_why(changes, reason):
    bad, good = predict([dataclasses.replace(MATMUL, **changes), MATMUL]).rows
    assert bad.time_us is None
    assert reason in bad.reason
    assert good.range[0] < good.time_us < good.range[1]


def test_ports_and_the_310p_say_what_they_are():
    delta_rule = {"seqs": 1, "t": 64, "hk": 1, "hv": 1, "dk": 64, "dv": 64}
    rows = [MATMUL, PUBLISHED["p072"], Measurement(chip="310P3", op="gdr", shape=delta_rule)]
    caveats = [each.caveat for each in predict(rows).rows]
    assert caveats == ["calibrated", "what-if, calibrated", "uncalibrated"]


def test_a_launch_pays_for_stated_cores_that_get_no_work():
    shape = {"inputs": [[8, 1536], [1536]]}
    few, many = (
        predict([Measurement(op="add", dtype="f16", shape=shape, cores=n)], chip="910B3").rows[0]
        for n in (8, 32)
    )
    idle_us = 24 * get_chip("910B3")["launch_per_core_us"]
    assert many.launch_us - few.launch_us == pytest.approx(idle_us)
    assert many.time_us - few.time_us == pytest.approx(idle_us)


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
    found = predict([row], chip="310P3")
    assert "uncalibrated: the chip's constants come from documents" in str(found)
    assert "V (vector)" in str(found)
    assert "what-if" not in str(found)
    save_predictions(found, tmp_path / "plot.svg")
    assert "mathdefault" not in (tmp_path / "plot.svg").read_text()
