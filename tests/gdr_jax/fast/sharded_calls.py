"""The calls on many devices: right values, and no more communication than they need.

`test_sharding.py` runs these in a process with eight devices.
"""

import functools

import jax
import numpy as np
import pytest

from gdr_jax.fast import chunk_gated_delta_rule, recurrent_gated_delta_rule
from tests.gdr_jax import oracle
from tests.gdr_jax.fast.cases import (
    accelerator_rule,
    arguments,
    assert_close,
    by_channel,
    compiled,
    random_case,
)
from tests.gdr_jax.fast.meshes import (
    LETTERS,
    collectives,
    make_mesh,
    place_case,
    spec,
)

pytestmark = pytest.mark.unoptimised
PER_TOKEN = ("q", "k", "v", "g", "beta")
# For 4 or 8 devices: documents that end on a device's edge or inside it, that span several
# devices, and that go on after devices with nothing but padding.
LAYOUTS = [
    [(1, 96)],
    [(1, 24), (2, 24), (3, 5), (4, 43)],
    [(0, 30), (5, 10), (0, 40), (5, 16)],
    [(1, 20), (0, 31), (2, 21), (1, 1), (0, 23)],
    [(1, 23), (2, 1), (2, 25), (0, 47)],
    [(0, 96)],
]
IDS = np.int32([np.repeat(*zip(*layout, strict=True)) for layout in LAYOUTS])


def packed_case():
    case = random_case(rows=6, length=96, correlation=0.9) | {"segment_ids": IDS}
    for name in (*PER_TOKEN, "d_out"):
        case[name][IDS == 0] = np.nan
    return case


def under_shard_map(mesh, call=chunk_gated_delta_rule):
    def rule(output_final_state, **inputs):
        def work(inputs):
            axis = "t" if "t" in mesh.axis_names else None
            return call(**inputs, output_final_state=True, sequence_axis=axis)

        specs = {name: spec(mesh, LETTERS[name]) for name in inputs}
        results = (spec(mesh, "bth"), spec(mesh, "bh"))
        return jax.shard_map(work, mesh=mesh, in_specs=(specs,), out_specs=results)(inputs)

    return rule


def run_sharded(rule, mesh, case):
    """Checks the results against the oracle, and returns the program."""
    placed = place_case(mesh, case)
    program = compiled(rule).lower(placed).compile()
    results = program(placed)
    assert_close(results, oracle.gated_delta_rule(**case))
    assert results["o"].sharding.is_equivalent_to(placed["v"].sharding, 4)
    return program


@pytest.mark.parametrize(
    ("mode", "call"),
    [
        ("auto", "chunk"),
        pytest.param("auto", "accelerator", marks=pytest.mark.slow),
        pytest.param("auto", "recurrent", marks=pytest.mark.slow),
        pytest.param("explicit", "chunk", marks=pytest.mark.slow),
        pytest.param("explicit", "recurrent", marks=pytest.mark.slow),
    ],
)
def test_rows_and_heads_need_no_communication(mode, call):
    rules = {"chunk": chunk_gated_delta_rule, "recurrent": recurrent_gated_delta_rule}
    # Large enough that one device would cut it into tiles.
    case = random_case(rows=2, length=96, heads=4, value_heads=8, key_dim=128, value_dim=128)
    case["segment_ids"] = IDS[[1, 3]]
    program = run_sharded(rules.get(call, accelerator_rule), make_mesh(mode, b=2, h=4), case)
    assert collectives(program) == {("all-reduce", "")}  # the gradient of scale


