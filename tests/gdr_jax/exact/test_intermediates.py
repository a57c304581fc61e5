"""The layout of `KERNEL.run_stages`, and replacing intermediates with `given`."""

import functools

import jax
import numpy as np
import pytest

from gdr_jax import KERNEL
from gdr_jax.definition import Problem
from gdr_jax.diagnosis.cases import random_inputs
from gdr_jax.exact import STAGES
from gdr_jax.exact.plan import VECTOR_ONLY
from tests.npu_model.numerics.bits import assert_same_bits

INPUTS = random_inputs(Problem((5, 0, 67), 1, 2, 3, 4))
INTERMEDIATES = list(STAGES)[:-3]
ROWS = (5, 64, 3)
# Vector products compile in half the time, and `given` does not depend on the path.
run = functools.partial(KERNEL.run_stages, **INPUTS, variant=VECTOR_ONLY)


@pytest.fixture(scope="module")
def results():
    return {name: np.asarray(x) for name, x in run().items()}


def dump_of(results):
    return {name: results[name].copy() for name in INTERMEDIATES}


@pytest.mark.slow
def test_chunks_of_all_sequences_lie_on_the_first_axis(results):
    assert list(results) == list(STAGES)
    assert results["Kb"].shape == (3, 2, 64, 3)
    assert_same_bits(results["beta"][2, :, :3].T, np.float32(INPUTS["beta"][69:]))
    assert_same_bits(results["O"][1].swapaxes(0, 1).astype(np.float16), results["out"][5:69])
    assert_same_bits(results["S"][[0, 2]].swapaxes(2, 3), results["state_f32"][[0, 2]])


def test_padding_and_unused_triangles_are_zero(results):
    for name in INTERMEDIATES[:-1]:
        assert not any(x[:, rows:].any() for x, rows in zip(results[name], ROWS, strict=True))
    assert not any(np.triu(results[name], k).any() for name, k in [("A", 0), ("T", 1), ("M", 1)])
    assert not results["D"][0, :, :, 5:].any()
    assert (results["D"][1, 0][np.triu_indices(64)] == 1).all()


@pytest.mark.slow
def test_a_dump_given_back_changes_nothing_whatever_its_padding_holds(results):
    dump = dump_of(results)
    for name in INTERMEDIATES[:-1]:
        dump[name][0, :, 5:] = np.nan
    for name in ("A", "T", "M"):
        dump[name][..., 0, 1:] = np.nan
    assert_same_bits(dict(run(given=dump, recomputed=True)), results)


READERS = {
    "beta": {"Kb", "Vb"},
    "G": {"E", "D", "S"},
    "Kb": {"A", "Kg"},
    "E": {"Kg", "O", "S"},
    "D": {"A", "M"},
    "A": {"T"},
    "T": {"Kc", "Vn"},
    "M": {"O"},
    "Kg": {"Kc"},
    "Kc": {"Vn"},
    "Vb": {"Vn"},
    "Vn": {"O", "S"},
    "O": {"out"},
    "S": {"Vn", "O", "S", "state_f32", "final_state"},
}


@pytest.mark.parametrize("name", INTERMEDIATES)
def test_a_wrong_stage_in_a_full_dump_moves_only_the_stages_that_read_it(results, name):
    dump = dump_of(results)
    dump[name] *= 0.5
    judged = jax.device_get(run(given=dump, recomputed=True))
    assert {key for key in STAGES if (judged[key] != results[key]).any()} == READERS[name]


def test_one_given_stage_is_returned_and_reaches_the_output(results):
    given = {"Vn": np.zeros_like(results["Vn"])}
    changed = run(given=given, names=["Vn", "Kc", "out"])
    assert list(changed) == ["Vn", "Kc", "out"]
    assert_same_bits([changed["Vn"], changed["Kc"]], [given["Vn"], results["Kc"]])
    assert (changed["out"] != results["out"]).mean() > 0.9
