import dataclasses

import pytest

from npu_model import Measurement, predict, read_table
from npu_model.timings.scores import errors_of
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
