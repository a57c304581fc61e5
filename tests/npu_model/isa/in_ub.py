"""Runs some calls on arrays in UB, for the tests of the calls that work across lanes."""

import numpy as np

from npu_model import EXACT, check, estimate, execute
from npu_model.ir.expansion import Expansion
from npu_model.ir.table import expanded
from npu_model.sim.execute.executor import run_steps
from npu_model.sim.execute.steps import Steps
from npu_model.tile import Builder

P310, A2, A950 = CHIPS = "310P3", "910B3", "950PR"


def program_of(chip, calls, arrays):
    """Loads each array into a buffer, makes `calls(b, *buffers)`, and stores every buffer."""
    b = Builder(chip)
    words = [array.nbytes // 4 for array in arrays]
    buffers = [b.buffer(f"ub{n}", size, "int32") for n, size in enumerate(words)]
    for n, size in enumerate(words):
        b.data_copy(buffers[n], b.input(f"in{n}", size, "int32"), size)
    b.flag("MTE2", "V")
    b.flag("MTE2", "S")
    calls(b, *(ub.reinterpret_cast(a.dtype) for ub, a in zip(buffers, arrays, strict=True)))
    b.flag("V", "MTE3")
    b.flag("S", "MTE3")
    for n, size in enumerate(words):
        b.data_copy(b.output(f"out{n}", size, "int32"), buffers[n], size)
    return b.finish()


def inputs_of(arrays):
    return {f"in{n}": array.ravel().view(np.int32) for n, array in enumerate(arrays)}


def run(chip, calls, *arrays, fast=False):
    """The arrays after the calls, which must pass `check` and take some time."""
    program = program_of(chip, calls, arrays)
    assert [str(hazard) for hazard in check(program)] == []
    assert estimate(program).time_us > 0
    if fast:
        recording, kinds = program.recording, {}
        table = expanded(recording, list(recording.streams), Expansion())
        steps = Steps(table, np.arange(len(table)), kinds, fast=True)
        outputs = run_steps(recording, inputs_of(arrays), [steps], kinds, EXACT)
    else:
        outputs = execute(program, inputs_of(arrays))
    return [
        np.asarray(outputs[f"out{n}"]).view(a.dtype).reshape(a.shape) for n, a in enumerate(arrays)
    ]


def findings(chip, calls, *arrays):
    return [hazard.kind for hazard in check(program_of(chip, calls, arrays))]


def values(dtype, count, seed=0):
    """Floats of mixed sizes, whose sum shows its order; or integers over their whole range."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, count, dtype, endpoint=True)
    return (rng.standard_normal(count) * 2.0 ** rng.integers(-4, 4, count)).astype(dtype)


def bits(array):
    return np.ascontiguousarray(array).view(f"uint{8 * array.dtype.itemsize}")


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(bits(found), bits(np.asarray(expected, found.dtype)))


def lanes_in(mask, full):
    """Which lanes a count or a pair of words selects."""
    word = (1 << mask) - 1 if isinstance(mask, int) else mask[0] | mask[1] << 64
    return np.array([word >> lane & 1 for lane in range(full)], bool)


def repeat_of(array, number, block_stride=1, repeat_stride=8, lanes=None):
    """The elements of one repeat, by the manual's rule for strides."""
    block = 32 // array.itemsize
    lane = np.arange(8 * block if lanes is None else lanes)
    return array[(number * repeat_stride + lane // block * block_stride) * block + lane % block]
