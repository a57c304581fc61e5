"""Times `softmax_jax.softmax` against `jax.nn.softmax`, and shows how it grows with R.

Usage: python benchmarks/softmax_speed.py [--shape A1 R A0]... [--dtype NAME] [--rounds N]
"""

import argparse
import functools
import time
from collections.abc import Callable

from timing import minimum_cpu_ms, pin_to_one_core, print_table, processor_name

CORE = pin_to_one_core()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402

from npu_model.numerics import FLOAT32  # noqa: E402
from softmax_jax import Problem, default_tiling, softmax  # noqa: E402

SHAPES = [
    (4, 8192, 128),
    (1, 32768, 16),
    (64, 100, 512),
    (64, 50257, 1),
    (4096, 1000, 1),
    (200000, 10, 1),
]
# One short of a power of two has the most kinds of bin, and so the longest program.
LENGTHS = (2**14 - 1, 2**16 - 1, 2**18 - 1, 2**20 - 1, 2**20)
COLUMNS = 16

Call = Callable[..., jax.Array]


def logits(shape: tuple[int, ...], dtype: str) -> jax.Array:
    # Without an A0 of 1, which would slow jax.nn.softmax twentyfold.
    return jnp.asarray(np.random.default_rng(0).normal(0, 2, shape[: 2 + (shape[2] > 1)]), dtype)


def along_axis_1(call: Call) -> jax.stages.Wrapped:
    return jax.jit(functools.partial(call, axis=1))


def times_ms(calls: dict[str, Call], x: jax.Array, rounds: int) -> dict[str, float]:
    rivals = {name: lambda call=call: call(x).block_until_ready() for name, call in calls.items()}
    return minimum_cpu_ms(rivals, rounds=rounds)


def speed_row(shape: tuple[int, ...], dtype: str, rounds: int) -> list[object]:
    x = logits(shape, dtype)
    calls = {
        "jax": jax.nn.softmax,
        "exact": softmax,
        "native": functools.partial(softmax, arithmetic=FLOAT32, out_dtype=dtype),
    }
    ms = times_ms({name: along_axis_1(call) for name, call in calls.items()}, x, rounds)
    return [
        list(x.shape),
        default_tiling(Problem(shape, 1, dtype)).template,
        f"{ms['jax']:.2f}",
        *(f"{ms[name]:.2f} ({ms[name] / ms['jax']:.2f}x)" for name in ("exact", "native")),
    ]


def growth_row(shape: tuple[int, ...], dtype: str, rounds: int) -> list[object]:
    x = logits(shape, dtype)
    start = time.process_time()
    compiled = along_axis_1(softmax).lower(x).compile()
    seconds = time.process_time() - start
    ms = times_ms({"exact": compiled, "jax": along_axis_1(jax.nn.softmax)}, x, rounds)
    return [
        list(x.shape),
        f"{seconds:.2f}",
        *(f"{1e6 * value / x.size:.1f}" for value in ms.values()),
        f"{compiled.memory_analysis().temp_size_in_bytes / x.size:.1f}",
    ]


def tiling_ms() -> float:
    problem = Problem((4096, 2**20, 1024), 1, "float16")
    return minimum_cpu_ms({"tile": lambda: default_tiling(problem).vendor_fields()})["tile"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", nargs=3, type=int, action="append", metavar=("A1", "R", "A0"))
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    settings = options.dtype, options.rounds
    print(f"{processor_name()}, core {CORE}, jax {jax.__version__}, {options.dtype}; CPU time\n")
    print_table(
        ["shape, on axis 1", "template", "jax.nn.softmax ms", "exact ms", "native ms"],
        [speed_row(tuple(shape), *settings) for shape in options.shape or SHAPES],
    )
    print("\nNanoseconds and bytes are for one element; compile time includes tracing.\n")
    shapes = [(1, r, COLUMNS) for r in LENGTHS] + [(COLUMNS, r, 1) for r in LENGTHS]
    print_table(
        ["shape, on axis 1", "compile s", "exact ns", "jax.nn.softmax ns", "temporary bytes"],
        [growth_row(shape, *settings) for shape in shapes],
    )
    print(f"\nTiling 2^42 elements: {tiling_ms():.2f} ms")


if __name__ == "__main__":
    main()
