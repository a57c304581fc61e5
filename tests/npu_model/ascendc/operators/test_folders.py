"""An operator's folder as msopgen lays it out, called through its tiling function and by hand."""

import dataclasses
import json
import shlex
import shutil
import struct

import numpy as np
import pytest

from npu_model import ascendc
from npu_model.cli import main
from tests.datasets import ROOT
from tests.test_docs import blocks

EXAMPLE = ROOT / "examples/ascendc/scale_add"
X, BIAS = np.random.default_rng(0).normal(size=(2, 3, 333)).astype(np.float32)
FIELDS = {"length": X.size, "perCore": 512, "perTile": 128, "alpha": 0.25}


@pytest.fixture(scope="module")
def source():
    return ascendc.load(EXAMPLE)


def like(array):
    return ascendc.empty(array.shape, array.dtype)


def by_hand(tiling, x=X):
    return {"x": x, "bias": None, "y": like(x), "workspace": None, "tiling": tiling}


def edited(tmp_path, file, old, new):
    folder = shutil.copytree(EXAMPLE, tmp_path / "算子 copy")
    text = (folder / file).read_text()
    assert old in text
    (folder / file).write_text(text.replace(old, new))
    return folder


def test_the_tiling_function_sets_the_key_the_blocks_and_the_fields(source):
    launch = source.call({"x": X, "bias": BIAS, "y": like(X)}, attributes={"alpha": 0.3})
    np.testing.assert_array_equal(launch.outputs["y"], X * np.float32(0.3) + BIAS)
    assert list(launch.outputs) == ["y"]
    assert launch.block_dim == 8  # 999 floats in pieces of 512 bytes
    assert not launch.notes
    assert not launch.hazards


@pytest.mark.slow
def test_an_optional_input_and_an_attribute_may_be_left_out(source):
    x = X.astype(np.float16)
    launch = source.call({"x": x, "y": like(x)})
    np.testing.assert_array_equal(launch.outputs["y"], x)
    assert launch.block_dim == 4


@pytest.mark.parametrize(
    ("tensors", "attributes", "message"),
    [
        ({"x": X}, {}, "y is missing"),
        ({"x": X, "y": like(X), "z": X}, {}, "no input or output 'z'; it has x, bias, y"),
        ({"x": X, "y": like(X)}, {"beta": 1}, "no attribute 'beta'; it has alpha"),
        ({"x": X, "y": like(X)}, {"alpha": "1"}, "alpha is declared as Float, but got '1'"),
        (
            {"x": X, "y": ascendc.empty(3, "float16")},
            {},
            r"\(x, y\) are \(float32, float16\), but ScaleAdd takes \(float16, float16\), ",
        ),
        (
            {"x": X, "bias": BIAS[0], "y": like(X)},
            {},
            r"function of ScaleAdd failed.*\nscale_add.cpp:\d+: bias must have the shape of",
        ),
    ],
)
def test_a_wrong_call_is_named(source, tensors, attributes, message):
    with pytest.raises(ValueError, match=message):
        source.call(tensors, attributes)


def test_a_tiling_by_hand_needs_no_host_code_that_compiles(tmp_path):
    folder = edited(tmp_path, "op_host/scale_add.cpp", '"log/log.h"', '"not/at/hand.h"')
    source = ascendc.load(folder)
    with pytest.raises(ascendc.CompileError, match=r"scale_add.cpp:4: .*not/at/hand.h"):
        source.call({"x": X, "y": like(X)})
    launch = source.launch(by_hand(FIELDS), block_dim=2, tiling_key=1)
    np.testing.assert_array_equal(launch.outputs["y"], X / 4)


@pytest.mark.slow
def test_a_raw_tiling_has_the_fields_in_order_and_must_be_whole():
    source = ascendc.load(EXAMPLE / "op_kernel/scale_add.cpp", define={"TILING_KEY_VAR": 1})
    raw = struct.pack("3If", *FIELDS.values())
    np.testing.assert_array_equal(source.launch(by_hand(raw), 2).outputs["y"], X / 4)
    with pytest.raises(ValueError, match="has 8 bytes, which is too few for ScaleAddTiling"):
        source.launch(by_hand(raw[:8]), 2)


def test_a_key_is_never_guessed(source):
    with pytest.raises(ValueError, match="give one as tiling_key: 1, 2"):
        source.launch(by_hand(FIELDS))
    with pytest.raises(ascendc.KernelError, match=r"key is 3, but .* TILING_KEY_IS for 1, 2"):
        source.launch(by_hand(FIELDS), tiling_key=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("data->SetDataSize(tiling.GetDataSize());", "", "never calls SetDataSize"),
        ("context->SetBlockDim(", "(", "set no block_dim"),
        ("GetInputDesc(0)", "GetInputDesc(7)", "failed: it was ended by SIGSEGV"),
        ("uint64_t ubBytes;", "uint64_t ubBytes; for (;;) {}", "was stopped after 1 s"),
        ("uint64_t ubBytes;", "uint64_t ubBytes; void Gone(int); Gone(1);", r"Gone\(int\)"),
        ("*context->GetAttrs()->GetFloat(0)", "[] { extern float gone; return gone; }()", "gone"),
    ],
)
def test_a_faulty_tiling_function_ends_with_one_message(tmp_path, old, new, message):
    source = ascendc.load(edited(tmp_path, "op_host/scale_add.cpp", old, new))
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(source, time_limit_s=1).call({"x": X, "y": like(X)})


