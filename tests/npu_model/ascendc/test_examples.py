"""The AscendC examples pass their own checks, and need every one of their flags."""

import dataclasses
import functools
import re

import numpy as np
import pytest

from examples import add_rms_norm_quant
from npu_model import ascendc
from tests.datasets import ROOT

FOLDER = ROOT / "examples" / "ascendc"
NORM, MATMUL = "add_rms_norm_quant.asc", "matmul_relu.asc"
FLAG = re.compile(r"(Set|Wait)Flag<HardEvent::(\w+)>\((\w+)\)")
# For each flag: two calls that race without it.
RACES = {
    (NORM, "MTE2_V", "EVENT_ID0"): ("DataCopy(halves", "Cast(weights"),
    (NORM, "MTE2_V", "EVENT_ID1"): ("DataCopy(first", "Cast(row, first"),
    (NORM, "V_MTE2", "EVENT_ID0"): ("Cast(row, first", "DataCopy(first"),
    (NORM, "V_MTE3", "EVENT_ID0"): ("Cast(sum", "DataCopy(xGm"),
    (NORM, "V_MTE3", "EVENT_ID1"): ("Cast(bytes", "DataCopy(yGm"),
    (NORM, "MTE3_V", "EVENT_ID0"): ("DataCopy(xGm", "Cast(sum"),
    (NORM, "V_S", "EVENT_ID0"): ("Maxs(work", "scale = work.GetValue"),
    (MATMUL, "MTE2_MTE1", "side"): ("DataCopy(a1", "LoadData(a0"),
    (MATMUL, "MTE1_MTE2", "side"): ("LoadData(a0", "DataCopy(a1"),
    (MATMUL, "MTE1_M", "side"): ("LoadData(a0", "Mmad(sums"),
    (MATMUL, "M_MTE1", "side"): ("Mmad(sums", "LoadData(a0"),
    (MATMUL, "M_FIX", "EVENT_ID0"): ("Mmad(sums", "Fixpipe(cGm"),
    (MATMUL, "FIX_M", "EVENT_ID0"): ("Fixpipe(cGm", "Mmad(sums"),
}


def line_of(name, words):
    lines = (FOLDER / name).read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if words in line)
    return number


def lines_named(hazard):
    return {int(re.search(r":(\d+)", call.line)[1]) for call in hazard.calls}


@pytest.fixture(scope="module")
def errors_without(tmp_path_factory):
    """One build serves every deletion: a flag is skipped if its line is on the command line."""

    @functools.cache
    def source(name):
        text = FLAG.sub(r"(deleted[__LINE__] ? void() : \g<0>)", (FOLDER / name).read_text())
        reading = "int main(int n, char** words) { while (--n) deleted[atoi(words[n])] = true;"
        path = tmp_path_factory.mktemp("flags") / name
        path.write_text("bool deleted[1000]; " + text.replace("int main() {", reading))
        # The vendor's compiler would put the scalar unit's flags back.
        return dataclasses.replace(ascendc.load(path, define={"CORES": 1}), auto_sync=False)

    def errors(name, *lines):
        (launch,) = source(name).run([str(line) for line in lines]).launches
        return launch.hazards.errors

    return errors


@pytest.mark.parametrize("name", [NORM, pytest.param(MATMUL, marks=pytest.mark.slow)])
def test_an_example_passes_its_own_check(name, capfd):
    run = ascendc.load(FOLDER / name, define={"CORES": 2}).run()
    assert (run.exit_code, [list(launch.hazards) for launch in run.launches]) == (0, [[]])
    assert ": 0 values differ" in capfd.readouterr().out


@pytest.mark.slow
def test_the_norm_agrees_with_its_definition_in_numpy():
    inputs = add_rms_norm_quant.normal_inputs(8, 1024)
    inputs["x1"][3] = inputs["x2"][3] = 0
    outputs = {
        "x": ascendc.empty((8, 1024), "float16"),
        "y": ascendc.empty((8, 1024), "int8"),
        "scale": ascendc.empty(8, "float32"),
    }
    found = ascendc.load(FOLDER / NORM).launch(inputs | outputs, block_dim=1).outputs
    x, y, scale = add_rms_norm_quant.definition(**inputs)
    np.testing.assert_array_equal(found["x"], x.astype(np.float16))
    np.testing.assert_allclose(found["y"], y, atol=0.501)
    np.testing.assert_allclose(found["scale"], scale, rtol=1e-5)


def test_every_flag_is_listed():
    for name in (NORM, MATMUL):
        found = {(name, *flag[1:]) for flag in FLAG.findall((FOLDER / name).read_text())}
        assert found == {flag for flag in RACES if flag[0] == name}


@pytest.mark.slow
@pytest.mark.parametrize("name", [NORM, MATMUL])
def test_with_all_its_flags_an_example_has_no_error(name, errors_without):
    assert [str(error) for error in errors_without(name)] == []


@pytest.mark.slow
@pytest.mark.parametrize(("name", "event", "number"), RACES)
def test_a_deleted_flag_is_reported_at_the_right_lines(name, event, number, errors_without):
    halves = [
        line_of(name, f"{half}Flag<HardEvent::{event}>({number})") for half in ("Set", "Wait")
    ]
    racing = {line_of(name, call) for call in RACES[name, event, number]}
    races = [race for race in errors_without(name, *halves) if lines_named(race) == racing]
    assert f"HardEvent::{event}>" in " ".join(race.fix for race in races)
    for deleted, left in (halves, halves[::-1]):
        assert any(left in lines_named(error) for error in errors_without(name, deleted))
