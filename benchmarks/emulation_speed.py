"""Times a transformer's forward pass under `emulate` against the same model in plain fp32.

The model is made of Flax's own layers. The second table compiles it with more scanned layers.

Usage: python benchmarks/emulation_speed.py [--tokens N] [--width N] [--chip NAME] [--rounds N]
"""

import argparse
import dataclasses
import time

from timing import minimum_cpu_ms, pin_to_one_core, print_table, processor_name

CORE = pin_to_one_core()

import flax.linen as nn  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402

from npu_model import emulate, get_chip  # noqa: E402

HEAD_WIDTH = 64
TYPES = ("float16", "bfloat16", "float32")
TIMED_LAYERS = 2
COMPILED_LAYERS = (2, 32)


class Block(nn.Module):
    dtype: str

    @nn.compact
    def __call__(self, x, mask):
        width, dtype = x.shape[-1], self.dtype
        attention = nn.MultiHeadDotProductAttention(width // HEAD_WIDTH, dtype=dtype)
        x += attention(nn.LayerNorm(dtype=dtype)(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x)))
        return x + nn.Dense(width, dtype=dtype)(hidden), None


class Transformer(nn.Module):
    layers: int
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x):
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        stack = nn.scan(Block, in_axes=nn.broadcast, length=self.layers, **options)
        return stack(self.dtype)(x.astype(self.dtype), nn.make_causal_mask(x[..., 0]))[0]


def parameter_shapes(layers: int, x: np.ndarray):
    return jax.eval_shape(Transformer(layers).init, jax.random.key(0), x)


def speed_rows(x: np.ndarray, chip: str, rounds: int) -> list[list[object]]:
    normal, scale = np.random.default_rng(1).standard_normal, x.shape[-1] ** -0.5
    params = jax.tree.map(
        lambda like: jax.device_put(np.float32(normal(like.shape) * scale + (like.ndim == 2))),
        parameter_shapes(TIMED_LAYERS, x),
    )
    native = dataclasses.replace(get_chip(chip).arithmetic, mmad="native")
    forms = {"plain": jax.jit(Transformer(TIMED_LAYERS).apply)}
    for dtype in TYPES:
        for arithmetic in (None, native) if (chip, dtype) != ("310P3", "bfloat16") else ():
            model = Transformer(TIMED_LAYERS, dtype)
            forms[dtype, arithmetic] = emulate(model.apply, chip=chip, arithmetic=arithmetic)
    rivals = {name: lambda f=f: f(params, x).block_until_ready() for name, f in forms.items()}
    ms = minimum_cpu_ms(rivals, rounds=rounds)
    return [
        [
            dtype,
            f"{ms['plain']:.0f}",
            *(f"{ms[dtype, x] / ms['plain']:.2f}" for x in (None, native)),
        ]
        for dtype in TYPES
        if (dtype, None) in ms
    ]


def compile_row(layers: int, x: np.ndarray, chip: str) -> list[object]:
    jax.clear_caches()
    emulated, shapes = (
        emulate(Transformer(layers, "float16").apply, chip=chip),
        parameter_shapes(layers, x),
    )
    start = time.process_time()
    lowered = jax.jit(emulated).lower(shapes, x)
    traced = time.process_time()
    lowered.compile()
    seconds = f"{traced - start:.1f}", f"{time.process_time() - traced:.1f}"
    return [layers, len(lowered.as_text().splitlines()), *seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--chip", default="910B3")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    chip = get_chip(options.chip).name
    x = np.random.default_rng(0).standard_normal((1, options.tokens, options.width), np.float32)
    print(f"{processor_name()}, core {CORE}, jax {jax.__version__}, {chip}; CPU time\n")
    header = ["model's type", "plain fp32 ms", "emulated / plain", "with mmad='native'"]
    print_table(header, speed_rows(x, chip, options.rounds))
    print()
    rows = [compile_row(layers, x, chip) for layers in COMPILED_LAYERS]
    print_table(["scanned layers", "lines of HLO", "trace s", "compile s"], rows)


if __name__ == "__main__":
    main()
