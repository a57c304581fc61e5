import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from npu_model import intermediates
from softmax_jax import KERNEL
from tests.datasets import ROOT, data_path

RAW_X = "--array x=x.bin:fp16:2,700,40"


@pytest.fixture(autouse=True)
def dump(tmp_path, monkeypatch):
    """x.bin, and y.bin with one stale row."""
    monkeypatch.chdir(tmp_path)
    inputs = KERNEL.cases["folded_bins"]()
    y = np.array(KERNEL.reference(**inputs))
    inputs["x"].tofile("x.bin")
    np.savez("both.npz", x=inputs["x"], y=y)
    y[1, 300] = y[1, 299]
    y.tofile("y.bin")
    return inputs


@pytest.mark.parametrize(
    "files",
    [
        f"{RAW_X} --array y=y.bin --set axis=1",
        f"{RAW_X} --observed y.bin",
        "--array x=x.bin --size shape=2,700,40 --observed y.bin",
        "--inputs both.npz --observed y.bin",
        "--case folded_bins --observed y.bin",
    ],
)
def test_a_bug_is_a_finding(run_json, files):
    data = run_json(f"diagnose softmax {files}", code=1)
    assert (data["verdict"], data["place"]["index"], data["fault"]) == ("bug", [1, 300, 0], None)
    assert data["standards"]["y"]["mixed"]["passed"] is True
    assert "Not used" not in str(data["notes"])


def test_a_folder_of_raw_files_needs_sizes_and_has_its_spare_files_named(
    run_json, refused, tmp_path
):
    (tmp_path / "both.npz").unlink()
    shutil.copy("x.bin", "mask.bin")
    assert "--array x=x:float16:2,700,40" in refused("diagnose softmax .")
    notes = run_json("diagnose softmax . --size shape=2,700,40", code=1)["notes"]
    assert "Not used: mask. To use one, add --array NAME=mask." in notes


@pytest.mark.slow
def test_one_file_with_inputs_and_results(run, tmp_path):
    code, out, _ = run("diagnose softmax both.npz --plot map.svg")
    assert (code, "Bit-equal" in out, "ignored" in out) == (0, True, False)
    assert (tmp_path / "map.svg").exists()
    assert run("diagnose softmax both.npz --template ara_online")[1].count("Rounding") == 1


def test_a_folder_from_the_vendors_test_kit(run_json, tmp_path):
    (tmp_path / "kit").mkdir()
    for ours, theirs in {"x": "dyn_input_0", "y": "dyn_output_0"}.items():
        shutil.copy(f"{ours}.bin", f"kit/mycase_{theirs}.bin")
    data = run_json("diagnose softmax kit --array x=input_0:fp16:2,700,40", code=1)
    assert data["extent"]["r"] == "300"


@pytest.mark.slow
def test_dump_tensor_text_gives_the_stage(run_json, dump, tmp_path):
    stages = {name: np.array(x) for name, x in intermediates(KERNEL, dump).items()}
    stages["sum"][0, 7] *= 1.01
    log = "".join(
        f"DumpTensor: desc={desc}, addr=0, data_type=float32, position=UB, dump_size=80\n"
        f"[{', '.join(f'{value:.6f}' for value in stages[name].ravel())}]\n"
        for desc, name in enumerate(("max", "sum"))
    )
    (tmp_path / "run.log").write_text(log)
    files = f"{RAW_X} --observed run.log --array max=desc_0 --array sum=desc_1"
    data = run_json(f"diagnose softmax {files}", code=1)
    assert (data["stage"], data["place"]["index"]) == ("sum", [0, 7])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("diagnose", "give a KERNEL"),
        (f"diagnose softmax {RAW_X}", "give the results"),
        ("diagnose softmax --observed y.bin", "give the inputs"),
        ("diagnose softmax --array x=x.bin --observed y.bin", "does not say its type"),
        (f"diagnose softmax {RAW_X} --array y=y.bin:fp32", "would fit: float16 or bfloat16"),
        (f"diagnose softmax {RAW_X} --array y", "--array takes NAME=SOURCE"),
        (f"diagnose softmax {RAW_X} --observed missing.bin", "missing.bin"),
        ("diagnose softmax both.npz --observed y.bin", "y is given twice"),
        ("diagnose softmax both.npz --set axis", "--set takes NAME=VALUE"),
        ("diagnose softmax both.npz --arithmetic mmad=fast", "mmad must be one of"),
        ("diagnose softmax both.npz --plot map.gif", "must end in .png"),
        ("golden --out cases", "give a KERNEL"),
        ("golden softmax --out cases --format pt", "must be one of bin, npy"),
        ("golden softmax --out x.bin", "it exists"),
        ("golden softmax --out cases --size shape=9999,9999,9999", "at most"),
    ],
)
def test_bad_input(refused, command, message):
    assert message in refused(command)


@pytest.mark.parametrize(
    "options",
    [
        "rmsnorm:KERNEL",
        pytest.param("gdr --size tokens=64,heads=1,dim=16 --format npy", marks=pytest.mark.slow),
        pytest.param("softmax --size shape=3,5,dtype=bfloat16,axis=1", marks=pytest.mark.slow),
        pytest.param(
            "matmul-leaky-relu --size mnk=20 --arithmetic mmad=serial", marks=pytest.mark.slow
        ),
    ],
)
def test_goldens_read_back_as_bit_equal(run, run_json, options, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    code, text, _ = run(f"golden {options} --out cases")
    assert code == 0
    for name, entry in json.loads(Path("cases/manifest.json").read_text())["cases"].items():
        (row,) = (line for line in text.splitlines() if line.startswith(f"  {name} "))
        assert all(f"{key}={value}" in row for key, value in entry["arguments"].items())
    for golden in tmp_path.glob("cases/*/golden"):
        shutil.copytree(golden, golden.with_name("output"), dirs_exist_ok=True)
    data = run_json(f"diagnose {options.split()[0]} cases")
    assert (data["verdict"], data["not_run"]) == ("bit-equal", [])


@pytest.mark.slow
def test_a_real_bugs_dump_as_it_is(run_json):
    data = run_json("diagnose gdr", data_path("gdr/bug_scratch.npz"), code=1)
    assert (data["fault"], data["stage"], data["notes"]) == ("scratch_overflow", "T", [])


@pytest.mark.slow
def test_a_kernels_own_program_names_the_writer(run_json):
    data = run_json(f"diagnose softmax {RAW_X} --array y=y.bin --set axis=1 --program", code=1)
    assert data["writer"]["core"] == f"vector core {data['place']['core']}"
    assert ".py:" in data["writer"]["line"]
