"""`npu-model diagnose module:FUNCTION`."""

import sys

import numpy as np
import pytest

X = np.random.default_rng(0).standard_normal((4, 32)).astype(np.float16)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "my_golden.py").write_text("def peak(x, axis):\n    return x.max(axis)\n")
    np.savez("dump.npz", x=X, axis=1, y=X.max(1))
    X.tofile("input_x.bin")
    X[:, :8].max(1).tofile("y.bin")


def test_a_file_holds_the_arguments_and_a_result_of_any_name(run_json):
    data = run_json("diagnose my_golden:peak dump.npz")
    assert (data["kernel"], data["verdict"], data["notes"]) == ("peak", "bit-equal", [])


@pytest.mark.parametrize("everything", ["", "--all-standards"])
def test_raw_files_and_settings(run, everything):
    arrays = "--array x=input_x.bin:fp16:4,32 --array y=y.bin --set axis=1"
    code, text, _ = run(f"diagnose my_golden.py:peak {arrays} {everything}")
    assert (code, text.startswith("Bug: out first goes wrong at")) == (1, True)
    assert ("mixed" in text, "cosine" in text) == (True, bool(everything))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dump.npz --template ara_online", "a plain function, so leave out --template"),
        ("dump.npz --set dim=1", "--set takes one of x, axis; got dim"),
        ("--array x=input_x.bin:fp16:4,32 --array y=y.bin", "argument axis is missing"),
        ("--inputs dump.npz", "give the results"),
    ],
)
def test_bad_options(refused, arguments, message):
    assert message in refused(f"diagnose my_golden:peak {arguments}")
