"""Seeded damage: a reader gives arrays or a ValueError that names the file, and nothing else."""

import zipfile

import numpy as np
import pytest

from npu_model import dumps
from tests.npu_model.dumps.samples import (
    BASE,
    TORCH_FILES,
    as_npy,
    head,
    printed,
    unzipped,
    zipped,
)

VIEWS, TYPES, MIXED = (unzipped(TORCH_FILES / f"{x}.pt") for x in ("views", "types", "mixed"))
NPY = as_npy(BASE.astype(np.float16))
TEXT = head(0) + printed(BASE.astype(np.float16)) + printed(BASE[0] / 8, desc=8)
# The suffix, the bytes to damage, and what wraps them so that no checksum hides the damage.
TARGETS = {
    "npy": (".npy", NPY, bytes),
    "npz": (".npz", zipped({"x.npy": NPY}, zipfile.ZIP_DEFLATED), bytes),
    "pt": (".pt", (TORCH_FILES / "one.pt").read_bytes(), bytes),
    "views": (".pt", VIEWS["views/data.pkl"], lambda x: zipped(VIEWS | {"views/data.pkl": x})),
    "types": (".pt", TYPES["types/data.pkl"], lambda x: zipped(TYPES | {"types/data.pkl": x})),
    "mixed": (".pt", MIXED["mixed/data.pkl"], lambda x: zipped(MIXED | {"mixed/data.pkl": x})),
    "safetensors": (".safetensors", (TORCH_FILES / "types.safetensors").read_bytes(), bytes),
    "text": (".txt", TEXT.encode(), bytes),
}
PIECES = (
    b"\xff" * 4,
    bytes(4),
    b"9" * 20,
    b"-",
    b"[",
    b"]",
    b",",
    b"\n",
    b"(",
    b")",
    b"R",
    b"h\x05",
)


def damaged(whole, rng):
    data = bytearray(whole)
    for _ in range(rng.integers(1, 4)):
        at, other = rng.integers(len(data), size=2)
        piece, span = PIECES[rng.integers(len(PIECES))], rng.integers(1, 12)
        match rng.integers(5):
            case 0:
                data[at] ^= 1 << rng.integers(8)
            case 1:
                data[at : at + len(piece)] = piece
            case 2:
                data[at:at] = piece
            case 3:
                del data[at : at + span]
            case 4:
                data[at:at] = data[other : other + span]
    return bytes(data)


@pytest.mark.filterwarnings("error", "ignore:part of .* was left out")
@pytest.mark.parametrize("rounds", [250, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", TARGETS)
def test_damage_is_refused_or_reads_as_arrays(tmp_path, target, rounds):
    suffix, whole, wrap = TARGETS[target]
    path, rng, messages = tmp_path / f"x{suffix}", np.random.default_rng(rounds), []
    for _ in range(rounds):
        path.write_bytes(wrap(damaged(whole, rng)))
        try:
            assert all(isinstance(x, np.ndarray) for x in dumps.load_all(path).values())
        except ValueError as error:
            messages.append(str(error))
    assert all(str(path) in message for message in messages)
    # Damage to one call of a log spares the other, so few logs are refused.
    assert (0 if target == "text" else rounds // 4) < len(messages) <= rounds


@pytest.mark.filterwarnings("ignore:part of .* was left out")
@pytest.mark.parametrize("target", TARGETS)
def test_no_truncated_file_gives_wrong_values(tmp_path, target):
    suffix, whole, wrap = TARGETS[target]
    (path := tmp_path / f"x{suffix}").write_bytes(wrap(whole))
    clean = dumps.load_all(path)
    for size in range(0, len(whole), 1 + len(whole) // 150):
        path.write_bytes(wrap(whole[:size]))
        try:
            arrays = dumps.load_all(path)
        except ValueError:
            continue
        # A log that ends between two calls is whole as far as it goes.
        assert target == "text"
        assert all(np.array_equal(array, clean[name]) for name, array in arrays.items())
