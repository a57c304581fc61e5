"""The Pallas kernels: interpreted on a CPU, and for real on a device that has them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from gdr_jax.fast import chunk_gated_delta_rule
from gdr_jax.fast.operands import Method, Operands
from gdr_jax.fast.pallas import hopper, kernels, passes
from gdr_jax.fast.tokens import Tokens
from tests.gdr_jax import oracle
from tests.gdr_jax.fast import test_hard_inputs as hard
from tests.gdr_jax.fast.cases import (
    REFLECTING_TOLERANCE,
    TOLERANCE,
    arguments,
    assert_close,
    compiled,
    errors,
    outputs_and_gradients,
    random_case,
)
from tests.gdr_jax.fast.test_transforms import assert_second_derivatives

pytestmark = pytest.mark.unoptimised
slow = pytest.mark.slow
# One rounding of a result is 1.7e-3 in bfloat16 and 2.1e-4 in float16. A product that lost a part
# would add at least as much again.
TOLERANCES = {"bfloat16": 2e-3, "float16": 2.5e-4, "float32": TOLERANCE}
ONE_HEAD = {"rows": 1, "length": 150, "heads": 1, "value_heads": 1, "key_dim": 16, "value_dim": 16}
GROUPED = {"rows": 1, "length": 260, "heads": 1, "value_heads": 2}
ALIKE = {"correlation": 0.9, "decay": "none", "beta": (1.9, 2)}
IDS = np.int32([[1] * 5 + [2] * 100 + [0] * 30 + [2] * 3 + [3] * 120 + [0] * 2])
L2_NORM = {"use_qk_l2norm_in_kernel": True}


@pytest.fixture(params=["pallas_gpu", "pallas_tpu"])
def kernel(request):
    if jax.default_backend() not in ("cpu", request.param.removeprefix("pallas_")):
        pytest.skip(f"{request.param} does not run on this device")
    return request.param


def shared_case(**options):
    """The default tests share these sizes and the L2 norm, and so one program for each kernel."""
    return random_case(**GROUPED, value_dim=72, **options) | {"segment_ids": np.ones_like(IDS)}


def rule_of(kernel, **options):
    return functools.partial(chunk_gated_delta_rule, implementation=kernel, **options)


def in_type(case, dtype):
    return case | {name: case[name].astype(jnp.dtype(dtype)) for name in ("q", "k", "v", "d_out")}


def expected_of(case, **options):
    return oracle.gated_delta_rule(**in_type(case, np.float64), **options)


def assert_right(kernel, case, tolerance=None, **options):
    results = compiled(chunk_gated_delta_rule, implementation=kernel, **options)(case)
    assert results["o"].dtype == results["q"].dtype == case["q"].dtype
    assert_close(
        results, expected_of(case, **options), tolerance or TOLERANCES[case["q"].dtype.name]
    )
    return results


@pytest.mark.parametrize("keys", [{}, ALIKE], ids=["random", "alike"])
def test_bfloat16_is_rounded_once_with_grouped_heads_packing_and_the_norm(kernel, keys):
    case = shared_case(**keys) | {"segment_ids": IDS}
    case["k"] *= 3
    for name in ("q", "k", "v", "g", "beta", "d_out"):
        case[name][IDS == 0] = np.nan
    results = assert_right(kernel, in_type(case, jnp.bfloat16), **L2_NORM)
    assert not any(np.any(results[name][IDS == 0]) for name in ("o", "q", "k", "v", "g", "beta"))


@pytest.mark.parametrize(
    ("where", "gate"),
    [
        (np.random.default_rng(0).random(260) < 0.5, 0),
        (np.s_[:], -3),
        (np.s_[:], -27.6),
        (np.s_[1:33], -80),
        (10, -1e4),
        (10, -1e9),
        (10, -np.inf),
        (0, -np.inf),
        (np.s_[:], -np.inf),
    ],
)
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=slow)])
def test_extreme_gates_give_right_values_and_gradients(kernel, where, gate, dtype):
    case = shared_case(beta=(0, 1))
    case["g"][:, where] = gate
    case["beta"][:, 5::7] = 0
    assert_right(kernel, in_type(case, dtype), **L2_NORM)


@pytest.mark.parametrize("beta", [1, 0.9, 0.5])
def test_identical_keys_do_not_blow_up_the_inverse(kernel, beta):
    case = shared_case(correlation=1, decay="none", beta=(beta, beta))
    assert_right(kernel, in_type(case, jnp.bfloat16), **L2_NORM)


@slow
@pytest.mark.parametrize(
    ("v", "gates", "last"),
    [
        (np.ones(150), {"g": 0, "beta": 0.5}, 1),
        (np.ones(150), {"g": -20, "beta": 0.5}, 0.5),
        (np.arange(-21, 129) / 128, {"g": 0, "beta": 1}, 1),
        (np.arange(-21, 129) / 128, {"g": 0, "beta": 0.9}, 0.99913194),
        (np.arange(-21, 129) / 128, {"g": 0, "beta": 0.5}, 0.9921875),
    ],
)
def test_identical_keys_follow_the_scalar_recurrence(kernel, v, gates, last):
    case = random_case(**ONE_HEAD)
    case["q"][:] = case["k"][:] = hard.UNIT[0]
    case["v"][0, :, 0], case["initial_state"][:], case["scale"][...] = v[:, None], 0, 1
    case["g"][:], case["beta"][:] = gates["g"], gates["beta"]
    out = compiled(chunk_gated_delta_rule, implementation=kernel)(case)["o"][0, :, 0, 0]
    expected = [0]
    for value in v:
        decayed = np.exp(gates["g"]) * expected[-1]
        expected.append(decayed + gates["beta"] * (value - decayed))
    np.testing.assert_allclose(out, expected[1:], atol=2e-6)
    assert out[-1] == pytest.approx(last, abs=2e-6)


@slow
def test_each_sequence_has_its_own_state_and_an_empty_one_keeps_it(kernel):
    states = np.zeros((3, 1, 16, 16), np.float32)
    states[1, 0, 0, 0] = 7
    out, final = hard.scalar_rule(
        rule_of(kernel), [1] * 6, g=0, beta=0.5, initial_state=states, cu_seqlens=[0, 3, 3, 5]
    )
    assert out.tolist() == [0.5, 0.75, 0.875, 0.5, 0.75, 0]
    assert final.tolist() == [0.875, 7, 0.75]


@slow
@pytest.mark.parametrize(
    "holds",
    [
        hard.test_a_square_state_is_read_key_first,
        hard.test_the_state_decays_in_float32_between_16_bit_calls,
        hard.test_the_l2_norm_adds_its_epsilon_under_the_root,
        hard.test_long_keys_diverge_unless_normalized,
    ],
)
def test_states_and_norms_follow_the_plain_calls_conventions(kernel, holds):
    holds(rule_of(kernel))


@slow
def test_a_step_goes_on_from_a_kernels_state(kernel):
    hard.assert_a_step_goes_on_from(rule_of(kernel), 66)


@slow
def test_every_copy_of_a_head_gives_the_same_result(kernel):
    hard.assert_copies_of_a_head_agree(rule_of(kernel), 16)


@pytest.mark.parametrize(
    ("kernel", "sizes", "options", "message"),
    [
        ("pallas", {}, {}, "implementation must be"),
        ("pallas_gpu", {"key_dim": 129}, {}, "'pallas_gpu' takes Dk up to 128 in float32; got 129"),
        ("pallas_tpu", {"key_dim": 257}, {}, "'pallas_tpu' takes Dk up to 256 in float32; got 257"),
        ("pallas_tpu", {"value_heads": 34}, {}, "up to 16 tiles .* got 17, for Hv / H = 17"),
        ("pallas_gpu", {}, {"chunk_size": 32}, "chunk_size None or 64; got 32"),
        ("pallas_tpu", {}, {"custom_vjp": False}, "only custom_vjp=True"),
    ],
)
def test_what_a_kernel_cannot_take_is_refused_by_name(kernel, sizes, options, message):
    with pytest.raises(ValueError, match=message):
        rule_of(kernel, **options)(**arguments(random_case(length=2, **sizes)))


def test_float64_is_refused_and_not_narrowed():
    with jax.enable_x64(), pytest.raises(ValueError, match="float32; got float64"):
        rule_of("pallas_gpu")(**arguments(in_type(random_case(length=2), np.float64)))


def lowered_text(platform, case, **options):
    program = compiled(chunk_gated_delta_rule, **options)
    return program.trace(case).lower(lowering_platforms=(platform,)).as_text()


@slow
def test_a_kernel_is_refused_on_the_other_device():
    with pytest.raises(ValueError, match="implementation names a kernel for cuda; got a tpu"):
        lowered_text("tpu", random_case(**ONE_HEAD), implementation="pallas_gpu")


def test_no_kernel_is_a_default_before_it_has_run_on_its_device():
    inputs = arguments(in_type(random_case(**ONE_HEAD), jnp.bfloat16))
    default, named = (jax.jit(rule_of(name)).trace(**inputs).jaxpr for name in (None, "pallas_tpu"))
    assert "gated_delta_rule_kernel" in str(named)
    assert "gated_delta_rule_kernel" not in str(default)


@slow
@pytest.mark.parametrize(
    ("name", "platform", "target", "count"),
    [("pallas_gpu", "cuda", "mosaic_gpu", 4), ("pallas_tpu", "tpu", "tpu_custom_call", 2)],
)
def test_its_own_device_gets_the_kernel_and_not_the_interpreter(name, platform, target, count):
    case = in_type(random_case(**GROUPED), jnp.bfloat16)
    text = lowered_text(platform, case, implementation=name)
    assert text.count(f"custom_call @{target}") == count


@slow
@pytest.mark.parametrize(
    ("dtype", "sizes", "packing"),
    [
        ("bfloat16", {**GROUPED, "length": 140, "key_dim": 128, "value_dim": 128}, {}),
        ("bfloat16", {**ONE_HEAD, "key_dim": 256, "states": 3}, {"cu_seqlens": [0, 3, 3, 140]}),
        ("float32", {**ONE_HEAD, "rows": 2, "key_dim": 128}, {}),
    ],
)
def test_the_gpu_copies_and_barriers_give_right_values_without_races(
    monkeypatch, dtype, sizes, packing
):
    """The other tests run the GPU's kernels without `hopper.py`. This one interprets that too."""
    if jax.__version_info__ < (0, 12, 1) or jax.default_backend() != "cpu":
        pytest.skip("needs a CPU and the Mosaic GPU interpreter of jax 0.12.1")

    def interpreted(kernel, inputs, counts, _):
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
            return hopper.launch(kernel, inputs, counts)

    case = in_type(random_case(**sizes), dtype) | {name: np.int32(x) for name, x in packing.items()}
    monkeypatch.setattr(kernels, "_launch", interpreted)
    # The interpreter's callbacks cannot stand inside a derivative rule, so the passes run bare.
    tokens = Tokens(*(jnp.asarray(case[name]) for name in Tokens._fields))
    scale = jnp.full(case["g"].shape[::2], case["scale"])
    operands = Operands(tokens, scale, case["initial_state"], offsets=case.get("cu_seqlens"))

    @jax.jit
    def run(operands, d_results):
        method = Method(True, jax.lax.Precision.HIGHEST)
        results, saved = passes.forward_pass(operands, method, "pallas_gpu", save=True)
        return results, passes.backward_pass(operands, saved, d_results, method, "pallas_gpu")

    (out, state), d = run(operands, (case["d_out"], case["d_state"]))
    results = {"o": out, "final_state": state, "scale": d.scale.sum(), "initial_state": d.states}
    assert_close(results | d.tokens._asdict(), expected_of(case, **L2_NORM), TOLERANCES[dtype])


