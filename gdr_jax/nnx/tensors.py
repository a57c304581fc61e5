"""Where each parameter lies in a checkpoint's tensors, for both model families."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gdr_jax.nnx.config import Config

# Each tensor stacks the transposes of these parameters.
_SHARED = {
    "conv1d.weight": ("q_conv", "k_conv", "v_conv"),
    "A_log": ("A_log",),
    "dt_bias": ("dt_bias",),
    "norm.weight": ("norm_scale",),
    "out_proj.weight": ("out_kernel",),
}
FAMILIES = {
    "qwen3_5": {
        "in_proj_qkv.weight": ("q_kernel", "k_kernel", "v_kernel"),
        "in_proj_z.weight": ("z_kernel",),
        "in_proj_b.weight": ("b_kernel",),
        "in_proj_a.weight": ("a_kernel",),
        **_SHARED,
    },
    "qwen3_next": {
        "in_proj_qkvz.weight": ("q_kernel", "k_kernel", "v_kernel", "z_kernel"),
        "in_proj_ba.weight": ("b_kernel", "a_kernel"),
        **_SHARED,
    },
}
# These repeat the stack for each key head.
_BY_KEY_HEAD = ("in_proj_qkvz.weight", "in_proj_ba.weight")

Shapes = Mapping[str, tuple[int, ...]]


def _groups(name: str, config: Config) -> int:
    return config.linear_num_key_heads if name in _BY_KEY_HEAD else 1


def tensor_shape(name: str, family: str, shapes: Shapes) -> tuple[int, ...]:
    """The stored shape of a tensor, given those of the parameters."""
    parts = [shapes[part] for part in FAMILIES[family][name]]
    return (
        sum(part[-1] for part in parts),
        *([1] if name == "conv1d.weight" else []),
        *parts[0][:-1],
    )


def split_tensor(
    name: str, tensor: np.ndarray, family: str, config: Config, shapes: Shapes
) -> dict[str, np.ndarray]:
    """The parameters in one tensor."""
    parts, groups = FAMILIES[family][name], _groups(name, config)
    ends = np.cumsum([shapes[part][-1] // groups for part in parts])
    pieces = np.split(tensor.reshape(groups, ends[-1], -1), ends[:-1], axis=1)
    return {
        part: piece.reshape(shapes[part][::-1]).T for part, piece in zip(parts, pieces, strict=True)
    }


def join_tensor(name: str, parameters: Mapping[str, Array], family: str, config: Config) -> Array:
    """The reverse of `split_tensor`."""
    parts, groups = [parameters[part] for part in FAMILIES[family][name]], _groups(name, config)
    pieces = [part.T.reshape(groups, part.shape[-1] // groups, -1) for part in parts]
    shapes = {part: value.shape for part, value in parameters.items()}
    return jnp.concatenate(pieces, axis=1).reshape(tensor_shape(name, family, shapes))
