"""`npu-model compare`."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from tests.npu_model.compare.outputs import softmax
from tests.npu_model.dumps.samples import BASE, TORCH_FILES, printed


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output, golden = (x.reshape(64, 512) for x in softmax(np.float16))
    output.tofile("right.bin")
    np.zeros_like(output).tofile("zeros.bin")
    np.save("golden.npy", golden)
    golden.astype(np.float32).tofile("golden.bin")
    np.savez("base.npz", x=BASE.astype(np.float32), turned=BASE.T.astype(np.float32), count=BASE)


def test_a_raw_file_takes_its_shape_from_the_other(run_json):
    data = run_json("compare right.bin golden.npy --dtype fp16 --benchmark right.bin")
    assert (data["shape"], data["dtype"], data["passed"]) == ([64, 512], "float16", True)
    assert 0.49 < data["max_ulp"] < 0.51
    names = ("mixed", "stat_rel_err", "cross_check_l1", "binary")
    assert [data["standards"][name]["passed"] for name in names] == [True, False, True, None]


@pytest.mark.parametrize(
    ("arguments", "code", "first_line"),
    [
        ("right.bin golden.bin --golden-dtype float32 --shape 64x-1", 0, "Passes mixed."),
        (
            "right.bin golden.npy --standard stat-rel-err --standard cosine",
            1,
            "Fails stat_rel_err.",
        ),
        ("zeros.bin golden.npy", 1, "Passes mixed, but its NRMSE is over 2%."),
        ("zeros.bin golden.npy --standard mixed", 0, "Passes mixed."),
        ("zeros.bin right.bin --standard binary", 1, "Fails binary."),
        ("base.npz:count base.npz:count", 0, "Passes binary."),
    ],
)
def test_the_exit_code_follows_the_stated_rule(run, arguments, code, first_line):
    result = run(f"compare {arguments} --dtype float16")
    assert (result[0], result[1].splitlines()[0]) == (code, first_line)


@pytest.mark.parametrize(
    ("last", "golden", "code", "start"),
    [
        (3.25, "wide.npy", 0, "Passes: every value is within one ulp."),
        (3.5, "wide.npy", 1, "Fails: some values are not within one ulp."),
        (np.nan, "wide.npy", 1, "Fails: some values are not within one ulp."),
        (3.0, "narrow.bin", 0, "Passes binary."),
        (3.25, "narrow.bin", 1, "Fails binary."),
    ],
)
def test_eight_bit_floats_are_judged_in_their_own_ulps(run, last, golden, code, start):
    np.save("wide.npy", wide := np.float32([0.001, -0.3, 440, 3.1]))
    wide.astype(float8_e4m3fn).tofile("narrow.bin")
    np.float32([*wide[:3], last]).astype(float8_e4m3fn).tofile("output.bin")
    result = run(f"compare output.bin {golden} --dtype float8_e4m3fn")
    assert (result[0], result[1].startswith(start)) == (code, True)


@pytest.mark.parametrize(
    ("options", "shown"),
    [("", "mixed"), ("--standard cosine", "cosine"), ("--all-standards", "mixed cosine msprobe")],
)
def test_one_standard_is_shown_unless_all_are_asked_for(run, options, shown):
    _, text, _ = run(f"compare right.bin golden.npy --dtype float16 {options}")
    assert [
        name for name in ("mixed", "cosine", "msprobe") if f"  {name} " in text
    ] == shown.split()


def test_formats_and_layouts_meet(run_json, tmp_path):
    np.pad(BASE, ((0, 12), (0, 10))).astype(bfloat16).tofile("nz.bin")
    (tmp_path / "run.log").write_text(printed(np.pad(BASE, ((0, 0), (0, 2))).ravel() / 1))
    assert run_json("compare nz.bin base.npz:x --dtype bf16 --layout NZ")["differing"] == 0
    assert run_json("compare", TORCH_FILES / "one.pt", "base.npz:x")["differing"] == 0
    data = run_json("compare run.log:desc_7 base.npz:x --row-pitch 8")
    assert (data["differing"], "six decimals" in data["notes"][0]) == (0, True)


def test_nan_gives_strict_json(run_json):
    np.save("nan.npy", np.full((4, 6), np.nan, np.float16))
    data = run_json("compare nan.npy base.npz:x", code=1)
    assert (data["non_finite"], data["worst_ulp"]["actual"]) == (24, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("right.bin golden.npy", "would fit: float16 or bfloat16 of shape (64, 512)"),
        ("right.bin golden.bin --dtype fp16", "would fit: float32 or int32 of shape (32768,)"),
        ("base.npz:x base.npz:turned", "one shape; got (4, 6) and (6, 4)"),
        ("base.npz:x base.npz:x --shape 5,5", "does not make shape (5, 5)"),
        ("base.npz golden.npy", "name one of x, turned, count"),
        ("absent.npy golden.npy", "absent.npy does not exist"),
        ("golden.npy golden.npy --shape 1,024", "--shape must be sizes"),
        ("golden.npy golden.npy --standard best", "one of mixed, stat_rel_err"),
        ("base.npz:x base.npz:x --standard cross_check_l1", "needs a benchmark"),
        ("base.npz:count base.npz:x", "no standard applies to int64"),
    ],
)
def test_bad_input_gets_one_line(refused, arguments, message):
    assert message in refused(f"compare {arguments}")


def test_comparing_files_does_not_load_jax():
    code = (
        "import sys, npu_model; from npu_model.cli import main\n"
        "assert main(['compare', '--help']) == main(['compare', 'golden.npy', 'golden.npy']) == 0\n"
        "assert npu_model.dumps.load and npu_model.compare.report and 'jax' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
