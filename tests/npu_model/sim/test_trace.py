import collections
import itertools
import json

import pytest

from npu_model import estimate
from npu_model.sim.timing import trace
from tests.npu_model.sim.programs import double_buffered, hand_over


def saved(program, folder):
    result = estimate(program)
    result.save_trace(folder / "trace.json")
    data = json.loads((folder / "trace.json").read_text())
    events = data["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    lanes = collections.defaultdict(list)
    for event in (e for e in events if e["ph"] == "X"):
        lanes[names[event["pid"], None], names[event["pid"], event["tid"]]].append(event)
    end = max(e["ts"] + e["dur"] for lane in lanes.values() for e in lane)
    assert end + result.launch_us == pytest.approx(result.time_us, rel=0.02)
    return data["otherData"], lanes


def test_lanes_have_the_vendors_names_and_never_overlap(tmp_path):
    about, lanes = saved(hand_over(3), tmp_path)
    assert (about["format_version"], about["detail"]) == (1, "instructions")
    cube = {lane for core, lane in lanes if core == "core0.cubecore"}
    assert cube == {"SCALAR", "CUBE", "MTE1", "MTE2", "FIXPIPE"}
    assert [e["name"] for e in lanes["core0.veccore1", "VECTOR"]].count("muls") == 3
    for events in lanes.values():
        for first, second in itertools.pairwise(events):
            assert first["ts"] + first["dur"] <= second["ts"] + 1e-5


def test_a_long_loop_is_summarised(tmp_path):
    about, lanes = saved(double_buffered(10**8, recorded=True)[0], tmp_path)
    assert about["detail"] == "shortened loops"
    assert lanes["core0", "REPEATS"][0]["name"].endswith("more iterations")
    assert sum(map(len, lanes.values())) < 5000


def test_beyond_the_limit_only_stages_remain(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MAX_EVENTS", 100)
    about, lanes = saved(double_buffered(40)[0], tmp_path)
    assert about["detail"] == "stages"
    assert len(lanes["core0", "VECTOR"]) == 1


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "trace.json").write_text("old")
    monkeypatch.setattr(trace, "_events", fail)
    with pytest.raises(OSError, match=r"cannot write .*No space left"):
        estimate(double_buffered(2)[0]).save_trace(path)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("trace.json", "old")]
