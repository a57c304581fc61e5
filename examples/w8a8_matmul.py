"""A W8A8 matmul with a bias and a scale for each output channel: `python w8a8_matmul.py`.

The cube sums int8 products in int32, and Fixpipe scales each column into float16. The weights are
stored as a linear layer has them, with one row for each channel.
"""

import itertools

import numpy as np

from npu_model import check, estimate, execute
from npu_model.tile import Builder

TILE, DEPTH = 128, 256


def reference(x, weights, bias, scales):
    # Fixpipe reads only the first 10 fraction bits of a scale.
    short = (scales.view(np.uint32) & 0xFFFF_E000).view(np.float32)
    sums = x.astype(np.int32) @ weights.T.astype(np.int32) + bias
    return (sums.astype(np.float32) * short).astype(np.float16)


class Matmul:
    """The tensors and queues, which every core has its own copy of."""

    def __init__(self, b, m, n, k):
        self.b, self.n, self.k = b, n, k
        self.factors = b.input("x", (m, k), "int8"), b.input("weights", (n, k), "int8")
        self.bias, self.scales = b.input("bias", n, "int32"), b.input("scales", n, "uint64")
        self.y = b.output("y", (m, n), "float16")

        def queue(name, count, dtype, memory, producer, consumer):
            pipes = {"producer": producer, "consumer": consumer}
            return b.queue(name, count, dtype, depth=2, memory=memory, **pipes)

        size = TILE * DEPTH
        self.panels = [queue(f"{x} in L1", size, "int8", "L1", "MTE2", "MTE1") for x in "AB"]
        self.steps = [queue(x, size, "int8", f"L0{x}", "MTE1", "M") for x in "AB"]
        self.biases = queue("bias in L1", TILE, "int32", "L1", "MTE2", "MTE1")
        self.tables = queue("bias table", TILE, "int32", "BT", "MTE1", "M")
        self.words = queue("scales in L1", TILE, "uint64", "L1", "MTE2", "FIX")
        self.sums = b.ring([b.buffer(f"C{i}", TILE**2, "int32", memory="L0C") for i in range(2)])

    def fetched(self, queue, source, count):
        self.b.data_copy(local := queue.alloc_tensor(), source, count)
        queue.en_que(local)
        return queue.de_que()

    def loaded(self, which, first, side, start, depth):
        """`side` rows of x or of the weights, `depth` wide, in L0A or L0B."""
        b, panels, steps = self.b, self.panels[which], self.steps[which]
        source = self.factors[which][first * self.k + start]
        b.copy_matrix(panel := panels.alloc_tensor(), source, side, depth, src_pitch=self.k)
        panels.en_que(panel)
        b.load_matrix(step := steps.alloc_tensor(), panels.de_que(), side, depth, src_rows=side)
        panels.free_tensor(panel)
        steps.en_que(step)
        return steps.de_que()

    def tile(self, rows, columns, *, row, column):
        b, c = self.b, self.sums.next()
        arrived = self.fetched(self.biases, self.bias[column], columns)
        bias = self.fetched(self.tables, arrived, columns)
        self.biases.free_tensor(arrived)
        scales = self.fetched(self.words, self.scales[column], columns)
        for start in range(0, self.k, DEPTH):
            depth = min(DEPTH, self.k - start)
            left = self.loaded(0, row, rows, start, depth)
            right = self.loaded(1, column, columns, start, depth)
            b.mmad(
                *(c, left, right, max(rows, 2), columns, depth),  # m = 1 would mean a plain vector
                init=not start,
                bias=None if start else bias,
                unit_flag=3 if start + depth == self.k else 2,  # 3 hands the sums to Fixpipe
            )
            b.pipe_barrier("M")
            self.steps[0].free_tensor(left)
            self.steps[1].free_tensor(right)
        self.tables.free_tensor(bias)
        target = self.y[row * self.n + column]
        b.fixpipe(target, c, rows, columns, dst_pitch=self.n, scale=scales, unit_flag=3)
        self.words.free_tensor(scales)


def build_program(m, n, k, *, chip="910B3"):
    """For A2 or the 950. The cube cores take the result's tiles in turn."""
    if n % 16 or min(m, n, k) < 1:
        raise ValueError(f"m, n and k must be positive, and n a multiple of 16; got {m, n, k}")
    b = Builder(chip)
    matmul, corners = Matmul(b, m, n, k), itertools.product(range(0, m, TILE), range(0, n, TILE))
    for number, (row, column) in enumerate(corners):
        with b.cube_core(number % b.chip.cube_cores):
            b.call(matmul.tile, min(TILE, m - row), min(TILE, n - column), row=row, column=column)
    return b.finish(name="w8a8_matmul")


def random_layer(m, n, k):
    rng = np.random.default_rng(0)
    return {
        "x": rng.integers(-128, 128, (m, k), np.int8),
        "weights": rng.integers(-128, 128, (n, k), np.int8),
        "bias": rng.integers(-50_000, 50_000, n, np.int32),
        "scales": rng.uniform(1e-5, 1e-4, n).astype(np.float32),
    }


def run(program, layer):
    # The low half of each 64-bit parameter holds the bits of its scale.
    words = layer["scales"].view(np.uint32).astype(np.uint64)
    return np.asarray(execute(program, {**layer, "scales": words})["y"])


if __name__ == "__main__":
    program, layer = build_program(512, 1024, 1024), random_layer(512, 1024, 1024)
    print("Equal to NumPy:", np.array_equal(run(program, layer), reference(**layer)))
    print(check(program))
    print(estimate(program))
