"""`load_all` on folders."""

import shutil

import numpy as np
import pytest
from ml_dtypes import bfloat16

from npu_model import dumps
from tests.npu_model.dumps.samples import BASE, TORCH_FILES, printed, same


def save_numbered(folder, *names):
    for number, name in enumerate(names):
        np.save(folder / name, number)


def test_a_folder_of_mixed_formats(tmp_path):
    BASE.astype(np.float16).tofile(tmp_path / "q.bin")
    np.save(tmp_path / "k.npy", BASE.astype(bfloat16).view(np.uint16).ravel())
    np.savez(tmp_path / "outputs.npz", out=BASE.T.astype(np.float32))
    shutil.copy(TORCH_FILES / "one.pt", tmp_path / "v.pt")
    for other in ("._q.bin", "manifest.json", "notes.txt"):
        (tmp_path / other).write_bytes(b"junk")
    (tmp_path / "run.log").write_text(printed(BASE / 2))
    formats = {"k": "npy", "out": "npz", "q": "raw", "desc_7": "text", "v": "pt"}
    assert dumps.list_arrays(tmp_path) == formats
    expected = {"q": dumps.Form("fp16", (4, 6)), "k": ("bf16", (4, 6)), "out": ("fp16", (4, 6))}
    arrays = dumps.load_all(tmp_path, expected=expected)
    same(arrays["q"], BASE.astype(np.float16))
    same(arrays["k"], BASE.astype(bfloat16))
    same(arrays["v"], BASE.astype(bfloat16))
    same(arrays["out"], BASE.T.astype(np.float32))
    assert list(dumps.load_all(tmp_path, only=["v", "absent"])) == ["v"]
    with pytest.raises(ValueError, match=r"q\.bin: a raw file does not say its type"):
        dumps.load_all(tmp_path)


@pytest.mark.parametrize(
    ("device", "golden"), [("", ""), ("dyn_", ""), ("geir_", "geir_"), ("fail_", "fail_")]
)
def test_ops_test_kit_names(tmp_path, device, golden):
    names = [f"{device}input_2", f"{device}input_10", f"{device}output_0", f"{golden}golden_0"]
    save_numbered(tmp_path, *(f"gdr_01_{name}" for name in (*names, "xpu_golden_0")))
    (tmp_path / "gdr_01_dyn_tiling_data.bin").write_bytes(b"123")
    arrays = dumps.load_all(tmp_path, rename={"input_2": "value"})
    assert arrays == {"value": 0, "input_10": 1, "output_0": 2, "golden_0": 3, "xpu_golden_0": 4}


def test_a_case_is_chosen_and_its_failure_dumps_win(tmp_path):
    save_numbered(tmp_path, "a_dyn_input_0", "a_fail_input_0", "a_golden_0", "b_input_0")
    assert dumps.load_all(tmp_path, case="a") == {"input_0": 1, "golden_0": 2}
    with pytest.raises(ValueError, match="several cases; choose one of a, b"):
        dumps.load_all(tmp_path)
    with pytest.raises(ValueError, match="no case 'c'; its cases are: a, b"):
        dumps.load_all(tmp_path, case="c")


def test_no_array_is_silently_lost(tmp_path):
    with pytest.raises(ValueError, match=r"holds no \.bin"):
        dumps.load_all(tmp_path)
    save_numbered(tmp_path, "q", "k")
    with pytest.raises(ValueError, match="two arrays called 'q'"):
        dumps.load_all(tmp_path, rename={"k": "q"})
    BASE.tofile(tmp_path / "q.bin")
    with pytest.raises(ValueError, match=r"q\.bin and q\.npy both hold 'q'"):
        dumps.load_all(tmp_path)
