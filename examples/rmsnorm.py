"""RMSNorm over fp16 rows, as a kernel of one's own: `npu-model replay rmsnorm:KERNEL`."""

import dataclasses

import numpy as np

from npu_model import EXACT, Kernel
from npu_model.tile import Builder

EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class Problem:
    rows: int
    width: int

    def __post_init__(self):
        if self.width % 64 or not 0 < self.width <= 4096:
            raise ValueError(f"width must be a multiple of 64 up to 4096; got {self.width}")


def definition(x):
    x = np.asarray(x, np.float64)
    return x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + EPSILON)


def reference(x, *, tiling=None, arithmetic=EXACT):
    ar, (rows, width) = arithmetic, x.shape
    total = ar.tree_sum(ar.tree_sum(ar.mul(x, x).reshape(rows, width // 64, 64)))
    factor = ar.divide(1, ar.sqrt(ar.add(ar.divide(total, width), EPSILON)))
    return ar.narrow(ar.mul(x, factor[:, None]), "float16")


def build_program(problem, *, chip, tiling=None):
    b, (rows, width) = Builder(chip), dataclasses.astuple(problem)
    x, y = b.input("x", (rows, width), "float16"), b.output("y", (rows, width), "float16")
    loads = b.queue("loads", width, "float16", producer="MTE2", consumer="V", depth=2)
    stores = b.queue("stores", width, "float16", producer="V", consumer="MTE3", depth=2)
    row, sums = b.buffer("row", width, "float32"), b.buffer("sums", width, "float32")
    cores = min(rows, b.chip.vector_cores)
    for core in range(cores):
        with b.vector_core(core):
            for i in b.repeat(len(range(core, rows, cores))):
                at = (i * cores + core) * width
                with b.stage("load"):
                    b.data_copy(loaded := loads.alloc_tensor(), x[at], width)
                    loads.en_que(loaded)
                    b.cast(row, loads.de_que(), width)
                    loads.free_tensor(loaded)
                with b.stage("sum"):
                    b.mul(sums, row, row, width)
                    b.whole_reduce_sum(sums, sums, 64, width // 64)
                    b.whole_reduce_sum(sums, sums, width // 64)
                    b.flag("V", "S")
                with b.stage("scale"):
                    b.muls(row, row, 1 / (b.get_value(sums) / width + EPSILON).sqrt(), width)
                    b.cast(result := stores.alloc_tensor(), row, width)
                    stores.en_que(result)
                    b.data_copy(y[at], stores.de_que(), width)
                    stores.free_tensor(result)
    return b.finish(name="rmsnorm")


def normal_rows():
    return {"x": np.random.default_rng(0).standard_normal((100, 768)).astype(np.float16)}


KERNEL = Kernel(
    name="rmsnorm",
    definition=definition,
    reference=reference,
    stages={},
    build_program=build_program,
    cases={"normal": normal_rows},
    outputs=("y",),
    problem_of=lambda inputs: Problem(*inputs["x"].shape),
)
