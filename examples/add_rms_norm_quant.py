"""AddRmsNorm with dynamic int8 quantisation: `python -m examples.add_rms_norm_quant`.

For each row, `x = x1 + x2` is normalised by its root mean square and multiplied by `gamma`. The
result is divided by a scale that brings its largest magnitude to 127, and rounded to int8.
"""

import numpy as np

from npu_model import check, estimate, execute
from npu_model.tile import Builder

EPSILON = 1e-6
# A core takes rows eight at a time, so that their scales fill a 32-byte block of its own.
GROUP = 8
# The scale of a row of zeros, which would otherwise be divided by 0.
LEAST_SCALE = 1e-30


def definition(x1, x2, gamma):
    """The sum, the int8 values before they are rounded, and the scales, in float64."""
    x = x1.astype(np.float64) + x2
    normed = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + EPSILON) * gamma
    scale = np.maximum(np.abs(normed).max(axis=1) / 127, LEAST_SCALE)
    return x, normed / scale[:, None], scale


class AddRmsNormQuant:
    def __init__(self, rows, width, chip):
        if rows < 1 or rows % GROUP or width % 32 or not 0 < width <= 4096:
            raise ValueError(
                f"rows must be a multiple of {GROUP}, and width one of 32 up to 4096; "
                f"got {rows} and {width}"
            )
        b = self.b = Builder(chip)
        self.rows, self.width = rows, width
        self.x1, self.x2 = (b.input(name, (rows, width), "float16") for name in ("x1", "x2"))
        self.gamma = b.input("gamma", width, "float16")
        self.x, self.y = (
            b.output("x", (rows, width), "float16"),
            b.output("y", (rows, width), "int8"),
        )
        self.scale = b.output("scale", rows, "float32")
        self.loads = b.queue("loads", width, "float16", producer="MTE2", consumer="V", depth=4)
        self.sums = b.queue("sums", width, "float16", producer="V", consumer="MTE3", depth=2)
        self.bytes = b.queue("bytes", width, "int8", producer="V", consumer="MTE3", depth=2)
        self.row, self.work, self.weights = (
            b.buffer(name, width, "float32") for name in ("row", "work", "weights")
        )
        self.halves = b.buffer("halves", width, "float16")
        self.scales = b.buffer("scales", GROUP, "float32")

    def program(self):
        b, groups = self.b, self.rows // GROUP
        cores = min(groups, b.chip.vector_cores)
        for core in range(cores):
            with b.vector_core(core):
                self.load(self.weights, self.gamma)
                for turn in b.repeat(len(range(core, groups, cores))):
                    first = (turn * cores + core) * GROUP
                    for n in b.repeat(GROUP):
                        self.add((first + n) * self.width)
                        self.normalise()
                        b.set_value(self.scales, n, self.quantise((first + n) * self.width))
                    b.flag("S", "MTE3")
                    b.data_copy(self.scale[first], self.scales, GROUP)
                    b.flag("MTE3", "S")
        return b.finish(name="add_rms_norm_quant")

    def load(self, dst, src):
        self.b.data_copy(loaded := self.loads.alloc_tensor(), src, self.width)
        self.loads.en_que(loaded)
        self.b.cast(dst, self.loads.de_que(), self.width)
        self.loads.free_tensor(loaded)

    def store(self, dst, src, queue):
        self.b.cast(result := queue.alloc_tensor(), src, self.width)
        queue.en_que(result)
        self.b.data_copy(dst, queue.de_que(), self.width)
        queue.free_tensor(result)

    def add(self, at):
        with self.b.stage("add"):
            self.load(self.row, self.x1[at])
            self.load(self.work, self.x2[at])
            self.b.add(self.row, self.row, self.work, self.width)
            self.store(self.x[at], self.row, self.sums)

    def normalise(self):
        b, row, work, width = self.b, self.row, self.work, self.width
        with b.stage("normalise"):
            b.mul(work, row, row, width)
            b.reduce_sum(work, work, work, width)
            b.flag("V", "S")
            b.muls(row, row, 1 / (b.get_value(work) / width + EPSILON).sqrt(), width)
            b.mul(row, row, self.weights, width)

    def quantise(self, at):
        """Stores the row as int8, and returns its scale."""
        b, row, work, width = self.b, self.row, self.work, self.width
        with b.stage("quantise"):
            b.abs(work, row, width)
            b.reduce_max(work, work, work, width)
            b.maxs(work, work, 127 * LEAST_SCALE, 1)
            b.flag("V", "S")
            scale = b.get_value(work) / 127
            b.muls(row, row, 1 / scale, width)
            # Only float16 casts to int8. Whole numbers pass through it unchanged, so rounding
            # to int32 first keeps the value from being rounded twice.
            b.cast(whole := work.reinterpret_cast("int32"), row, width, round_mode="rint")
            b.cast(row, whole, width)
            b.cast(self.halves, row, width)
            self.store(self.y[at], self.halves, self.bytes)
        return scale


def build_program(rows, width, *, chip):
    return AddRmsNormQuant(rows, width, chip).program()


def normal_inputs(rows, width):
    rng = np.random.default_rng(0)
    shapes = {"x1": (rows, width), "x2": (rows, width), "gamma": width}
    return {name: rng.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}


if __name__ == "__main__":
    inputs = normal_inputs(128, 1024)
    for chip in ("310P3", "910B3", "950PR"):
        program = build_program(128, 1024, chip=chip)
        error = np.abs(np.asarray(execute(program, inputs)["y"]) - definition(**inputs)[1]).max()
        print(
            f"{chip}: at most {error:.4f} of a step from NumPy, {len(check(program))} findings, "
            f"{estimate(program).time_us:.1f} us"
        )
