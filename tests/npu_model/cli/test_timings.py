import csv
import json

import numpy as np
import pytest

from npu_model import ascendc
from tests.datasets import ROOT

TABLE = """id,chip,cores,op,dtype,shape,time_us
small,910B3,2,add,f16,"{""inputs"":[[64],[64]],""out"":[64]}",4.0
untimed,910B3,,softmax,f32,"{""x"":[8,512]}",
odd,910B3,,conv,f16,{},5
"""


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "times.csv").write_text(TABLE)
    return path


def test_predict_keeps_every_row_and_draws_them(run, run_json, table, tmp_path):
    small, untimed, odd = run_json("predict --plot", tmp_path / "p.png", table)["rows"]
    assert (small["id"], small["measured_us"], untimed["measured_us"]) == ("small", 4.0, None)
    assert untimed["predicted_us"] > small["predicted_us"] > 0
    assert (odd["predicted_us"], "conv" in odd["reason"]) == (None, True)
    assert (tmp_path / "p.png").read_bytes()[1:4] == b"PNG"
    assert "Modelled 2 of 3 rows." in run("predict", table)[1]


def test_a_calibrated_chip_is_saved_and_used(run, run_json, table, tmp_path):
    mine = tmp_path / "mine.toml"
    sizes = (f'{n},910B3,2,add,f16,"{{""inputs"":[[{n}]],""out"":[{n}]}}",4' for n in range(50, 60))
    table.write_text(TABLE + "\n".join([*sizes] * 3))
    found = run_json("calibrate --chip 910B3 --out", mine, table)
    assert (len(found["rows"]), len(found["skipped"])) == (11, 2)
    before, after = (
        run_json("predict", table, *more)["rows"][0] for more in ([], ["--chip", mine])
    )
    assert abs(after["predicted_us"] - 4) < abs(before["predicted_us"] - 4) / 2
    launches = [run_json("estimate matmul --chip", chip)["launch_us"] for chip in ("910B3", mine)]
    assert launches[1] > launches[0]
    assert "of its constants changed" in run("estimate matmul --chip", mine)[1]
    assert "changed" not in run("estimate matmul --chip 910B3")[1]


def test_a_repeated_launch_is_shown_once_and_kept_in_the_json(run, run_json, table):
    small = TABLE.splitlines()[1]
    table.write_text(TABLE + "\n".join(small.replace("4.0", time) for time in ("9", "5")))
    text = run("predict", table)[1]
    (line,) = [line for line in text.splitlines() if "small" in line]
    assert line.split()[:3] == ["small", "add", "3"]
    assert " 5.0 " in line
    assert "Modelled 4 of 5 rows." in text
    assert len(run_json("predict", table)["rows"]) == 5


def test_the_table_is_never_overwritten(refused, table):
    assert "must not be the table" in refused("calibrate --chip 910B3 --out", table, table)
    assert table.read_text() == TABLE


def test_predict_fails_if_it_can_model_no_row(run, table):
    table.write_text("Op Name,OP Type,Task Duration(us)\nN/A,N/A,9.5\n")
    code, text, _ = run("predict --chip 910B3", table)
    assert (code, "profile again" in " ".join(text.split())) == (1, True)


def test_a_tables_encoding_can_be_given(run_json, refused, table):
    table.write_text(TABLE.replace("small", "小"), encoding="gbk")
    assert run_json("predict --encoding gbk", table)["rows"][0]["id"] == "小"
    assert "is not ascii text" in refused("calibrate --chip 910B3 --encoding ascii", table)


def test_a_table_without_chips_needs_one(refused, table):
    table.write_text(TABLE.replace("910B3", ""))
    assert "give --chip" in refused("predict", table)