@pytest.mark.slow
def test_files_saved_on_windows_read_like_clean_ones(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "scale_add")
    for file in folder.glob("*/*"):
        text = file.read_bytes().replace(b"\n", b"\r\n")
        file.write_bytes(b"\xef\xbb\xbf" + text + "// 注释\r\n".encode("gbk"))
    launch = ascendc.load(folder).call({"x": X, "y": like(X)}, {"alpha": 2})
    np.testing.assert_array_equal(launch.outputs["y"], 2 * X)


def test_a_folder_that_is_no_operator_is_named(tmp_path):
    with pytest.raises(ValueError, match="has no op_kernel; give the source file itself"):
        ascendc.load(tmp_path)
    (tmp_path / "inner/op_kernel").mkdir(parents=True)
    with pytest.raises(ValueError, match=r"give one of the folders in it: inner$"):
        ascendc.load(tmp_path)


@pytest.mark.slow
def test_an_operator_for_other_chips_runs_with_a_note_that_failures_carry_too(tmp_path):
    folder = edited(tmp_path, "op_host/scale_add.cpp", "ascend910b", "ascend310b")
    source = ascendc.load(folder)
    note = "The OpDef is built only for ascend310b, but this run is on the 910B3"
    called = source.call({"x": X, "y": like(X)})
    for launch in (called, source.launch(by_hand(FIELDS), 2, tiling_key=1)):
        assert launch.notes[0].startswith(note)
        assert launch.notes[0].endswith("None of its chips is modelled.")
    assert f"Note: {note}" in str(called)
    with pytest.raises(ascendc.KernelError, match=f"(?s)bias must have.*{note}"):
        source.call({"x": X, "bias": BIAS[0], "y": like(X)})


def test_a_failure_on_another_chip_names_the_family_to_choose():
    with pytest.raises(ascendc.KernelError, match=r"only for ascend910b, .* of the A2 family"):
        ascendc.load(EXAMPLE, chip="310P3").launch(by_hand(FIELDS), tiling_key=3)


def test_the_command_calls_a_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", x=X, bias=BIAS)
    command = ["run", str(EXAMPLE), "--inputs", "in.npz", "--arg", "y=empty:float32:3,333"]
    assert main([*command, "--attr", "alpha=2", "--save", "y=y.npy", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["launches"][0]["block_dim"] == 8
    np.testing.assert_array_equal(np.load("y.npy"), 2 * X + BIAS)
    assert main([*command, "--attr", "alpha=2", "--block-dim", "2"]) == 2
    assert "--attr is for" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_takes_a_tiling_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    (tmp_path / "tiling.bin").write_bytes(struct.pack("3If", *FIELDS.values()))
    given = ["x=x.npy", "bias=null", "y=empty:float32:3,333", "workspace=null", "tiling=tiling.bin"]
    options = ["--block-dim", "2", "--tiling-key", "1", "--save", "y=y.npy"]
    assert main(["run", str(EXAMPLE), *(f"--arg={each}" for each in given), *options]) == 0
    np.testing.assert_array_equal(np.load("y.npy"), X / 4)


@pytest.mark.parametrize(
    ("cmake", "finds"),
    [
        ("add_ops_compile_options(ALL OPTIONS --cce-auto-sync=off)", True),
        ("add_kernel_sources(COMPUTE_UNITS ascend910b AUTO_SYNC false)", True),
        ("add_kernel_sources(COMPUTE_UNITS ascend950 AUTO_SYNC false)", False),
    ],
)
@pytest.mark.slow
def test_a_build_without_automatic_barriers_is_checked_as_such(tmp_path, cmake, finds):
    folder = edited(tmp_path, "op_kernel/scale_add.cpp", "PipeBarrier<PIPE_V>();", "")
    (folder / "op_kernel/CMakeLists.txt").write_text(cmake)
    launch = ascendc.load(folder).launch(by_hand(FIELDS) | {"bias": BIAS}, 2, tiling_key=2)
    assert bool(launch.hazards.errors) == finds


@pytest.mark.slow
def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    page, namespace = ROOT / "docs/kernels/operators.md", {}
    for block in blocks(page, "py"):
        exec(block, namespace)
    np.save("x.npy", namespace["x"])
    for command in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        assert main(shlex.split(command)[1:]) == 0
        np.testing.assert_array_equal(np.load("y.npy"), namespace["x"] / 2)
        (tmp_path / "y.npy").unlink()
