import json
import re
import time
from pathlib import Path

import numpy as np
import pytest

from npu_model import ascendc
from npu_model.cli import main
from npu_model.plots import plot_timeline
from tests.npu_model.ascendc.runtime.sources import KERNELS, ROWS, floats, kernel, line
from tests.npu_model.cli.screen import assert_fits

PROGRAM = [KERNELS / "program.asc", "-D", "STEP=20"]
SCALE = [KERNELS / "kernels.cpp", "--entry", "scale", "--arg", "tiles=1", "--arg", "factor=2"]


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(["run", *map(str, words)]), *capfd.readouterr())


def test_the_programs_output_comes_before_a_report_on_each_launch(run):
    code, out, error = run(*PROGRAM, "--full", "--trace", "t.json")
    assert (code, error) == (0, "")
    assert out.startswith('"<<<" gave 41\nLaunches: 2. With errors: 0.')
    assert "Launch 1 of 2: sqrt<<<1>>> on the 910B3's vector cores: no errors, " in out
    assert out.count("Errors: 0. Warnings: 0.") == out.count("Modelled time") == 2
    assert f"DataCopy at {line('the wrapped copy', 'wrappers.h')}" in out
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert {"load_row", "sqrt"} <= {event["name"] for event in events}


@pytest.mark.parametrize(
    ("words", "shown"), [([], 2), (["--", "races"], 1), (["--launch", 2, "--", "races"], 2)]
)
def test_by_default_one_launch_is_shown_and_fits_a_screen(run, words, shown):
    _, out, _ = run(*PROGRAM, *words)
    assert re.findall(r"Launch (\d) of 2", out) == [str(shown)]
    assert ("error: read-after-write" in out) == ("races" in words)
    assert "Buffer use: UB" in out
    assert_fits(out)


def test_json_is_alone_on_standard_output(run):
    code, out, error = run(*PROGRAM, "--json", "--", "races")
    report = json.loads(out)
    assert (code, error, report["exit_code"]) == (1, '"<<<" gave 41\n', 0)
    assert report["launches"][1]["hazards"][0]["calls"][1]["line"] == line("adds", "program.asc")
    assert report["launches"][1]["estimate"]["time_us"] > 0


def test_a_program_that_fails_gives_exit_code_1(run):
    code, out, _ = run(*PROGRAM, "--", "fails")
    assert (code, out.splitlines()[1]) == (1, "The program returned 3.")
    code, _, error = run(*PROGRAM, "--", "peeks")
    assert (code, error.count("\n")) == (1, 1)
    assert f"{line('peeks', 'program.asc')}: the host code crashed: it follows a pointer" in error


@pytest.mark.parametrize(("fill", "value"), [([], "40"), (["--malloc-fill", "nan"], "-?nan")])
def test_fresh_device_memory_reads_as_zero_or_nan_and_is_reported(run, fill, value):
    code, out, _ = run(*PROGRAM, *fill, "--", "forgets")
    assert re.match(f'"<<<" gave {value}\n', out)
    assert code == 1
    assert "error: unwritten: DataCopy reads bytes that nothing wrote" in out


def test_a_captured_launch_runs_only_when_its_graph_does(run):
    assert run(*PROGRAM, "--", "replays")[1].startswith('"<<<" gave 81\nLaunches: 4.')


def test_a_process_that_the_program_starts_ends_with_it(run):
    status = Path("/proc", re.search(r"child (\d+)", run(*PROGRAM, "--", "forks")[1])[1], "stat")
    for _ in range(100):
        if not status.exists() or ") Z " in status.read_text():
            return
        time.sleep(0.05)
    pytest.fail("it is still running")


def test_a_tensor_is_an_output_if_the_host_copies_it_back(tmp_path):
    with (tmp_path / "printed").open("w") as printed:
        ran = ascendc.load(PROGRAM[0], define={"STEP": 20}).run(output=printed)
    roles = [
        {b.name: b.role for b in each.program.recording.buffers if b.memory == "GM"}
        for each in ran.launches
    ]
    assert roles == [{"from": "input", "to": "workspace"}, {"from": "input", "to": "output"}]


def test_options_and_files_give_a_kernels_arguments(run):
    Path("inputs").mkdir()
    ROWS[:2].tofile("inputs/x.bin")
    np.save("x.npy", ROWS[:2])
    for given in (["--inputs", "inputs"], ["--arg", "x=x.npy"], ["--arg", "x=inputs/x.bin"]):
        more = ["--arg", "y=empty:float32:2,64", "--block-dim", 2, "--save", "y=y.npy"]
        assert run(*SCALE, *given, *more)[0] == 0
        np.testing.assert_array_equal(np.load("y.npy"), 2 * ROWS[:2])
        Path("y.npy").unlink()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([PROGRAM[0]], f"{line('adds', 'program.asc')}: error: .*STEP"),
        (["absent.asc"], "absent.asc: No such file"),
        (SCALE, "has no main, so the kernel needs x, y; give each as --arg"),
        ([*SCALE, "--arg", "x"], "--arg takes NAME=VALUE"),
        ([*SCALE, "--arg", "x=empty"], "empty:TYPE:SHAPE"),
        ([*SCALE, "--arg", "tiles.rows=1"], "gives tiles.rows twice"),
        ([*SCALE, "--plot", "p.png", "--span", "3:1"], "--span takes FROM:TO"),
        ([*PROGRAM, "--malloc-fill", "ones"], "malloc_fill must be .*zero"),
        ([*SCALE, "-I", "absent"], "include must list folders"),
    ],
)
def test_bad_input_gives_one_line_and_exit_code_2(run, words, message):
    code, out, error = run(*words)
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert re.search(message, error)


def test_a_plot_is_coloured_by_function_and_shows_a_span():
    arguments = {"x": ROWS, "y": floats(64, 64), "tiles": 64, "factor": 1}
    estimate = kernel("scale").launch(arguments).estimate
    figure = plot_timeline(estimate, span_us=(2, 4))
    assert figure.axes[0].get_xlim() == pytest.approx((2, 4))
    assert [text.get_text() for text in figure.legends[0].texts] == ["CopyIn", "Compute", "CopyOut"]
    assert set(figure.axes[0].images[0].get_array().compressed()) == {0, 1, 2}
    with pytest.raises(ValueError, match="before the kernel ends"):
        plot_timeline(estimate, span_us=(1e6, 2e6))
