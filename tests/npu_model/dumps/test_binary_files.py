"""Raw, .npy, .npz and safetensors files, and the layouts."""

import ast
import re
import zipfile

import numpy as np
import pytest
from ml_dtypes import bfloat16

from npu_model import dumps
from npu_model.dumps import binary
from tests.npu_model.dumps.samples import (
    BASE,
    TORCH_FILES,
    as_npy,
    refused_in_little_memory,
    same,
    zipped,
)

EVERY_PATTERN = np.arange(2**16, dtype=np.uint16).reshape(256, 256)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("suffix", [".bin", ".npy"])
def test_every_16_bit_pattern_survives_saving(tmp_path, dtype, suffix):
    values = EVERY_PATTERN.view(dtype).T
    dumps.save(path := tmp_path / f"x{suffix}", values)
    assert path.read_bytes().endswith(EVERY_PATTERN.T.astype("<u2").tobytes())
    same(dumps.load(path, dtype=dtype, shape=(256, 256)), values)


@pytest.mark.parametrize("value", [np.float32(2.5), np.zeros((0, 3)), BASE.astype(">i4"), BASE > 3])
def test_saved_npy_files_are_numpys(tmp_path, value):
    dumps.save(path := tmp_path / "x.npy", value)
    np.testing.assert_array_equal(np.load(path), value)
    same(dumps.load(path), np.load(path))


def test_a_refused_save_leaves_nothing(tmp_path):
    with pytest.raises(ValueError, match=r"one of \.bin, \.npy; got '\.txt'"):
        dumps.save(tmp_path / "x.txt", BASE)
    with pytest.raises(ValueError, match="dtype must be one of"):
        dumps.save(tmp_path / "x.npy", [None])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("half", np.float16),
        ("DT_FLOAT16", np.float16),
        ("bfloat16_t", bfloat16),
        ("torch.bfloat16", bfloat16),
        ("BF16", bfloat16),
        ("float", np.float32),
        ("int32_t", np.int32),
        (">f4", ">f4"),
    ],
)
def test_types_are_named_as_each_tool_names_them(tmp_path, name, dtype):
    BASE.astype(dtype).tofile(path := tmp_path / "x.bin")
    same(dumps.load(path, dtype=name, shape=(-1, 6)), BASE.astype(np.dtype(dtype).type))


@pytest.mark.parametrize("stored", [bfloat16, np.uint16, np.int16])
def test_bfloat16_reads_however_numpy_holds_it(tmp_path, stored):
    values = BASE.astype(bfloat16)
    np.save(tmp_path / "x.npy", values.view(stored))
    np.savez_compressed(tmp_path / "x.npz", x=values.view(stored))
    for name in ("x.npy", "x.npz"):
        same(dumps.load(tmp_path / name, dtype="bfloat16"), values)


