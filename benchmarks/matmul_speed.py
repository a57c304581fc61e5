"""Times `streamk_jax.matmul` against `jnp.matmul`, and its compilation against the tile count.

Usage: python benchmarks/matmul_speed.py [--shape M K N]... [--dtype NAME] [--rounds N]
"""

import argparse
import functools
import time

from timing import minimum_cpu_ms, pin_to_one_core, print_table, processor_name

CORE = pin_to_one_core()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402

from npu_model.numerics import Arithmetic  # noqa: E402
from streamk_jax import Problem, Tiling, default_tiling, matmul, schedule  # noqa: E402

SHAPES = [(512, 1024, 512), (256, 16384, 256)]
# Each leaves one tile for the last round of 7 cores.
TILES_ALONG_A_SIDE = (6, 22, 64, 127)
RULES = ("step16", "serial", "native")


def speed_row(m: int, k: int, n: int, dtype: str, rounds: int) -> list[object]:
    normal = np.random.default_rng(0).standard_normal
    a, b = jnp.asarray(normal((m, k)), dtype), jnp.asarray(normal((k, n)), dtype)
    calls = {rule: functools.partial(matmul, arithmetic=Arithmetic(mmad=rule)) for rule in RULES}
    compiled = {name: jax.jit(call) for name, call in {"jnp": jnp.matmul, **calls}.items()}
    rivals = {name: lambda f=f: f(a, b).block_until_ready() for name, f in compiled.items()}
    ms = minimum_cpu_ms(rivals, rounds=rounds)
    plan = schedule(m, n, k, tiling=default_tiling(Problem(m, n, k, dtype)))
    return [
        f"{m} x {k} x {n}",
        f"{len(plan.split_tiles)} of {plan.tiles}",
        f"{ms['jnp']:.1f}",
        *(f"{ms[rule]:.1f} ({ms[rule] / ms['jnp']:.2f}x)" for rule in RULES),
    ]


def compile_row(tiles_along_a_side: int, dtype: str) -> list[object]:
    """Whole tiles of 64 x 64 on 7 cores, and a last round that is split in three."""
    tiling, side = Tiling(7, 64, 64, 64, 352, 128), 64 * tiles_along_a_side
    a, b = jax.ShapeDtypeStruct((side, 1024), dtype), jax.ShapeDtypeStruct((1024, side), dtype)
    jax.clear_caches()
    start = time.process_time()
    lowered = jax.jit(functools.partial(matmul, tiling=tiling)).lower(a, b)
    traced = time.process_time()
    lowered.compile()
    return [tiles_along_a_side**2, f"{traced - start:.2f}", f"{time.process_time() - traced:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", nargs=3, type=int, action="append", metavar=("M", "K", "N"))
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print(f"{processor_name()}, core {CORE}, jax {jax.__version__}, {options.dtype}; CPU time\n")
    print_table(
        ["M x K x N", "split tiles", "jnp.matmul ms", *(f"{rule} ms" for rule in RULES)],
        [speed_row(*shape, options.dtype, options.rounds) for shape in options.shape or SHAPES],
    )
    print()
    rows = [compile_row(side, options.dtype) for side in TILES_ALONG_A_SIDE]
    print_table(["tiles", "trace s", "compile s"], rows)


if __name__ == "__main__":
    main()
