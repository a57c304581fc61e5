"""Seeded ragged problems on each family: `check` finds no error in any program of ours."""

import dataclasses

import numpy as np
import pytest

import gdr_jax
import softmax_jax
import streamk_jax
from npu_model import Measurement, check, get_chip
from npu_model.timings import simple_kernels
from softmax_jax.tiling.host import tilings
from softmax_jax.tiling.tiles import TEMPLATES
from streamk_jax.program.hand_over import HAND_OVERS


class Draws:
    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def size(self, most):
        """Small sizes are as likely as large ones."""
        return int((most + 1) ** self._rng.random())


def softmax(draw, chip):
    types = [("float32",), ("float16",), ("float16", "float32"), ("bfloat16",)]
    shape = draw.size(40), draw.size(300), draw.pick(1, draw.size(100), draw.size(100))
    problem = softmax_jax.Problem(shape, 1, *draw.pick(*types[: 3 if chip.unified else 4]))
    names = [
        name
        for name, template in TEMPLATES.items()
        if shape[2] == 1 or not template.by_rows
        if name != "ar_small_r" or (chip.family == "950" and shape[1] <= template.max_r)
        if name != "ara_full_load" or shape[1] <= 100
    ]
    tiling = softmax_jax.default_tiling(problem, chip, template=draw.pick(*names))
    tiling = draw.pick(tiling, tiling, draw.pick(*tilings(problem, chip)))
    return softmax_jax.build_program(problem, chip=chip, tiling=tiling)


def matmul(draw, chip):
    flags = {name: draw.pick(False, True) for name in ("trans_a", "trans_b", "bias")}
    m, n, k = draw.size(100), draw.size(150), draw.pick(0, 3300, *(draw.size(300) for _ in "1234"))
    dtype = "float16" if chip.unified else draw.pick("float16", "bfloat16", "float32")
    batch, out_dtype = draw.pick(None, 3), draw.pick("same", "float32")
    problem = streamk_jax.Problem(m, n, k, dtype, **flags, batch=batch, out_dtype=out_dtype)
    forms = [name for name in HAND_OVERS if name != "mode-4" or chip.family == "950"]
    hand_over = draw.pick("fused", "unfused") if chip.unified else draw.pick(*forms)
    if hand_over != "fused" or draw.pick(False, True):
        problem = streamk_jax.FusedProblem(**vars(problem), cast_first=draw.pick(False, True))
    tiling = streamk_jax.Tiling(
        *(draw.pick(1, 3, 4), draw.pick(16, 32), draw.pick(16, 48), 64, max(k, 1), 128),
        pad32=draw.pick(False, True),
        split_k=not chip.unified,
        scheduler=draw.pick(*streamk_jax.SCHEDULERS),
    )
    last_round = streamk_jax.schedule(m, n, k, tiling=tiling, batch=batch).tiles % tiling.cores
    slices = tiling.cores // last_round if last_round else 2
    tiling = dataclasses.replace(tiling, single_core_k=max(-(-k // slices), 1))
    return streamk_jax.build_program(problem, chip=chip, tiling=tiling, hand_over=hand_over)


def delta_rule(draw, chip):
    lengths = [draw.pick(0, 1, 3, 8, 24, 64, 66) for _ in range(draw.pick(1, 1, 3))]
    key_dim, value_dim = (
        draw.pick(draw.size(40), 64, 72, 100, 144),
        draw.pick(draw.size(40), 69, 88),
    )
    heads, has_g = draw.pick(1, 2, 3), draw.pick(True, True, False)
    problem = gdr_jax.Problem(lengths, 1, heads, key_dim, value_dim, has_g=has_g)
    return gdr_jax.build_program(problem, chip=chip)


def simple_kernel(draw, chip):
    op, out = draw.pick("add", "mul", "relu", "cast"), [draw.size(200), draw.size(200)]
    other = [draw.pick(1, size) for size in out]
    dtype = draw.pick("f16", "f32")
    row = Measurement(
        op=op,
        cores=draw.pick(None, 3, 4),
        dtype=dtype,
        out_dtype=draw.pick("f16", "f32") if op == "cast" else dtype,
        shape={"inputs": [out, other] if op in ("add", "mul") else [out]},
        params=draw.pick({}, {"tile_elems": 128}, {"tile_elems": 100}),
    )
    return simple_kernels.program_for(row, chip)


SEEDS = {softmax: (6, 100), matmul: (4, 60), delta_rule: (1, 12), simple_kernel: (4, 60)}


@pytest.mark.parametrize("chip", ["310P3", "910B3", "950PR"])
@pytest.mark.parametrize(
    ("build", "seeds"),
    [
        pytest.param(build, seeds, id=f"{build.__name__}-{seeds.start}", marks=marks)
        for build, (quick, wide) in SEEDS.items()
        for seeds, marks in ((range(quick), ()), (range(quick, wide), pytest.mark.slow))
    ],
)
def test_ragged_problems_have_no_error(build, seeds, chip):
    for seed in seeds:
        program = build(Draws(seed), get_chip(chip, cube_cores=4))
        assert check(program).errors == [], f"seed {seed}"
