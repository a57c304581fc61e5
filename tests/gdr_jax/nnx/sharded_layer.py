"""The layer on many devices. `test_sharding.py` runs these in a process with eight."""

import jax
import numpy as np
import pytest
from flax import nnx

from gdr_jax.nnx import export_layer, load_layer
from npu_model import EXACT
from tests.gdr_jax.fast.meshes import collectives, make_mesh, place, spec
from tests.gdr_jax.fast.sharded_calls import IDS
from tests.gdr_jax.nnx.layers import assert_close, inputs, new_layer, recorded, saved, write_folder

pytestmark = [pytest.mark.slow, pytest.mark.unoptimised]


def shard_heads(mesh, layer):
    letters = {"out_kernel": "h", "A_log": "h", "dt_bias": "h", "norm_scale": ""}
    state = nnx.to_pure_dict(nnx.state(layer))
    nnx.update(layer, {name: place(mesh, x, letters.get(name, ".h")) for name, x in state.items()})
    return layer


def gradients(apply, layer, x, ids):
    y, pull_back = jax.vjp(lambda layer, x: apply(layer, x, ids), layer, x)
    return y, pull_back(y)


def call(layer, x, ids, **options):
    return layer(x, segment_ids=ids, **options)


@pytest.mark.parametrize(
    ("mode", "sizes"),
    [
        ("auto", {"b": 2, "h": 2}),
        ("explicit", {"b": 2, "t": 2, "h": 2}),
        ("manual", {"t": 8}),
    ],
)
def test_values_and_gradients_match_one_device_and_nothing_is_gathered(mode, sizes):
    mesh, x = make_mesh(mode, **sizes), inputs(rows=6, length=96)
    apply = call
    if mode == "manual":
        apply = jax.shard_map(
            lambda *shares: call(*shares, sequence_axis="t"),
            mesh=mesh,
            in_specs=(spec(mesh, ""), spec(mesh, "bt"), spec(mesh, "bt")),
            out_specs=spec(mesh, "bt"),
        )
    run = jax.jit(gradients, static_argnums=0)
    expected = run(call, new_layer(), x, IDS)
    placed = (shard_heads(mesh, new_layer()), place(mesh, x, "bt"), place(mesh, IDS, "bt"))
    program = run.lower(apply, *placed).compile()
    assert_close(program(*placed), expected)
    needed = {"all-reduce", "collective-permute"} if "t" in sizes else {"all-reduce"}
    assert {kind for kind, _ in collectives(program)} == needed


def test_a_prefill_split_finer_than_the_convolution_leaves_the_same_cache():
    layer, mesh = new_layer(), make_mesh("explicit", t=8)
    x, mask = inputs(length=8), np.bool([[1] * 8, [0, 1, 0, 0, 0, 0, 1, 0]])
    _, cache = layer.extend(x, layer.init_cache(2))
    for given in (mask, None):
        results = layer.extend(place(mesh, x, "bt"), cache, mask=given)
        assert_close(results, layer.extend(x, cache, mask=given))


def test_a_per_channel_layer_loads_sharded_takes_adapters_serves_and_exports(tmp_path):
    config, tensors = saved("kda")
    x, mesh = recorded()["x"][[0, 0], :3], make_mesh("explicit", b=2, h=2)
    with jax.set_mesh(mesh):
        folder = write_folder(tmp_path, config, tensors)
        layer = load_layer(folder, 0, hidden_axis="b", heads_axis="h")
        assert layer.out_kernel.sharding.spec == jax.P("h", "b")
        layer.add_lora(2, kernels=["v_kernel", "out_kernel"], rngs=nnx.Rngs(1))
        y, caches = layer.extend(place(mesh, x, "b"), layer.init_cache(2), output_all_states=True)
        exported = export_layer(layer)
    assert_close(np.asarray(y)[1], recorded()["kda/y"][0, :3])
    assert jax.typeof(caches.state).sharding.spec[:3] == ("b", None, "h")
    assert_close(exported, tensors, 0)


def test_a_rounded_layer_shards_rows_and_refuses_to_split_them():
    layer, x = new_layer(arithmetic=EXACT), inputs(length=8)
    # One flipped fp16 rounding is 5e-4 of its value.
    assert_close(layer(place(make_mesh("explicit", b=2), x, "b")), layer(x), 5e-4)
    with pytest.raises(ValueError, match="can shard heads and unpacked rows"):
        layer(place(make_mesh("explicit", t=2), x, "bt"))
