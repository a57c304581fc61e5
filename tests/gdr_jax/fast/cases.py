"""Random inputs, and one way to get a call's outputs and gradients beside the oracle's."""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np
import pytest

from gdr_jax.fast import calls, chunk_gated_delta_rule, chunked, recurrent_gated_delta_rule
from tests.gdr_jax import oracle

# About 30 float32 roundings. A wrong formula or mask is off by far more.
TOLERANCE = 2e-6
# With beta near 2 every step is almost a reflection, so rounding errors do not die away.
REFLECTING_TOLERANCE = 1e-5

DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "initial_state", "scale")
DECAYS = {"none": (0, 0), "weak": (0, 0.1), "strong": (0, 5), "wiping": (10, 30)}

both_calls = pytest.mark.parametrize(
    "rule", [chunk_gated_delta_rule, recurrent_gated_delta_rule], ids=["chunk", "recurrent"]
)


def accelerator_rule(*arrays, **options):
    """The chunked call as a GPU or TPU runs it. Use it through `outputs_and_gradients`."""
    # Without its jit, whose cache holds the CPU's programs.
    with mock.patch.object(calls, "run_chunked", chunked.run_chunked.__wrapped__):
        return chunk_gated_delta_rule(*arrays, **options)


def _as_on_an_accelerator():
    def default_branch(*arguments, cpu, default):
        return default(*arguments)

    return mock.patch.object(jax.lax, "platform_dependent", default_branch)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def random_case(
    *, rows=2, length=77, heads=2, value_heads=4, key_dim=24, value_dim=20, states=None,
    correlation=0.5, decay="weak", beta=(0, 2), seed=0,
):  # fmt: skip
    """float32 arguments and output gradients. Tests share the default sizes to compile less."""
    random = np.random.default_rng(seed)
    keys, gates = (rows, length, heads, key_dim), (rows, length, value_heads)
    state = (states or rows, value_heads, key_dim, value_dim)
    common = unit(random.normal(size=(rows, 1, heads, key_dim)))
    own = unit(random.normal(size=keys))
    case = {
        "q": unit(random.normal(size=keys)),
        "k": unit(np.sqrt(correlation) * common + np.sqrt(1 - correlation) * own),
        "v": random.normal(size=(*gates, value_dim)),
        "g": -random.uniform(*DECAYS[decay], gates),
        "beta": random.uniform(*beta, gates),
        "initial_state": random.normal(size=state),
        "scale": 0.7,
        "d_out": random.normal(size=(*gates, value_dim)),
        "d_state": random.normal(size=state),
    }
    return {name: np.asarray(x, np.float32) for name, x in case.items()}


def by_channel(case, low=0.001, high=40, steady=True):
    """The case with a decay for each key channel: -g goes from `low` to `high` in every head."""
    shape = (*case["beta"].shape, case["k"].shape[3])
    rates = np.geomspace(low, high, shape[3]) * np.ones(shape)
    rates = rates if steady else np.random.default_rng(2).permuted(rates, axis=3)
    return case | {"g": np.float32(np.where(np.isnan(case["g"])[..., None], np.nan, -rates))}


def long_case(packing):
    """Several spans and a short last chunk. Boundaries fall inside spans and on their edges."""
    if packing == "cu_seqlens":
        offsets = np.int32([0, 70, 70, 304, 305, 590])
        return random_case(rows=1, length=601, states=5) | {packing: offsets}
    case = random_case(length=601, correlation=0.9, decay="none")
    if packing == "segment_ids":
        ids = np.repeat([0, 1, 2, 0, 2, 3], [9, 295, 1, 70, 26, 200])
        case[packing] = np.int32([ids, ids[::-1]])
        for name in ("q", "k", "v", "g", "beta", "d_out"):
            case[name][case[packing] == 0] = np.nan
    return case


def arguments(case):
    """The case without its output gradients."""
    return {name: x for name, x in case.items() if name not in ("d_out", "d_state")}


def outputs_and_gradients(rule, case, **options):
    """The same dict as the oracle's. Everything in `case` may be traced."""
    variables = {name: case[name] for name in DIFFERENTIABLE}
    packing = {name: x for name, x in arguments(case).items() if name not in variables}
    with _as_on_an_accelerator() if rule is accelerator_rule else contextlib.nullcontext():
        (out, state), pull_back = jax.vjp(
            lambda variables: rule(**variables, **packing, **options, output_final_state=True),
            variables,
        )
        (gradients,) = pull_back((case["d_out"].astype(out.dtype), case["d_state"]))
    return {"o": out, "final_state": state, **gradients}


@functools.cache
def compiled(rule, **options):
    return jax.jit(functools.partial(outputs_and_gradients, rule, **options))


def errors(actual, expected):
    """Relative rms errors by name. Scale's gradient is a sum that can cancel, so its error is
    taken against the size of its terms, which is about that of q's gradient.
    """
    found = {name: oracle.relative_rms(x, expected[name]) for name, x in actual.items()}
    if "scale" in found:
        size = max(abs(expected["scale"]), np.linalg.norm(expected["q"]))
        found["scale"] = abs(float(actual["scale"]) - expected["scale"]) / (size or 1)
    return found


def assert_close(actual, expected, tolerance=TOLERANCE):
    too_large = {name: e for name, e in errors(actual, expected).items() if not e <= tolerance}
    assert not too_large, too_large


def assert_matches_oracle(rule, case, tolerance=TOLERANCE, **options):
    l2_norm = options.get("use_qk_l2norm_in_kernel", False)
    expected = oracle.gated_delta_rule(**case, use_qk_l2norm_in_kernel=l2_norm)
    assert_close(compiled(rule, **options)(case), expected, tolerance)
