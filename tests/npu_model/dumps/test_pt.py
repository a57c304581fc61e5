"""Files of torch.save, and pickles that are not."""

import os
import pickle
import pickletools
import zipfile

import numpy as np
import pytest
from ml_dtypes import bfloat16

from npu_model import dumps
from npu_model.dumps import unpickling
from tests.npu_model.dumps.samples import (
    BASE,
    TORCH_FILES,
    refused_in_little_memory,
    same,
    unzipped,
    zipped,
)

ONE = unzipped(TORCH_FILES / "one.pt")
TENSOR = pickletools.optimize(ONE["one/data.pkl"])
SHAPE, STRIDES = b"K\x04K\x06\x86", b"K\x06K\x01\x86"
MILLION = b"J" + (10**6).to_bytes(4, "little")


def test_every_type():
    arrays = dumps.load_all(TORCH_FILES / "types.pt")
    assert len(arrays) == 11
    for name, array in arrays.items():
        same(array, BASE.astype(name))


def test_views_containers_and_numbers():
    base = BASE.astype(np.float32)
    expected = {
        "transposed": base.T,
        "sliced": base[1:, 1::2],
        "expanded": np.tile(base[1], (3, 1)),
        "scalar": base[2, 3],
        "empty": base[:0],
        "negated": -base,
        "parameter": base,
        "nested.pair.0": base[0],
        "nested.pair.1.0": base[1],
        "scale": 0.125,
        "lengths": [3, 1],
    }
    arrays = dumps.load_all(TORCH_FILES / "views.pt")
    assert list(arrays) == list(expected)
    for name, array in arrays.items():
        same(array, expected[name])
    same(dumps.load(TORCH_FILES / "state_dict.pt", name="weight"), base)


def test_a_torch_file_is_known_by_its_content(tmp_path):
    (path := tmp_path / "pytorch_model.bin").write_bytes(zipped(ONE))
    same(dumps.load(path), BASE.astype(bfloat16))


def test_a_tensor_saved_from_an_npu(tmp_path):
    rebuilt = TENSOR.replace(
        b"torch._utils\n_rebuild_tensor_v2", b"torch_npu.utils.storage\n_rebuild_npu_tensor"
    ).replace(b"tR.", b"ctorch_npu.npu._format\nFormat\nK\x1d\x85RtR.")
    assert b"Format" in rebuilt
    (path := tmp_path / "x.pt").write_bytes(zipped(ONE | {"one/data.pkl": rebuilt}))
    same(dumps.load(path), BASE.astype(bfloat16))


@pytest.mark.parametrize("file", ["mixed.pt", "mixed_5.pt"])
def test_tensors_load_beside_what_cannot_be_read(file):
    readable = ["tensor", "parameter", "array", "fortran", "by_default.1.k", "0.5"]
    expected = {f"readable.{name}": BASE.astype(np.float32) for name in readable}
    for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"):
        expected[f"float8.float8_{name}"] = (2 ** (BASE % 6)).astype(f"float8_{name}")
    expected["scale"] = np.float32(0.125)
    with pytest.warns(UserWarning, match=r"left out: complex: .* \(4 more"):
        arrays = dumps.load_all(TORCH_FILES / file)
    assert list(arrays) == list(expected)
    for name, array in arrays.items():
        same(array, expected[name])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("complex", "its type, torch.ComplexFloatStorage, is not read"),
        ("sparse", r"it is a sparse tensor; save its \.to_dense"),
        ("quantized", "it is a quantized tensor"),
        ("meta", "it is a tensor on the meta device"),
        ("words", "it is a NumPy array of something other than real numbers"),
        ("options", "its pickle asks for 'argparse.Namespace', which is never run"),
        ("device", "its pickle asks for 'torch.device'"),
    ],
)
def test_asking_for_an_unreadable_item_names_its_cause(name, cause):
    with pytest.raises(ValueError, match=f"mixed.pt: {name}: {cause}"):
        dumps.load(TORCH_FILES / "mixed.pt", name=name)
    with pytest.raises(ValueError, match=cause):
        dumps.load_all(TORCH_FILES / "mixed.pt", only=["scale", name])


def test_a_lost_storage_spares_the_other_tensors(tmp_path):
    members = unzipped(TORCH_FILES / "types.pt")
    del members["types/data/0"]
    (path := tmp_path / "x.pt").write_bytes(zipped(members))
    same(dumps.load(path, name="int8"), BASE.astype(np.int8))
    with pytest.raises(ValueError, match=r"float16: .*lacks 'data/0'"):
        dumps.load(path, name="float16")