def test_a_kernel_of_ones_own_runs_only_if_the_command_names_it(run_json, table, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    rows = [f'rmsnorm:KERNEL,"{{""rows"":{n},""width"":4096}}",{n / 20}' for n in (4000, 8000)]
    table.write_text("\n".join(["op,shape,time_us", *rows, 'rmsnorm,"{""height"":1}",1']))
    assert "--kernel" in run_json("predict --chip 910B3", table, code=1)["rows"][0]["reason"]
    own = "--chip 910B3 --kernel rmsnorm:KERNEL"
    first, _, bad = run_json(f"predict {own}", table)["rows"]
    alone = run_json("estimate rmsnorm:KERNEL --chip 910B3 --size rows=4000,width=4096")
    assert first["predicted_us"] == pytest.approx(alone["time_us"])
    assert "must be one of" in bad["reason"]
    fitted = run_json(f"calibrate {own}", table)["rows"]
    assert [row["ratio_after"] for row in fitted] == pytest.approx([1, 1], abs=0.05)

    table.write_text(
        'OP Type,Input Shapes,Input Data Types,Task Duration(us)\nMyNorm,"4000,4096",FLOAT16,200'
    )
    profiled = run_json("predict --chip 910B3 --l2 cold --kernel MyNorm=rmsnorm:KERNEL", table)
    assert profiled["rows"][0]["predicted_us"] == pytest.approx(alone["time_us"])


@pytest.mark.parametrize("command", ["estimate", "tune --template ar_full_load"])
def test_l2_is_warm_or_cold_on_request(run_json, command):
    job = f"{command} softmax --chip 910B3 --size shape=40,4096 --size axis=1 --l2"
    found = [run_json(job, start) for start in ("warm", "cold")]
    warm, cold = (each["candidates"][0] if "candidates" in each else each for each in found)
    assert warm["time_us"] < cold["time_us"]


def test_constants_are_named_only_on_request(run, refused):
    job = "estimate softmax --chip 910B3 --size shape=256,4096 --size axis=1"
    text = run(job, "--l2", "in-model", "--template", "ar_full_load")[1]
    assert "910B3, inside a model:" in text
    assert "_cycles" not in text
    assert "Constants that matter most: " in run(job, "--constants")[1]
    assert "l2 must be one of" in refused(job, "--l2", "hot")


SOURCE = """#include "kernel_operator.h"
struct Tiling { uint32_t rowLength; };
extern "C" __global__ __aicore__ void fetch(GM_ADDR inData, Tiling tiling) {
    AscendC::GlobalTensor<half> rows;
    rows.SetGlobalBuffer((__gm__ half*)inData + AscendC::GetBlockIdx() * tiling.rowLength);
    AscendC::LocalTensor<half> row(AscendC::TPosition::VECIN, 0, tiling.rowLength);
    for (int pass = 0; pass < PASSES; ++pass) {
        AscendC::DataCopy(row, rows, tiling.rowLength);
        AscendC::PipeBarrier<PIPE_MTE2>();
    }
}
"""


@pytest.mark.slow
def test_rows_for_a_source_file(run_json, table, tmp_path):
    (source := tmp_path / "fetch.cpp").write_text(SOURCE)

    def line(length, passes, time_us):
        params = json.dumps({"tiling": {"rowLength": length}, "define": {"PASSES": passes}})
        return ["fetch", 8, "f16", json.dumps({"inData": [8, length]}), params, time_us]

    with table.open("w", newline="") as file:
        header = ["op", "cores", "dtype", "shape", "params", "time_us"]
        csv.writer(file).writerows(
            [header, line(512, 3, 4), line(32768, 3, 7), line(512, "f()", 1)]
        )
    _, row, bad = run_json("predict --chip 910B3 --kernel", source, table)["rows"]
    arguments = {"inData": np.zeros((8, 32768), np.float16), "tiling": {"rowLength": 32768}}
    launch = ascendc.load(source, define={"PASSES": 3}).launch(arguments, 8)
    assert row["predicted_us"] == pytest.approx(launch.estimate.time_us)
    assert "the macro PASSES must be" in bad["reason"]
    fitted = run_json("calibrate --chip 910B3 --kernel", f"fetch={source}:fetch", table)["rows"]
    assert [each["ratio_after"] for each in fitted] == pytest.approx([1, 1], abs=0.1)


@pytest.mark.slow
def test_a_profiles_rows_for_an_operators_folder(run_json, table):
    header = "OP Type,Input Shapes,Input Data Types,Output Shapes,Output Data Types"
    table.write_text(f"{header}\nScaleAdd,4096;4096,FLOAT;FLOAT,4096,FLOAT")
    folder, x = ROOT / "examples/ascendc/scale_add", np.zeros(4096, np.float32)
    found = run_json("predict --chip 910B3 --l2 cold --kernel", f"ScaleAdd={folder}", table)
    launch = ascendc.load(folder).call({"x": x, "bias": +x, "y": ascendc.empty(4096, x.dtype)})
    assert found["rows"][0]["predicted_us"] == pytest.approx(launch.estimate.time_us), found


@pytest.mark.slow
def test_run_takes_the_state_of_l2(run_json, tmp_path):
    (source := tmp_path / "fetch.cpp").write_text(SOURCE)
    np.save(data := tmp_path / "x.npy", np.zeros(4096, np.float16))
    command = "run -D PASSES=3 --arg tiling.rowLength=4096 --arg", f"inData={data}", source, "--l2"
    found = [run_json(*command, start)["launches"][0]["estimate"] for start in ("warm", "cold")]
    assert [each["l2_hit_rate"] for each in found] == pytest.approx([1, 2 / 3])
