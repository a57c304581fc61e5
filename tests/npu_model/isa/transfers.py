"""Small programs around one call, for the tests of the copies and the cube."""

import ml_dtypes  # noqa: F401  (it gives NumPy the name "bfloat16")
import numpy as np

from npu_model import check, estimate, execute
from npu_model.sim.execute import executor
from npu_model.tile import Builder

CHIPS = ("310P3", "910B3", "950PR")


def random(dtype, *shape, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape).astype(dtype)


def whole(dtype, *shape, seed=0):
    """Values whose products and sums are exact in any order."""
    if np.dtype(dtype).kind in "iu":
        return random(dtype, *shape, seed=seed)
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype)


def same_bits(got, expected):
    got, expected = np.asarray(got), np.ascontiguousarray(expected)
    assert got.dtype == expected.dtype
    as_bits = f"u{got.dtype.itemsize}"
    np.testing.assert_array_equal(got.ravel().view(as_bits), expected.ravel().view(as_bits))


def kinds(b):
    """The kinds of error in a program."""
    return {hazard.kind for hazard in check(b.finish()) if hazard.severity == "error"}


def fractals(matrix, order):
    """A matrix, padded with zeros to fractals of 16 rows by 32 bytes, in "ZZ" or "NZ" order."""
    width = 32 // matrix.dtype.itemsize
    padded = np.pad(matrix, [(0, -matrix.shape[0] % 16), (0, -matrix.shape[1] % width)])
    grid = padded.reshape(-1, 16, padded.shape[1] // width, width)
    return grid.transpose((0, 2, 1, 3) if order == "ZZ" else (2, 0, 1, 3)).ravel()


class Rig(Builder):
    """A builder that keeps its inputs' values, and drains its pipes after each helper."""

    def __init__(self, chip):
        super().__init__(chip)
        self.values = {}

    def given(self, array):
        self.values[name := f"input {len(self.values)}"] = array
        return self.input(name, array.shape, array.dtype)

    def holding(self, array, memory="UB"):
        source = self.given(array)
        if memory in ("L0A", "L0B", "BT", "FB"):
            source = self.holding(array, "L1")
        local = self.buffer(f"{memory} {len(self.values)}", array.size, array.dtype, memory=memory)
        if memory in ("L0A", "L0B"):
            self.load_data(local, source, array.nbytes // 512)
        else:
            self.data_copy(local, source, array.size)
        self.pipe_barrier("ALL")
        return local

    def out(self, local, count):
        """Stores a buffer as the output y."""
        self.pipe_barrier("ALL")
        self.data_copy(self.output("y", count, local.dtype), local, count)

    def factors(self, a, b):
        """Two matrices in L0A and L0B, as Mmad reads them."""
        left = self.holding(fractals(a, self.chip["l0a_layout"]), "L0A")
        return left, self.holding(fractals(b.T, "NZ"), "L0B")

    def sums(self, m, n, dtype, name="sums"):
        return self.buffer(name, -(-m // 16) * -(-n // 16) * 256, dtype, memory="L0C")

    def product(self, a, b):
        """`a @ b` in L0C."""
        (m, k), n = a.shape, b.shape[1]
        c = self.sums(m, n, "int32" if a.dtype.kind in "iu" else "float32")
        self.mmad(c, *self.factors(a, b), m, n, k)
        self.pipe_barrier("ALL")
        return c

    def run(self):
        """The output y of a program that must be free of errors, and take some time."""
        program = self.finish()
        assert [str(hazard) for hazard in check(program) if hazard.severity == "error"] == []
        assert estimate(program).time_us > 0
        return np.asarray(execute(program, self.values)["y"])


def use_fast_steps(monkeypatch):
    monkeypatch.setattr(executor, "_ELEMENTS_FOR_FAST_STEPS", 0)