@pytest.mark.parametrize(
    ("dtype", "layout", "width"),
    [
        ("float16", "NZ", 16),
        ("float32", "fractal_nz", 16),
        ("float32", "NZ8", 8),
        ("int8", "NZ", 32),
    ],
)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (16, 32), (19, 37), (33, 5)])
def test_nz_follows_the_address_formula(tmp_path, dtype, layout, width, rows, columns):
    values = np.random.default_rng(0).integers(0, 99, (2, rows, columns)).astype(dtype)
    padded_rows = -(-rows // 16) * 16
    memory = np.full((2, -(-columns // width) * width * padded_rows), -1, dtype)
    m, n = np.indices((rows, columns))
    memory[:, (n // width * padded_rows + m) * width + n % width] = values
    memory.tofile(tmp_path / "x.bin")
    np.save(tmp_path / "x.npy", memory.reshape(2, -1, padded_rows // 16, 16, width))
    for name in ("x.bin", "x.npy"):
        same(dumps.load(tmp_path / name, dtype=dtype, shape=values.shape, layout=layout), values)


def test_padding_of_rows_is_dropped(tmp_path):
    np.pad(BASE, ((0, 0), (0, 10)), constant_values=-1).tofile(path := tmp_path / "x.bin")
    same(dumps.load(path, dtype="int64", shape=(-1, 6), row_pitch=16), BASE)


@pytest.mark.parametrize(
    ("count", "reading"),
    [
        (20 * 24 * 2, "float32 or int32 of shape (20, 24)"),
        (32 * 32, "float16 or bfloat16 of shape (20, 24) in layout NZ"),
        (20 * 32, "float16 or bfloat16 of shape (20, 24) with row_pitch 32"),
        (19 * 24, "float16 or bfloat16 of shape (19, 24)"),
        (479, "float16 or bfloat16 of shape (479,)"),
    ],
)
def test_a_wrong_size_lists_readings_that_all_fit(tmp_path, count, reading):
    np.zeros(count, np.float16).tofile(path := tmp_path / "x.bin")
    with pytest.raises(ValueError, match="takes 960 bytes") as caught:
        dumps.load(path, dtype="float16", shape=(20, 24))
    assert reading in str(caught.value)
    pattern = r"(\w+) or \w+ of shape (\(.*?\))(?: in layout (\w+))?(?: with row_pitch (\d+))?"
    for dtype, shape, layout, pitch in re.findall(pattern, str(caught.value)):
        more = {"layout": layout or "ND", "row_pitch": int(pitch) if pitch else None}
        dumps.load(path, dtype=dtype, shape=ast.literal_eval(shape), **more)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("x.bin", {}, "give a dtype.*192 bytes"),
        ("x.bin", {"dtype": "fp17"}, "dtype must be one of"),
        ("x.bin", {"dtype": object}, "dtype must be one of"),
        ("x.bin", {"dtype": "int64", "shape": (-1, -1)}, "at most one -1"),
        ("x.bin", {"dtype": "int64", "shape": (-1, 5)}, "a multiple of 40 bytes"),
        ("x.bin", {"dtype": "int64", "shape": (10**9, 10**9)}, "has 192 bytes"),
        ("x.bin", {"dtype": "int64", "shape": "4,6"}, "shape must be whole numbers"),
        ("x.bin", {"dtype": "int64", "layout": "ZN"}, "layout must be one of ND, NZ"),
        ("x.bin", {"dtype": "int64", "layout": "NZ"}, "NZ needs the whole shape"),
        ("x.bin", {"shape": (4, 6), "row_pitch": 5}, "last size is from 0 to 5"),
        ("x.bin", {"shape": (4, 6), "row_pitch": 8, "layout": "NZ"}, "for the ND layout"),
        ("x.npy", {"dtype": "float64"}, "holds int64, not float64"),
        ("x.npy", {"shape": (6, 4)}, r"holds shape \(4, 6\), which does not make shape \(6, 4\)"),
        ("x.npz", {}, "several arrays; name one of a, b"),
        ("x.npz", {"name": "c"}, "no array 'c'; name one of a, b"),
        ("y.npy", {}, "does not exist"),
    ],
)
def test_wrong_arguments_are_named(tmp_path, name, arguments, message):
    BASE.tofile(tmp_path / "x.bin")
    np.save(tmp_path / "x.npy", BASE)
    np.savez(tmp_path / "x.npz", a=BASE, b=BASE)
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        dumps.load(tmp_path / name, **arguments)


@pytest.mark.parametrize("shape", [24, (4, 2, 3), (1, 4, 6), (2, 2, -1)])
def test_axes_of_a_typed_file_can_be_split_or_merged(tmp_path, shape):
    np.save(path := tmp_path / "x.npy", np.asfortranarray(BASE))
    same(dumps.load(path, shape=shape), BASE.reshape(shape))


def test_safetensors_from_torch():
    arrays = dumps.load_all(TORCH_FILES / "types.safetensors")
    assert len(arrays) == 11
    for name, array in arrays.items():
        same(array, BASE.astype(name))


def test_float8_safetensors_load_beside_a_type_that_does_not():
    with pytest.warns(UserWarning, match="complex is C64, which is not read"):
        arrays = dumps.load_all(TORCH_FILES / "float8.safetensors")
    assert len(arrays) == 5
    for name, array in arrays.items():
        same(array, (2 ** (BASE % 6)).astype(name))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("suffix", [".bin", ".npy"])
def test_every_float8_pattern_survives_saving(tmp_path, dtype, suffix):
    values = np.arange(256, dtype=np.uint8).view(dtype)
    dumps.save(path := tmp_path / f"x{suffix}", values)
    same(dumps.load(path, dtype=dtype), values)


def test_an_archive_with_a_pickled_member_gives_the_others(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=BASE, options=None)
    same(dumps.load(path, name="x"), BASE)
    with pytest.raises(ValueError, match="pickled objects"):
        dumps.load(path, name="options")


STATISTICS = '{"task": "statistics", "output": [{"shape": [2, 3], "Max": 0.5}]}\n'


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("dump.json", b"{}"),
        ("dump", STATISTICS.encode()),
        ("dump.dat", STATISTICS.encode("utf-16")),
        ("dump.dat", ("统计" + STATISTICS).encode("gbk")),
        ("saved_as_text.bin", b"1.000000000000000000e+00\n" * 4),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_is_never_offered_as_raw_floats(tmp_path, name, data, dtype):
    (path := tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match="it is text, not raw values"):
        dumps.load(path, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "data", "dtype"),
    [
        ("x.dat", b"<<" * 99, "float16"),
        ("x.dat", b"abc?" * 99, "float32"),
        ("x.dat", b"\xff\xfe" + bytes(range(256)), "float16"),
        ("x.bin", STATISTICS.encode(), "int8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_raw_values_may_have_printable_bytes(tmp_path, name, data, dtype):
    (path := tmp_path / name).write_bytes(data)
    assert dumps.load(path, dtype=dtype).tobytes() == data


def claiming(shape):
    return as_npy(np.zeros(9)).replace(b"(9,), }".ljust(len(shape) + 3), shape + b", }")


def safetensors_of(header, data=b""):
    return len(header).to_bytes(8, "little") + header + data


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x.npy", b"", "is empty"),
        ("x.npy", bytes(64), "not an .npy file"),
        ("x.npy", as_npy(BASE)[:-1], "too short for its shape"),
        ("x.npy", as_npy(BASE) * 2, "too long for one array"),
        ("x.npy", claiming(b"(9999999999999,)"), "too short for its shape"),
        ("x.npy", claiming(b"(-3, -3)"), "too short for its shape"),
        ("x.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff" + bytes(99), "bad header"),
        ("x.npy", as_npy(np.array([None])), "pickled objects"),
        ("x.npz", zipped({"x.npy": as_npy(BASE)}, zipfile.ZIP_BZIP2), "other than deflate"),
        ("x.npz", zipped({"a/x.npy": as_npy(BASE), "b/x.npy": as_npy(BASE)}), "two arrays"),
        ("x.npz", zipped({"notes.txt": b""}), "no .npy arrays"),
        ("x.pt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("x.safetensors", b"\xff" * 64, "truncated or damaged"),
        ("x.safetensors", safetensors_of(b"{}"), "no tensors"),
        (
            "x.safetensors",
            safetensors_of(b'{"x":{"dtype":"F32","shape":[99999999999],"data_offsets":[0,4]}}'),
            "truncated or damaged",
        ),
        (
            "x.safetensors",
            safetensors_of(b'{"x":{"dtype":"F4","shape":[2],"data_offsets":[0,1]}}', b"1"),
            "x is F4",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(tmp_path, name, data, message):
    (path := tmp_path / name).write_bytes(data)
    refused_in_little_memory(path, message)


def test_oversized_files_are_refused_unread(tmp_path, monkeypatch):
    with (path := tmp_path / "x.bin").open("wb") as file:
        file.truncate(2**32 + 2)
    refused_in_little_memory(path, "the limit is 4,294,967,296")
    np.savez_compressed(path := tmp_path / "x.npz", x=np.zeros(2**24, np.int8))
    monkeypatch.setattr(binary, "MAX_UNPACKED_BYTES", 2**24)
    refused_in_little_memory(path, "bytes once unpacked")


def test_a_small_archive_may_not_claim_gigabytes(tmp_path):
    data = bytearray(zipped({"x.npy": claiming(b"(250000000,)")}))
    size_field = data.index(b"PK\x01\x02") + 24
    data[size_field : size_field + 4] = (2_000_000_128).to_bytes(4, "little")
    (path := tmp_path / "x.npz").write_bytes(data)
    refused_in_little_memory(path, "would grow to 2,000,000,128")