@slow
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        ("bfloat16", {"rows": 1, "length": 1000, "key_dim": 128, "value_dim": 128, **ALIKE}),
        ("bfloat16", {"length": 129, "value_heads": 2, "key_dim": 256, "value_dim": 130}),
        ("bfloat16", {"length": 1, "heads": 1, "value_heads": 3, "decay": "strong"}),
        ("float16", {"length": 200, **ALIKE}),
        ("float32", {"length": 256, "key_dim": 128, "value_dim": 128}),
    ],
)
def test_types_and_sizes(kernel, dtype, sizes):
    assert_right(kernel, in_type(random_case(**sizes), dtype))


@slow
def test_float32_keeps_its_digits_when_keys_are_alike(kernel):
    assert_right(kernel, random_case(**ONE_HEAD, **ALIKE), 2 * REFLECTING_TOLERANCE)


@slow
def test_the_default_precision_gives_up_only_a_few_bits(kernel):
    case = in_type(random_case(**GROUPED, correlation=0, beta=(0, 1)), jnp.bfloat16)
    run = compiled(chunk_gated_delta_rule, implementation=kernel, precision="default")
    assert TOLERANCES["bfloat16"] < max(errors(run(case), expected_of(case)).values()) < 6e-3


def test_a_document_is_untouched_by_the_others(kernel):
    case = in_type(shared_case(), jnp.bfloat16) | {"segment_ids": IDS}
    run = compiled(chunk_gated_delta_rule, implementation=kernel, **L2_NORM)
    second = IDS == 2
    case["d_out"][second] = 0
    changed = jax.tree.map(np.copy, case)
    changed["v"][0, 50, 1] = np.nan
    changed["g"][second] *= 3
    before, after = run(case), run(changed)
    for name in ("o", "q", "k", "v", "g", "beta"):
        np.testing.assert_array_equal(np.float32(after[name][~second]), before[name][~second])
        assert name == "o" or not np.any(before[name][second])
    spoiled = np.isnan(np.float32(after["o"][0])).any(2)
    np.testing.assert_array_equal(spoiled[:, 1], second[0] & (np.arange(260) >= 50))
    assert not spoiled[:, 0].any()