def test_states_pass_between_devices_only_within_a_document():
    # Both calls split a sequence by the same code, and this one compiles sooner.
    run_sharded(recurrent_gated_delta_rule, make_mesh("explicit", t=8), packed_case())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "sizes", "packed"),
    [
        ("explicit", {"t": 4, "h": 2}, True),
        ("manual", {"b": 2, "t": 4}, False),
    ],
)
def test_a_split_sequence_passes_states_and_gathers_nothing(mode, sizes, packed):
    mesh = make_mesh(mode, **sizes)
    rule = under_shard_map(mesh) if mode == "manual" else chunk_gated_delta_rule
    case = packed_case() if packed else random_case(rows=6, length=96, decay="none")
    program = run_sharded(rule, mesh, case)
    sent = collectives(program)
    assert {kind for kind, _ in sent} == {"collective-permute", "all-reduce"}
    rows, heads = 6 // sizes.get("b", 1), 4 // sizes.get("h", 1)
    # States, document ids and the gradient of scale.
    assert {shape for _, shape in sent} <= {
        f"{rows},{heads},24,20",
        f"{rows}",
        "",
    }
    if not packed:
        return

    clean = jax.device_get(program(place_case(mesh, case)))
    case["k"][3, 60] = np.nan  # in the second document, which starts on an earlier device
    case["v"][1, 10] = np.nan
    spoiled = jax.device_get(program(place_case(mesh, case)))
    others = np.ones(IDS.shape, bool)
    others[3, 51:72] = others[1, :24] = False
    for name in ("o", *PER_TOKEN):
        np.testing.assert_array_equal(spoiled[name][others], clean[name][others])
    assert np.isnan(spoiled["o"][3, 60:72]).all()
    assert np.isnan(spoiled["o"][1, 10:24]).all()


@pytest.mark.slow
def test_per_channel_decay_is_sharded_like_the_scalar_one():
    program = run_sharded(
        chunk_gated_delta_rule, make_mesh("explicit", t=4, h=2), by_channel(packed_case())
    )
    assert {kind for kind, _ in collectives(program)} <= {"collective-permute", "all-reduce"}


@pytest.mark.slow
def test_gates_and_every_tokens_state_follow_sharded_rows_and_heads():
    inputs = arguments(by_channel(packed_case()))
    gate = {"A_log": np.float32([-1, 0, 1, 2]), "dt_bias": np.linspace(-1, 1, 96, dtype=np.float32)}
    run = functools.partial(
        recurrent_gated_delta_rule, **gate, use_gate_in_kernel=True, output_all_states=True
    )
    placed = place_case(make_mesh("explicit", b=2, h=2), inputs)
    _, states = run(**placed)
    assert states.sharding.is_equivalent_to(placed["v"].sharding, 5)
    assert_close({"states": states}, {"states": run(**inputs)[1]})
    with pytest.raises(ValueError, match="output_all_states needs each row's tokens on one device"):
        run(**place_case(make_mesh("explicit", t=4), inputs))


@pytest.mark.slow
def test_forward_mode_works_on_a_sequence_split_over_two_axes():
    inputs = arguments(random_case(length=16)) | {"initial_state": None}
    tokens = jax.P(None, ("t", "u"))

    @jax.jit
    @jax.shard_map(mesh=make_mesh("manual", t=2, u=2), in_specs=tokens, out_specs=tokens)
    def run(x):
        return chunk_gated_delta_rule(**x, scale=0.7, sequence_axis=("t", "u"))[0]

    fixed, v = {name: inputs[name] for name in PER_TOKEN}, inputs["v"]
    _, slope = jax.jvp(lambda v: run(fixed | {"v": v}), (v,), (v,))
    assert_close({"o": slope}, oracle.gated_delta_rule(**inputs))  # o is linear in v


@pytest.mark.slow
def test_offsets_work_with_sharded_heads_and_without_states_over_sharded_tokens():
    case = random_case(rows=1, length=96, states=3) | {"cu_seqlens": np.int32([0, 30, 30, 90])}
    placed = place_case(make_mesh("explicit", t=4, h=2), arguments(case))
    out, _ = chunk_gated_delta_rule(**placed | {"initial_state": None})
    assert_close({"o": out}, oracle.gated_delta_rule(**case | {"initial_state": None}))
    with pytest.raises(ValueError, match="cu_seqlens cannot take or return states when T is"):
        chunk_gated_delta_rule(**placed)

    run_sharded(chunk_gated_delta_rule, make_mesh("explicit", h=2), case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "mode", "sizes"),
    [
        ("pallas_gpu", "manual", {"b": 2, "h": 2}),
        ("pallas_gpu", "explicit", {"t": 4}),
        ("pallas_tpu", "manual", {"t": 2, "h": 2}),
        ("pallas_tpu", "explicit", {"b": 2, "h": 2}),
    ],
)
def test_the_kernels_run_on_each_share(implementation, mode, sizes):
    mesh = make_mesh(mode, **sizes)
    rule = functools.partial(chunk_gated_delta_rule, implementation=implementation)
    program = run_sharded(
        under_shard_map(mesh, rule) if mode == "manual" else rule, mesh, packed_case()
    )
    assert {kind for kind, _ in collectives(program)} <= {"collective-permute", "all-reduce"}
