import json
import sys

import numpy as np
import pytest

from npu_model.cli import job
from tests.datasets import ROOT, data_path
from tests.npu_model.cli.screen import assert_fits


def test_the_main_command_reports_error_time_pipes_and_buffers(run, run_json):
    code, text, _ = run("replay gdr")
    assert code == 0
    for part in ("by output", "by stage", "uncalibrated", "Limiting pipe: S", "MTE2", "241.8 KiB"):
        assert part in text
    assert text.startswith("Error against float64")
    assert_fits(text)
    data = run_json("replay gdr")
    assert 2e-4 < data["nrmse"] == data["output_nrmse"]["out"] < 5e-4
    assert data["stage_nrmse"]["T"] < 1e-5 < data["stage_nrmse"]["Kc"]
    assert data["time_us"] == data["estimate"]["time_us"] > 0
    assert data["problem"]["lengths"][0] % 64


@pytest.mark.slow
def test_a_trained_models_activations(run_json):
    data = run_json("replay gdr --chip 310P3 --inputs", data_path("real/gdr.npz"))
    assert 2e-4 < data["nrmse"] < 1e-3
    assert any("zeros" in note for note in data["notes"])


@pytest.mark.slow
def test_execute_takes_the_error_from_the_program(run_json):
    right = run_json("replay gdr --execute")
    assert right["differing_from_reference"] == {"out": 0, "final_state": 0}
    assert right["nrmse"] == run_json("replay gdr")["nrmse"]
    wrong = run_json("replay gdr --execute --variant cast-in-place", code=1)
    assert wrong["nrmse"] is None or wrong["nrmse"] > 0.1


@pytest.mark.slow
def test_estimate_takes_sizes_alone(run_json):
    short, long = (
        run_json(f"estimate gdr --size tokens={tokens} --size heads=16,dim=128")
        for tokens in (2048, 2**20)
    )
    assert long["time_us"] / short["time_us"] == pytest.approx(512, rel=0.01)
    assert len(short["core_time_us"]) == 8
    assert run_json("estimate gdr --size lengths=0,0")["limiting_pipe"] == "none"


@pytest.mark.parametrize("command", ["estimate", "check"])
def test_a_tiling_field_can_be_overridden(run_json, command):
    data = run_json(f"{command} gdr --size tokens=3,heads=1 --tiling v_step=64")
    assert data["tiling"] == {"align_k": 128, "v_step": 64, "cores": 2}


def test_revisions_side_by_side(run, run_json):
    command = "estimate gdr --size tokens=64 --variant vector-only --variant repaired"
    old, new = run_json(command)["variants"].values()
    assert old["stage_us"]["scores"] > 10 * new["stage_us"]["scores"]
    row = next(line for line in run(command)[1].splitlines() if line.startswith("  scores"))
    assert row.split()[1:3] == [f"{each['stage_us']['scores']:,.1f}" for each in (old, new)]


def test_a_port_says_what_if(run):
    text = run("estimate gdr --size tokens=64 --chip 950PR")[1]
    assert "This is a what-if: the vendor's kernel does not run on this chip" in text


def test_check_exits_1_on_an_error(run, run_json):
    assert run_json("check gdr --size tokens=64")["errors"] == 0
    code, text, _ = run("check gdr --size tokens=64 --variant batched")
    assert code == 1
    assert 'fix: flag("M", "V")' in text


@pytest.mark.parametrize("chip", ["310P3", pytest.param("950PR", marks=pytest.mark.slow)])
def test_pictures(run, tmp_path, chip):
    trace, plot = tmp_path / "t.json", tmp_path / "p.svg"
    assert (
        run(f"estimate gdr --size tokens=64,heads=1 --chip {chip} --trace", trace, "--plot", plot)[
            0
        ]
        == 0
    )
    assert {"mmad", "inverse"} <= {e["name"] for e in json.loads(trace.read_text())["traceEvents"]}
    assert all(label in plot.read_text() for label in ("chunk_scores", "MTE2", "k_cumdecay"))


def test_a_plot_shows_the_launch_and_the_memory_in_use(run_json, tmp_path):
    plot = tmp_path / "p.svg"
    data = run_json("estimate matmul --size mnk=256 --chip 910B3 --plot", plot)
    assert f"{data['launch_us']:.1f} us is the launch" in (text := plot.read_text())
    assert data["notes"] == ["Kept from the built-in case: dtype=float16 bias=True out_dtype=same."]
    assert ("L1: data" in text, "UB: data" in text) == (True, False)


def test_an_empty_softmax_is_refused(refused, tmp_path):
    np.savez(path := tmp_path / "x.npz", x=np.zeros((0, 8), np.float16))
    assert "(0, 8)" in refused("replay softmax --inputs", path)


def test_chips_shows_constants_with_sources(run, run_json):
    assert "_cycles" not in run("chips")[1] + run("chips 310P3")[1]
    assert "hicann/runtime" in run("chips 310P3 --constants")[1]
    (chip,) = run_json("chips 910b4")["chips"]
    assert chip["constants"]["clock_mhz"]["value"] == 1650


@pytest.mark.slow
def test_self_check(run_json):
    assert run_json("self-check")["ok"]


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["310P3", "910B3"])
def test_a_kernel_from_outside_the_packages(run_json, monkeypatch, chip):
    monkeypatch.chdir(ROOT / "examples")
    monkeypatch.setattr(sys, "path", list(sys.path))
    data = run_json(f"replay rmsnorm:KERNEL --execute --chip {chip}")
    assert data["differing_from_reference"] == {"y": 0}
    assert 1e-4 < data["nrmse"] < 3e-4
    assert run_json(f"check ./rmsnorm.py:KERNEL --size rows=1000 --chip {chip}")["hazards"] == []
    assert (
        run_json(f"estimate rmsnorm:KERNEL --size rows=9999 --chip {chip}")["time_us"]
        > data["time_us"]
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("replay gdr --chip 911", "unknown chip '911'; use one of 310P3"),
        ("replay attention", f"unknown kernel 'attention'; use {', '.join(job.KERNELS)}"),
        ("replay nowhere:KERNEL", "cannot import nowhere"),
        ("replay json:loads", "must be an npu_model.Kernel; got a function"),
        ("replay", "Missing argument"),
        ("replay gdr --sped", "No such option"),
        ("replay gdr --case best", "--case must be one of correlated"),
        ("replay gdr --variant best", "variant must be one of vector-only"),
        ("replay gdr --tiling width=3", "key of align_k, v_step, cores; got 'width=3'"),
        ("replay gdr --tiling v_step=wide", "--tiling v_step must be a whole number"),
        ("replay gdr --tiling v_step=24", "v_step must be a multiple of 16"),
        ("replay gdr --tiling v_step=512", "lower v_step"),
        ("replay gdr --plot a.gif", "must end in .png"),
        ("replay gdr --trace no/such/folder.json", "its folder does not exist"),
        ("replay gdr --trace a.png --plot a.png", "must name different files"),
        ("estimate gdr --size key_dim=512", "use a key_dim of at most 384"),
        ("estimate gdr --size value_heads=3", "multiple of key_heads"),
        ("estimate gdr --size tokens=2,048", "no separator within a number"),
        ("estimate gdr --size heads=2000000", "may be at most 1,000,000"),
    ],
)
def test_bad_options_get_one_line(refused, command, message):
    assert message in refused(command)
