"""Input files as people save them, and as they break."""

import io
import zipfile

import ml_dtypes
import numpy as np
import pytest

from gdr_jax import KERNEL, Problem
from gdr_jax.diagnosis.cases import random_inputs
from npu_model.dumps import binary
from npu_model.dumps.guards import Unreadable

CLEAN = random_inputs(Problem((5,), 1, 2, 16, 32), state_size=0)
SHORT = {"q": CLEAN["query"], "k": CLEAN["key"], "v": CLEAN["value"], "beta": CLEAN["beta"]}


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def in_a_folder(path, **arrays):
    members = {f"dump/{name}.npy": as_npy(array) for name, array in arrays.items()}
    zipped(path, members | {"__MACOSX/dump/._key.npy": b"junk", "dump/notes.txt": b"hello"})


def changed(change):
    return lambda path, **arrays: np.savez(
        path, **{n: change(np.asarray(x)) for n, x in arrays.items()}
    )


@pytest.mark.parametrize(
    "save",
    [
        np.savez_compressed,
        in_a_folder,
        changed(lambda x: x.astype(x.dtype.newbyteorder(">"))),
        changed(np.asfortranarray),
        changed(lambda x: x.astype(np.float64 if x.dtype.kind == "f" else np.int64)),
        lambda path, g, scale, **_: np.savez(path, **SHORT, g=g, scale=scale, out=g),
        lambda path, **arrays: np.savez(path, **arrays | {"actual_seq_lengths": 5}),
    ],
)
def test_other_ways_of_saving_read_the_same(tmp_path, save):
    save(path := tmp_path / "inputs.npz", **CLEAN)
    inputs, _ = KERNEL.complete_inputs(binary.read_npz(path))
    assert inputs.keys() == CLEAN.keys()
    for name, expected in CLEAN.items():
        np.testing.assert_array_equal(inputs[name], expected, err_msg=name)
        assert inputs[name].shape == expected.shape


def test_everything_filled_in_is_said():
    notes = " ".join(KERNEL.complete_inputs(SHORT | {"gate": 1, "beta": np.ones((5, 2))})[1])
    for part in (
        "one sequence of 5",
        "zeros",
        "without decay",
        "default of 1",
        "Rounded beta",
        "gate",
    ):
        assert part in notes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": CLEAN["query"][None]}, "query must be [T, H, Dk]; got shape (1, 5, 1, 16)"),
        ({"q": np.float16(1)}, "query must be [T, H, Dk]; got shape ()"),
        ({"v": CLEAN["value"].astype(np.int32)}, "value must be float16 or wider; got int32"),
        ({"v": np.array(["a"])}, "value must hold real numbers"),
        ({"k": CLEAN["key"].astype(ml_dtypes.bfloat16)}, "the 310P kernel has no bfloat16"),
        (dict.fromkeys("qk", np.zeros((5, 3, 16), np.float16)), "multiple of key_heads"),
        (dict.fromkeys("qk", np.zeros((5, 1, 400), np.float16)), "key_dim of at most 384"),
        ({"actual_seq_lengths": [2, 2]}, "must add up to the 5 tokens"),
        ({"cu_seqlens": [0, 2, 5]}, "numpy.diff(cu_seqlens)"),
        ({"query": CLEAN["query"]}, "both q and query"),
        ({"g": None}, "pickled objects, which are never loaded"),
    ],
)
def test_wrong_arrays_get_one_line(refused, tmp_path, change, message):
    np.savez(path := tmp_path / "inputs.npz", **SHORT | change)
    assert message in refused("replay gdr --inputs", path)


def test_an_unreadable_array_that_is_no_input_is_passed_over(run_json, tmp_path):
    np.savez(path := tmp_path / "inputs.npz", **SHORT, options=None)
    assert run_json("estimate gdr --inputs", path)["problem"]["lengths"] == [5]


def test_wrong_files_get_one_line(refused, tmp_path, monkeypatch):
    path = tmp_path / "inputs.npz"
    assert "does not exist" in refused("replay gdr --inputs", path)
    assert "holds no .bin" in refused("replay gdr --inputs", tmp_path)
    for data, message in ((b"", "is empty"), (b"q,k", "not an .npz"), (as_npy(1), "inputs lack")):
        path.write_bytes(data)
        assert message in refused("replay gdr --inputs", path)
    zipped(
        path, {"q.npy": as_npy(np.zeros(9)).replace(b"(9,), }" + b" " * 12, b"(9999999999999,), }")}
    )
    assert "too short for its shape" in refused("replay gdr --inputs", path)
    np.savez(path, x=1)
    assert "lack query, key, value, beta" in refused("replay gdr --inputs", path)
    monkeypatch.setattr(binary, "MAX_UNPACKED_BYTES", 10)
    assert "the limit is 10" in refused("replay gdr --inputs", path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_anywhere_is_an_error_or_harmless(tmp_path, save):
    save(path := tmp_path / "inputs.npz", **SHORT)
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for size in range(2, len(whole), 37):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated or damaged"):
            binary.read_npz(path)
    for _ in range(300):
        data = bytearray(whole)
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        path.write_bytes(data)
        try:
            arrays = binary.read_npz(path)
        except ValueError:
            continue
        for name, array in arrays.items():
            assert isinstance(array, Unreadable) or np.array_equal(array, SHORT[name])


def test_no_tokens_replay(run_json, tmp_path):
    np.savez(path := tmp_path / "inputs.npz", **{name: x[:0] for name, x in SHORT.items()})
    assert run_json("replay gdr --execute --inputs", path)["nrmse"] == 0