@slow
def test_vmap_maps_every_argument_offsets_included(kernel):
    offsets = np.int32([[0, 3, 3, 140], [0, 128, 149, 150]])
    cases = [
        random_case(**ONE_HEAD, states=3, seed=n) | {"cu_seqlens": offsets[n]} for n in range(2)
    ]
    run = jax.vmap(compiled(chunk_gated_delta_rule, implementation=kernel))
    results = run(jax.tree.map(lambda *x: np.stack(x), *cases))
    for n, case in enumerate(cases):
        assert_close({name: x[n] for name, x in results.items()}, expected_of(case))


@slow
@pytest.mark.parametrize(
    ("mode", "packing"), [("forward", "segment_ids"), ("reverse", "cu_seqlens")]
)
def test_second_derivatives_pass_through_plain_jax(kernel, mode, packing):
    assert_second_derivatives(rule_of(kernel), mode, packing)


@slow
def test_no_setting_of_jax_changes_the_results_of_padded_sequences(kernel):
    case = random_case(**ONE_HEAD, states=2) | {"cu_seqlens": np.int32([0, 70, 145])}
    expected = expected_of(case, **L2_NORM)
    for name in ("q", "k", "v", "g", "beta", "d_out"):
        case[name][:, 145:] = np.nan

    def rematerialized(output_final_state, **inputs):
        rule = rule_of(kernel, output_final_state=True, **L2_NORM)
        return jax.checkpoint(lambda x: rule(**x))(inputs)

    with (
        jax.enable_x64(),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.default_matmul_precision("bfloat16"),
        jax.disable_jit(),
    ):
        results = outputs_and_gradients(rematerialized, case)
    assert_close(results, expected)
