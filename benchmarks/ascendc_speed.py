"""Times `npu-model run`: after an edit, on a long launch, and on a kernel that reads its results.

    python benchmarks/ascendc_speed.py

Each is the whole command in a new process, with the caches that an earlier run has left. It is
also given as a ratio to `python -c "import jax"` in the same run.
"""

import os
import tempfile
from pathlib import Path

from command_speed import IMPORT, seconds
from timing import print_table, processor_name

ROUNDS = 2

# Adds two vectors on 40 cores, with 16 calls for each tile.
ADD = """
extern "C" __global__ __vector__ void add(GM_ADDR x, GM_ADDR y, GM_ADDR z, int tiles) {
    using namespace AscendC;
    TPipe pipe;
    TQue<TPosition::VECIN, 1> xs, ys;
    TQue<TPosition::VECOUT, 1> zs;
    pipe.InitBuffer(xs, 2, 1024), pipe.InitBuffer(ys, 2, 1024), pipe.InitBuffer(zs, 2, 1024);
    for (int tile = 0; tile < tiles; ++tile) {
        GlobalTensor<float> a, b, c;
        int start = (GetBlockIdx() * tiles + tile) * 256;
        a.SetGlobalBuffer((float*)x + start), b.SetGlobalBuffer((float*)y + start);
        c.SetGlobalBuffer((float*)z + start);
        auto u = xs.AllocTensor<float>(), v = ys.AllocTensor<float>();
        DataCopy(u, a, 256), DataCopy(v, b, 256);
        xs.EnQue(u), ys.EnQue(v);
        u = xs.DeQue<float>(), v = ys.DeQue<float>();
        auto w = zs.AllocTensor<float>();
        Add(w, u, v, 256);
        zs.EnQue(w), xs.FreeTensor(u), ys.FreeTensor(v);
        w = zs.DeQue<float>();
        DataCopy(c, w, 256);
        zs.FreeTensor(w);
    }
}
"""
CALLS_OF_A_TILE = 16

# Each dot product is read, and scales the row that the next one is taken with.
DEPENDENT = """
extern "C" __global__ __vector__ void dependent(GM_ADDR x, GM_ADDR y, int reads) {
    using namespace AscendC;
    TPipe pipe;
    LocalTensor<float> rows(TPosition::VECCALC, 0, 4096), row(TPosition::VECCALC, 16384, 64);
    LocalTensor<float> terms(TPosition::VECCALC, 16640, 64), sums(TPosition::VECCALC, 16896, 4096);
    GlobalTensor<float> from, to;
    from.SetGlobalBuffer((float*)x), to.SetGlobalBuffer((float*)y);
    DataCopy(rows, from, 4096);
    Duplicate(row, 1.0f, 64);
    PipeBarrier<PIPE_ALL>();
    for (int n = 0; n < reads; ++n) {
        Mul(terms, rows[n % 64 * 64], row, 64);
        WholeReduceSum(sums[n], terms, 64, 1, 1, 1, 8);
        Muls(row, row, (1 + n % 97) / sums.GetValue(n), 64);
    }
    PipeBarrier<PIPE_ALL>();
    DataCopy(to, sums, reads);
}
"""


def command(folder: Path, source: str, blocks: int, floats: int, **given: str | int) -> list[str]:
    (path := folder / "kernel.cpp").write_text(source)
    (ones := folder / "ones.bin").write_bytes(b"\0\0\x80\x3f" * floats)
    values = {"in": ones, "out": f"empty:float32:{floats}"}
    options = [f"--arg={name}={values.get(str(x), x)}" for name, x in given.items()]
    return ["-m", "npu_model", "run", str(path), f"--block-dim={blocks}", *options]


def add(folder: Path, blocks: int, tiles: int, edit: int = 0) -> list[str]:
    source = f"{ADD}int edit = {edit};\n"
    return command(
        folder, source, blocks, blocks * tiles * 256, x="in", y="in", z="out", tiles=tiles
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ignored = ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
        environment = {key: value for key, value in os.environ.items() if key not in ignored}
        environment["XDG_CACHE_HOME"] = name
        tiles = -(-200_000 // (40 * CALLS_OF_A_TILE))
        cases = {
            'python -c "import jax"': lambda _: IMPORT,
            "a small kernel, edited before each run": lambda turn: add(folder, 8, 4, turn),
            f"{40 * tiles * CALLS_OF_A_TILE:,} calls": lambda _: add(folder, 40, tiles),
            "4,096 dependent GetValues": lambda _: command(
                folder, DEPENDENT, 1, 4096, x="in", y="out", reads=4096
            ),
        }
        times = {
            case: [seconds(arguments(turn), environment) for turn in range(1 + ROUNDS)]
            for case, arguments in cases.items()
        }
    unit = min(next(iter(times.values()))[1:])[0]
    print(f"{processor_name()}, {os.cpu_count()} cores; best of {ROUNDS} after a first run\n")
    rows = []
    for case, (first, *later) in times.items():
        wall, cpu = map(min, zip(*later, strict=True))
        rows.append((case, *(f"{each:.2f}" for each in (wall, cpu, wall / unit, first[1]))))
    print_table(("case", "wall s", "CPU s", "wall / import jax", "first run, CPU s"), rows)


if __name__ == "__main__":
    main()