def test_long_lists_and_keys_spare_the_other_items(tmp_path):
    data = pickle.dumps({"ids": [7] * 70_000, "a prompt " * 99: "text", "scale": 0.5}, 2)
    (path := tmp_path / "x.pt").write_bytes(zipped(ONE | {"one/data.pkl": data}))
    arrays = dumps.load_all(path)
    assert (list(arrays), arrays["ids"].shape) == (["ids", "scale"], (70_000,))


def test_keys_of_one_spelling_are_both_kept(tmp_path):
    data = pickle.dumps({1: 1.0, "1": 2.0, "a": {"b": 3}, "a.b": 4}, 2)
    (path := tmp_path / "x.pt").write_bytes(zipped(ONE | {"one/data.pkl": data}))
    with pytest.warns(UserWarning, match="a.b: two items of the file have this name"):
        assert dumps.load_all(path) == {"1": 1.0, "1#1": 2.0}


def test_what_torch_saves_beyond_tensors_is_refused():
    refused_in_little_memory(TORCH_FILES / "module.pt", "Linear', which is never run")
    refused_in_little_memory(TORCH_FILES / "legacy.pt", "since torch 1.6")


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_call_in_a_pickle_is_never_made(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    data = zipped(ONE | {"one/data.pkl": pickle.dumps(MakesAFolder(), protocol)})
    (path := tmp_path / "x.pt").write_bytes(data)
    refused_in_little_memory(path, "mkdir', which is never run")
    assert not (tmp_path / "made").exists()


def doubled(levels, leaf):
    for _ in range(levels):
        leaf = [leaf, leaf]
    return pickle.dumps(leaf, 2)


ABSURD = {
    "past its storage": (TENSOR.replace(SHAPE, b"K\x05K\x06\x86"), "reaches past its 48 bytes"),
    "negative stride": (TENSOR.replace(STRIDES, b"J\xff\xff\xff\xffK\x01\x86"), "malformed"),
    "one value, expanded": (
        TENSOR.replace(SHAPE + STRIDES, MILLION * 2 + b"\x86K\0K\0\x86"),
        "2,000,000,000,000 bytes of tensors",
    ),
    "one value, expanded within the limit": (
        TENSOR.replace(SHAPE + STRIDES, MILLION + b"M\xe8\x03\x86K\0K\0\x86"),
        "would grow to 2,000,000,000",
    ),
    "huge string": (b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b"x.", "malformed"),
    "huge memo": (b"\x80\x02Nr\xff\xff\xff\x7f.", "no tensors"),
    "nested key": (b"\x80\x02})" + b"\x85" * 20_000 + b"Ns.", "no tensors"),
    "encodes a tuple": (b"\x80\x02c_codecs\nencode\n)" + b"\x85" * 9999 + b"N\x86R.", "malformed"),
    "holds itself": (b"\x80\x02]q\0h\0a.", "characters in a name"),
    "doubles at each level": (doubled(60, [1] * 50), "entries"),
    "repeats a long list": (doubled(14, [1] * 30_000), "entries"),
    "instance": (b"(icollections\nOrderedDict\n.", "uses INST"),
    "calls a type": (b"\x80\x02ctorch\nfloat32\n)R.", "malformed"),
    "too long": (b"\x80\x02" + b"N0" * 2000, "pickled items"),
    "cut short": (TENSOR[:-9], "malformed"),
}


@pytest.mark.parametrize(("data", "message"), ABSURD.values(), ids=ABSURD)
def test_absurd_pickles_are_refused(tmp_path, monkeypatch, data, message):
    if message == "pickled items":
        monkeypatch.setattr(unpickling, "MAX_STEPS", 1000)
    archive = zipped(ONE | {"one/data.pkl": data}, zipfile.ZIP_DEFLATED)
    (path := tmp_path / "x.pt").write_bytes(archive)
    refused_in_little_memory(path, message)


def test_missing_or_foreign_storage_is_refused(tmp_path):
    path = tmp_path / "x.pt"
    path.write_bytes(zipped({name: data for name, data in ONE.items() if name != "one/data/0"}))
    refused_in_little_memory(path, "lacks 'data/0'")
    path.write_bytes(zipped(ONE | {"one/byteorder": b"big"}))
    refused_in_little_memory(path, "big-endian")
    path.write_bytes(zipped({"one/version": b"3"}))
    refused_in_little_memory(path, "truncated or damaged .*0 data.pkl files")
