"""A command's default output fits a screen, and starts with the answer."""

import pytest
from rich.cells import cell_len

from npu_model.reports import Section, render, wrapped
from tests.npu_model.cli.screen import assert_fits

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("command", "start"),
    [
        ("estimate gdr --size tokens=64", "Modelled time on the 310P3: "),
        ("estimate matmul-leaky-relu", "Modelled time on the 910B3: "),
        ("estimate gdr --size tokens=64 --variant vector-only,repaired", "Fastest on the 310P3: "),
        ("estimate softmax --size shape=400x12 --template all", "Fastest on the 950PR: "),
        ("check gdr --size tokens=64 --variant missing-flags", "Errors: "),
        ("check gdr --size tokens=16,heads=1 --variant repaired,batched", "Hazards found"),
        ("tune softmax --size shape=2,64 --size axis=1", "Best: "),
        ("chips", "Chips"),
        ("chips 950PR", "Chips"),
        ("--help", "Usage: "),
        pytest.param("tune matmul --size m=16,n=64,k=512", "Best: ", marks=SLOW),
    ],
)
def test_the_answer_comes_first_and_the_rest_fits(run, command, start):
    text = run(command)[1]
    assert text.startswith(start)
    assert_fits(text)
    assert "_cycles" not in text


@pytest.mark.parametrize(
    ("command", "hidden"),
    [
        ("estimate gdr --size tokens=64", "GM->UB"),
        ("check gdr --size tokens=16,heads=1 --variant batched,missing-flags", "In missing-flags:"),
    ],
)
def test_full_prints_the_rest(run, command, hidden):
    assert hidden not in run(command)[1]
    assert hidden in run(command, "--full")[1]


def test_a_long_profile_with_chinese_names_fits(run, tmp_path):
    header = "Op Name,OP Type,Input Shapes,Input Data Types,Task Duration(us)"
    name = "Default/网络/解码器/第一层/注意力/残差相加"
    adds = [f'{name}{n},Add,"{n};{n}",FLOAT16;FLOAT16,{2 + n / 1e3}' for n in range(16, 256, 16)]
    others = [f'其他{n},Other{"ABCDEFGHIJ"[n % 10]},"{n}",FLOAT16,{n}' for n in range(1, 200)]
    (table := tmp_path / "op_summary.csv").write_text("\n".join([header, *adds, *others]), "utf-8")
    for command, start in (("predict", "Modelled 15 of 214 rows."), ("calibrate", "The fitted")):
        text = run(command, table, "--chip", "910B3")[1]
        assert text.startswith(start)
        assert_fits(text)
        assert "launch_us" not in text
    assert run("predict --full --chip 910B3", table)[1].count(name) == len(adds)


def test_tables_stay_aligned_with_chinese_text():
    rows = [("矩阵乘", "1.0", "x"), ("add", "20.0", "x"), ("e\u0301", "300.0", "x")]
    _, *lines = render([Section("Times", ("算子", "耗时", "x"), rows)]).splitlines()
    assert lines[:2] == ["  算子     耗时  x", "  矩阵乘    1.0  x"]
    assert {cell_len(line) for line in lines} == {18}


def test_control_characters_in_a_label_are_shown_as_text():
    table = Section(wrapped("\x1b[2J"), ("row", "us"), [("a\tb\n", "1.0")])
    assert render([table]).splitlines() == [r"\x1b[2J", "  row      us", r"  a\tb\n  1.0"]
