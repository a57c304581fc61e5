"""Outputs on which the vendor's standards go wrong, in either direction."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import gdr_jax
import softmax_jax
import streamk_jax
from gdr_jax.diagnosis.cases import random_inputs
from npu_model import diagnose

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("seed", range(3))]
NARROW = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def verdict(kernel, inputs, observed, dtype):
    without_faults = dataclasses.replace(kernel, faults={})
    return diagnose(without_faults, inputs, observed.astype(dtype)).verdict


@NARROW
def test_softmax(dtype, seed):
    x = np.random.default_rng(seed).standard_normal(32768).astype(dtype)
    e = np.exp(np.float64(x))
    outputs = e / e.sum(), 0 * e, 2 * e / e.sum(), e / e[:-128].sum()
    right, *wrong = (verdict(softmax_jax.KERNEL, {"x": x}, y, dtype) for y in outputs)
    assert right != "bug"
    assert wrong == ["bug"] * 3


@NARROW
def test_delta_rule(dtype, seed):
    problem = gdr_jax.Problem((512,), 1, 1, 128, 128)
    inputs = random_inputs(problem, seed=seed, key_correlation=0, decay=0.5, state_size=0)
    each_chunk_alone = {"actual_seq_lengths": [64] * 8, "initial_state": np.zeros((8, 1, 128, 128))}
    right, lost = (gdr_jax.KERNEL.definition(**inputs | x)[0] for x in ({}, each_chunk_alone))
    assert verdict(gdr_jax.KERNEL, inputs, right, dtype) == "rounding"
    found = diagnose(gdr_jax.KERNEL, inputs, lost.astype(dtype))
    assert (found.verdict, found.fault, found.place["token"]) == ("bug", "state_lost", 64)


def test_split_k(seed):
    a, b = np.random.default_rng(seed).standard_normal((2, 128, 1024), np.float32)
    c = sum(a[:, k] @ b[:, k].T for k in np.split(np.arange(1024), 4))
    assert verdict(streamk_jax.KERNEL, {"a": a, "b": b.T}, c, np.float32) == "rounding"
