"""A full disk, NaN and sizes past the limits, for each command that can meet them."""

import contextlib
import re
import shutil

import numpy as np
import pytest

from npu_model import replaying
from npu_model.cli import job
from npu_model.cli.process import OUT_OF_MEMORY
from softmax_jax import KERNEL

resource = pytest.importorskip("resource")

ROWS = (f'{n},910B3,2,add,f16,"{{""inputs"":[[{n}]],""out"":[{n}]}}",4' for n in range(50, 62))
TABLE = "\n".join(["id,chip,cores,op,dtype,shape,time_us", *ROWS])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = KERNEL.cases["folded_bins"]()["x"]
    nan = np.full_like(x, np.nan)
    np.savez("nan_x.npz", x=nan)
    np.savez("nan_y.npz", x=x, y=nan)
    (tmp_path / "times.csv").write_text(TABLE)


@contextlib.contextmanager
def room_for(size_bytes):
    """Writing past this fails as it does on a full disk: in mid-file, with an OSError."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "command",
    [
        "estimate softmax --trace out.json",
        "estimate softmax --plot out.svg",
        "golden --probe --format npy --out out",
        slow("replay softmax --plot out.png"),
        slow("tune softmax --template ara_online --plot out.pdf"),
        slow("predict times.csv --plot out.png"),
        slow("calibrate times.csv --chip 910B3 --out out.toml"),
        slow("diagnose softmax nan_y.npz --plot out.png"),
    ],
)
def test_a_full_disk_keeps_what_was_there(run, refused, tmp_path, command):
    # The first run also does the compiling, whose cache must not meet the limit.
    assert run(command)[0] in (0, 1)
    shutil.rmtree("out", ignore_errors=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with room_for(200):
        assert f"cannot write {command.split()[-1]}: File too large" in refused(command)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("command", "code", "nrmse"),
    [
        ("replay softmax --inputs nan_x.npz", 0, lambda data: data["nrmse"]),
        ("compare nan_y.npz:y nan_y.npz:x", 1, lambda data: data["nrmse"]),
        ("diagnose softmax nan_y.npz", 1, lambda data: data["findings"]["y"]["nrmse"]),
        slow(
            "tune softmax --inputs nan_x.npz --error --top 1",
            0,
            lambda data: data["candidates"][0]["nrmse"],
        ),
    ],
    ids=["replay", "compare", "diagnose", "tune"],
)
def test_nan_is_null_in_json(run_json, command, code, nrmse):
    assert nrmse(run_json(command, code=code)) is None


@pytest.mark.parametrize("command", ["replay", "estimate", "check", "tune", "golden --out out"])
@pytest.mark.parametrize(
    "problem",
    [f"gdr --size tokens={10**13}", f"softmax --size shape={10**7},{10**7},{10**7}"],
)
def test_sizes_past_the_limits_are_refused(refused, tmp_path, command, problem):
    assert re.search("at most|the limit is", refused(f"{command} {problem}"))
    assert len(list(tmp_path.iterdir())) == 3


def test_replay_states_its_limit(refused, monkeypatch):
    monkeypatch.setattr(replaying, "MAX_VALUES", 1000)
    assert "at most 1,000 values; got 56,001" in refused("replay softmax")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), OUT_OF_MEMORY),
        (RuntimeError("RESOURCE_EXHAUSTED: 17179869184 bytes"), OUT_OF_MEMORY),
        (ZeroDivisionError("by\nzero"), "ZeroDivisionError at test_stress.py:"),
    ],
)
def test_any_error_is_one_line_unless_a_traceback_is_asked_for(
    run, refused, monkeypatch, error, message
):
    def fail(name):
        raise error

    monkeypatch.setattr(job, "load_kernel", fail)
    assert message in refused("check gdr")
    with pytest.raises(type(error)):
        run("check gdr --traceback")
