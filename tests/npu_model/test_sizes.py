"""Small inputs with large results are refused at once, or run without their intermediates."""

import dataclasses
import tracemalloc

import jax
import numpy as np
import pytest

import gdr_jax
import softmax_jax
import streamk_jax
from gdr_jax.diagnosis.cases import random_inputs
from npu_model import diagnose, error_budget, get_chip, intermediates, replay, replaying, tune
from npu_model.compare import assert_bit_equal
from npu_model.diagnosis.loading import load_observed
from npu_model.diagnosis.runs import Runs
from npu_model.diagnosis.verdicts import Diagnoser
from npu_model.kernel import Kernel, counted_values, named_outputs, output_sizes, sizes
from npu_model.testing import cases


def ones(*shape):
    return np.broadcast_to(np.float16(1), shape)


def one_token_sequences(count, heads, dim):
    rows = dict.fromkeys(("query", "key", "value"), ones(count, heads, dim))
    rest = {"beta": ones(count, heads), "initial_state": ones(count, heads, dim, dim)}
    return rows | rest | {"actual_seq_lengths": np.ones(count, np.int32)}


LARGE_RESULTS = {
    "outer product": (streamk_jax.KERNEL, {"a": ones(20000, 8), "b": ones(8, 20000)}),
    "fused": (streamk_jax.FUSED_KERNEL, {"a": ones(200, 1000, 8), "b": ones(8, 1000)}),
    "states": (gdr_jax.KERNEL, one_token_sequences(4000, 2, 128)),
    "padded chunks": (gdr_jax.KERNEL, one_token_sequences(20000, 16, 8)),
}
CALLS = {
    "replay": lambda kernel, inputs: replay(kernel, inputs, chip=kernel.chip),
    "tune": lambda kernel, x: tune(kernel, kernel.problem_of(x), chip=kernel.chip, inputs=x),
    "diagnose": lambda kernel, inputs: diagnose(kernel, inputs, {kernel.outputs[0]: ones(1)}),
    "budget": error_budget,
    "golden": lambda kernel, inputs: next(cases(kernel, kernel.problem_of(inputs))),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("kernel", "inputs"), LARGE_RESULTS.values(), ids=LARGE_RESULTS)
def test_large_results_are_refused_before_they_are_made(kernel, inputs, call):
    get_chip(kernel.chip)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="may hold at most 134,217,728 values"):
            CALLS[call](kernel, inputs)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


OWN_KERNEL = Kernel(
    "outer",
    lambda a, b: np.float64(a) @ np.float64(b),
    lambda a, b, tiling, arithmetic: jax.numpy.matmul(a, b),
    {},
    streamk_jax.KERNEL.build_program,
    outputs=("c",),
    problem_of=streamk_jax.KERNEL.problem_of,
)


@pytest.mark.parametrize("call", ["replay", "tune", "diagnose", "budget"])
def test_the_results_of_a_users_kernel_are_counted(call):
    with pytest.raises(ValueError, match="these sizes give 400,000,000"):
        CALLS[call](OWN_KERNEL, LARGE_RESULTS["outer product"][1])


def test_the_results_of_a_plain_function_are_counted():
    inputs = {"factors": {"a": ones(20000, 8), "b": ones(8, 20000)}, "negated": False}

    def outer(factors, negated):
        return (-1 if negated else 1) * factors["a"] @ factors["b"]

    with pytest.raises(ValueError, match="these sizes give 400,000,000"):
        diagnose(outer, inputs, ones(1))
    with pytest.raises(ValueError, match="these sizes give 400,000,000"):
        error_budget(outer, inputs)


def test_a_reference_in_numpy_is_not_run_to_be_counted():
    ran = []

    def reference(a, b, tiling, arithmetic):
        ran.append(np.matmul(a, b))

    kernel = dataclasses.replace(OWN_KERNEL, reference=reference)
    assert counted_values(kernel, {"a": ones(2, 8), "b": ones(8, 2)}, None) == (0, 0)
    assert not ran


def test_batch_axes_that_repeat_both_operands_are_not_copied_without_limit():
    arrays = {"a": ones(3000, 1, 16, 16), "b": ones(1, 3000, 16, 16)}
    with pytest.raises(ValueError, match="a, repeated over the batch, may hold at most"):
        streamk_jax.KERNEL.complete_inputs(arrays)


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        (gdr_jax.KERNEL, "packed"),
        (softmax_jax.KERNEL, "folded_bins"),
        (streamk_jax.KERNEL, "ragged"),
    ],
)
def test_the_counts_are_near_what_the_reference_makes(kernel, case):
    inputs = kernel.cases[case]()
    shapes = jax.eval_shape(lambda: intermediates(kernel, inputs))
    counts = kernel.value_counts(kernel.problem_of(inputs))
    assert counts.stages == pytest.approx(sum(x.size for x in shapes.values()), rel=0.1)
    assert counts.results >= sum(shapes[name].size for name in kernel.outputs)


