"""The programs that `gdr_compilers.py` counts, compiled for a device that is only described.

This loads libtpu, so it is for that script's child process, which has no network.
"""

import functools
import json
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
from gdr_peers import load_maxtext, load_tokamax
from jax.experimental.topologies import get_topology_desc

from gdr_jax import chunk_gated_delta_rule

TPU_TOPOLOGIES = {"v5e": "v5e:2x2", "v6e": "v6e:2x2", "v7": "tpu7x:2x2x1"}
# XLA's GpuTargetConfigProto, with the data-sheet numbers of an H100 SXM.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  threads_per_warp: 32
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""
SEQUENCES = 8


def ours(implementation, call, layout, q, k, v, g, beta, *states):
    options = {"g": g, "beta": beta, "implementation": implementation}
    if call == "sequences":
        options |= {"cu_seqlens": layout, "initial_state": states[0], "output_final_state": True}
    elif call == "packed":
        options |= {"segment_ids": layout, "use_qk_l2norm_in_kernel": True}
    return chunk_gated_delta_rule(q, k, v, **options)[: 1 + len(states)]


def maxtext(_, *tokens):
    return load_maxtext()(*tokens)[:1]


def tokamax(_, *tokens):
    from tokamax import config

    with config.cross_compile(True):
        return (load_tokamax()(*tokens),)


def describe_device(target):
    if target in TPU_TOPOLOGIES:
        return get_topology_desc(TPU_TOPOLOGIES[target], "tpu").devices[0]
    return get_topology_desc(platform="cuda", topology="1x1x1", target_config=H100).devices[0]


def abstract_arguments(call, shape, dtype, sharding):
    """The ids or offsets, the arrays that have gradients, and the results' gradients."""
    rows, length, key_heads, value_heads, dim = shape
    array = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
    keys, values = (array((rows, length, heads, dim), dtype) for heads in (key_heads, value_heads))
    gates = array((rows, length, value_heads), jnp.float32)
    states = (array((SEQUENCES, value_heads, dim, dim), jnp.float32),) * (call == "sequences")
    layout = array((SEQUENCES + 1,) if states else (rows, length), jnp.int32)
    return layout, (keys, keys, values, gates, gates, *states), (values, *states)


def compile_job(*, target, path, call, shape, dtype, backward, folder):
    """Writes the program's HLO and the size of its temporaries to `folder`/program.json."""
    rule = {"maxtext": maxtext, "tokamax": tokamax}.get(path, functools.partial(ours, path, call))

    def program(layout, inputs, d_results):
        if not backward:
            return rule(layout, *inputs)
        results, pull_back = jax.vjp(functools.partial(rule, layout), *inputs)
        return results, pull_back(d_results)

    device = describe_device(target)
    mesh = jax.sharding.Mesh([device], ("device",))
    arguments = abstract_arguments(call, shape, dtype, jax.NamedSharding(mesh, jax.P()))
    # Pallas reads the chip from the mesh. tokamax interprets its kernels if the backend is a CPU.
    backend = "tpu" if path == "tokamax" else jax.default_backend()
    with (
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        mock.patch.object(jax, "default_backend", return_value=backend),
    ):
        lowered = jax.jit(program).lower(*arguments)
    compiled = lowered.compile()
    found = {
        "hlo": compiled.as_text(),
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
    }
    Path(folder, "program.json").write_text(json.dumps(found))
