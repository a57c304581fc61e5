"""Runs a few vector calls on arrays in UB, and gives NumPy's view of masks and strides."""

from unittest import mock

import numpy as np

from npu_model import check, estimate, execute
from npu_model.sim.execute import executor
from npu_model.tile import Builder

CHIPS = {"310P": "310P3", "A2": "910B3", "950": "950PR"}


def program_of(family, record, **arrays):
    """Each array is loaded, `record(b, *tensors)` runs, and each array is stored."""
    b = Builder(CHIPS[family])
    sizes = {name: -(-array.nbytes // 32) * 16 for name, array in arrays.items()}
    local = {name: b.buffer(name, size, "float16") for name, size in sizes.items()}
    with b.vector_core(0):
        for name, size in sizes.items():
            b.data_copy(local[name], b.input(f"{name}_in", size, "float16"), size)
        b.pipe_barrier("ALL")
        record(b, *(local[name].reinterpret_cast(array.dtype) for name, array in arrays.items()))
        b.pipe_barrier("ALL")
        for name, size in sizes.items():
            b.data_copy(b.output(f"{name}_out", size, "float16"), local[name], size)
    return b.finish()


def run(family, record, *, fast=False, **arrays):
    """The first array afterwards. The program must pass `check`, and take some time."""
    program = program_of(family, record, **arrays)
    assert list(check(program)) == []
    assert estimate(program).time_us > 0
    inputs = {
        f"{name}_in": np.pad(array.view(np.uint8), (0, -array.nbytes % 32)).view(np.float16)
        for name, array in arrays.items()
    }
    with mock.patch.object(executor, "_ELEMENTS_FOR_FAST_STEPS", 0 if fast else 2**62):
        outputs = execute(program, inputs, arithmetic=program.chip.arithmetic)
    name, first = next(iter(arrays.items()))
    return np.asarray(outputs[f"{name}_out"]).view(first.dtype)[: first.size]


def findings(family, record, *dtypes, size_bytes=8192):
    """What `check` says of calls on buffers of these types, or the words of a refusal."""
    arrays = {f"t{n}": np.zeros(size_bytes, np.uint8).view(t) for n, t in enumerate(dtypes)}
    try:
        return " ".join(map(str, check(program_of(family, record, **arrays))))
    except (TypeError, ValueError) as error:
        return str(error)


def sample(dtype, size, seed=0):
    """Integers from the whole range with both ends, or floats of moderate size."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind not in "iu":
        return (rng.standard_normal(size) * 4).astype(dtype)
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = rng.integers(least, most, size, dtype, endpoint=True)
    values[rng.choice(size, 2, replace=False)] = least, most
    return values


def places(dtype, lanes, repeats, block_stride, repeat_stride):
    """The elements that some lanes of each repeat stand for."""
    block = 32 // np.dtype(dtype).itemsize
    lane, repeat = np.asarray(lanes)[None], np.arange(repeats)[:, None]
    return ((repeat * repeat_stride + lane // block * block_stride) * block + lane % block).ravel()


def words(lanes):
    bits = sum(1 << int(lane) for lane in lanes)
    return [bits % 2**64, bits >> 64]


def assert_same(actual, expected):
    """Equal in type and bits, except that any NaN is as good as another."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.dtype == expected.dtype
    bits = f"uint{8 * actual.itemsize}"
    with np.errstate(invalid="ignore"):
        numbers = (actual == actual) | (expected == expected)
    np.testing.assert_array_equal(actual.view(bits)[numbers], expected.view(bits)[numbers])