def test_large_intermediates_are_not_kept(monkeypatch):
    kernel, inputs = softmax_jax.KERNEL, softmax_jax.KERNEL.cases["folded_bins"]()
    monkeypatch.setattr(replaying, "MAX_STAGE_VALUES", inputs["x"].size)
    result = replay(kernel, inputs, chip=kernel.chip)
    assert (result.stage_nrmse, result.budget) == ({}, None)
    assert 0 < result.nrmse < 1e-3


@pytest.mark.parametrize("call", ["replay", "tune", "diagnose"])
def test_a_run_that_cannot_fit_in_memory_is_refused(monkeypatch, tmp_path, call):
    (limit := tmp_path / "memory.max").write_text(f"{2**28}\n")
    (unlimited := tmp_path / "other").write_text("max\n")
    monkeypatch.setattr(sizes, "_CONTAINER_LIMITS", (unlimited, limit, tmp_path / "absent"))
    with pytest.raises(ValueError, match=r"needs about .* GiB .* may use 0\.2 GiB"):
        CALLS[call](streamk_jax.KERNEL, {"a": ones(8000, 8), "b": ones(8, 8000)})


def test_a_dump_that_cannot_be_judged_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr(sizes, "allowed_bytes", lambda: 2**30)
    with pytest.raises(ValueError, match="judging 16,000,000 dumped values needs about"):
        diagnose(streamk_jax.KERNEL, {"a": ones(4000, 8), "b": ones(8, 4000)}, ones(4000, 4000))


def test_a_file_that_cannot_be_judged_is_refused_before_the_reference_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(sizes, "allowed_bytes", lambda: 2**30)
    monkeypatch.setattr(Runs, "of", None)
    diagnoser = Diagnoser(streamk_jax.KERNEL, {"a": ones(4000, 8), "b": ones(8, 4000)})
    (tmp_path / "c.bin").write_bytes(b"\0\0")
    with pytest.raises(ValueError, match="judging 16,000,000 dumped values needs about"):
        load_observed(diagnoser, [tmp_path / "c.bin"])


@pytest.mark.parametrize("kernel", [gdr_jax.KERNEL, softmax_jax.KERNEL, streamk_jax.KERNEL])
def test_outputs_are_sized_by_tracing(kernel):
    inputs = next(iter(kernel.cases.values()))()
    truth = named_outputs(kernel, kernel.definition(**inputs))
    assert output_sizes(kernel, inputs, None) == {name: x.size for name, x in truth.items()}


def test_a_file_loads_for_a_built_in_kernel_whose_reference_is_replaced_by_numpy(tmp_path):
    def reference(**arguments):
        return np.asarray(streamk_jax.KERNEL.reference(**arguments))

    kernel = dataclasses.replace(streamk_jax.KERNEL, reference=reference)
    np.save(tmp_path / "c.npy", ones(2, 2))
    diagnoser = Diagnoser(kernel, {"a": ones(2, 8), "b": ones(8, 2)})
    assert load_observed(diagnoser, [tmp_path / "c.npy"])[0]["c"].shape == (2, 2)


def test_random_inputs_are_made_in_pieces_that_do_not_change_them(monkeypatch):
    problem = gdr_jax.Problem((2000, 48), 8, 8, 128, 128)
    tracemalloc.start()
    try:
        inputs = random_inputs(problem)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3.5 * sum(x.nbytes for x in inputs.values())
    monkeypatch.setattr("gdr_jax.diagnosis.cases._VALUES_AT_ONCE", 2**30)
    assert_bit_equal(inputs, random_inputs(problem))


def test_the_definition_widens_float16_subnormals_exactly():
    inputs = random_inputs(gdr_jax.Problem((3,), 1, 1, 4, 3), state_size=1e-6)
    inputs["value"] *= np.float16(2**-16)
    wide = {name: np.float64(inputs[name]) for name in ("query", "key", "value", "initial_state")}
    definition = gdr_jax.KERNEL.definition
    np.testing.assert_allclose(definition(**inputs)[0], definition(**inputs | wide)[0], rtol=1e-12)


def test_packed_sequences_keep_their_own_states_in_float64():
    problem = gdr_jax.Problem((2, 0, 1), 1, 2, 4, 3)
    inputs = random_inputs(problem)
    _, states = gdr_jax.KERNEL.definition(**inputs)
    last = {name: x[2:] for name, x in inputs.items() if np.ndim(x)}
    _, alone = gdr_jax.KERNEL.definition(**inputs | last)
    np.testing.assert_array_equal(states[2:], alone)
    assert not states[1].any()
