"""Which parameters each tensor of a checkpoint holds, and in what order."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gdr_jax.nnx.config import Config
from gdr_jax.nnx.families import FAMILIES
from gdr_jax.nnx.parameters import list_parameters
from npu_model.arguments import ceil_div


def _kernels(letters: str) -> tuple[str, ...]:
    return tuple(f"{letter}_kernel" for letter in letters)


_DECAY = {
    "A_log": ("A_log",),
    "dt_bias": ("dt_bias",),
    "f_proj.weight": ("a_kernel",),
    "f_a_proj.weight": ("a_down",),
    "f_b_proj.weight": ("a_kernel",),
}
# Each tensor stacks the transposes of these parameters. No name has two meanings in two families.
PARTS: dict[str, tuple[str, ...]] = {
    "in_proj.weight": _kernels("qkvzba"),
    **{f"in_proj_{x}.weight": _kernels(x) for x in ("qkvz", "ba", "qkv", "z", "b", "a")},
    **{f"{x}_proj.weight": _kernels(x) for x in "qkvab"},
    "g_proj.weight": ("z_kernel",),
    **dict.fromkeys(("g_a_proj.weight", "g_proj.0.weight"), ("z_down",)),
    **dict.fromkeys(("g_b_proj.weight", "g_proj.1.weight"), ("z_kernel",)),
    "g_proj.1.bias": ("z_bias",),
    **_DECAY,
    **{f"forget_gate.{name}": parts for name, parts in _DECAY.items()},
    "f_proj.0.weight": ("a_down",),
    "f_proj.1.weight": ("a_kernel",),
    "conv1d.weight": ("q_conv", "k_conv", "v_conv"),
    **{f"{x}_conv1d.weight": (f"{x}_conv",) for x in "qkv"},
    **{f"{x}_conv.conv.weight": (f"{x}_conv",) for x in "qkv"},  # MLX's Kimi Linear
    **{f"{x}_conv1d.bias": (f"{x}_conv_bias",) for x in "qkv"},
    **dict.fromkeys(("norm.weight", "o_norm.weight", "out_norm.weight"), ("norm_scale",)),
    **dict.fromkeys(("out_proj.weight", "o_proj.weight", "dense.weight"), ("out_kernel",)),
}
# These repeat the stack for each key head.
_BY_KEY_HEAD = ("in_proj_qkvz.weight", "in_proj_ba.weight")
# transformers joins these on loading. On saving it cuts them into equal thirds, which are not q, k
# and v where v is wider, as in OLMo.
_THIRDS = ("q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight")

Shape = tuple[int, ...]


class Origin(NamedTuple):
    """How the checkpoint that a layer came from names and shapes its tensors."""

    prefix: str = ""
    tensors: tuple[tuple[str, Shape], ...] = ()


def parts_of(tensors: Collection[str]) -> list[str]:
    return [part for name in tensors for part in PARTS[name]]


def family_tensors(family: str, config: Config) -> list[str]:
    """Those of a family's tensors that such a layer fills."""
    parameters = list_parameters(config).keys()
    unused = (
        ["g_proj.weight"] if config.output_gate_rank else ["g_b_proj.weight", "g_proj.1.weight"]
    )
    unused += [] if config.decay_rank else ["f_b_proj.weight", "f_proj.1.weight"]
    return [x for x in FAMILIES[family].tensors if x not in unused and parameters >= set(PARTS[x])]


def tensor_shapes(name: str, config: Config, family: str | None) -> list[Shape]:
    """The shapes in which a tensor is found, the family's own first."""
    parameters = list_parameters(config)
    shapes = [parameters[part].shape for part in PARTS[name]]
    rows, rest = sum(shape[-1] for shape in shapes), shapes[0][:-1]
    if parameters[PARTS[name][0]].kind == "conv":
        found = [(rows, 1, *rest), (rows, *rest, 1)]  # torch's and MLX's
        if name in _THIRDS:
            total = sum(parameters[part].shape[1] for part in PARTS["conv1d.weight"])
            third = ceil_div(total, 3)
            found.append((min(third, total - third * _THIRDS.index(name)), 1, *rest))
        return found
    if PARTS[name] == ("A_log",) and config.per_channel_decay:
        return [(rows,), (1, 1, rows, 1)][:: -1 if family == "kimi_linear" else 1]
    return [(rows, *rest)]


def _groups(name: str, config: Config) -> int:
    return config.linear_num_key_heads if name in _BY_KEY_HEAD else 1


def split_tensors(tensors: Mapping[str, np.ndarray], config: Config) -> dict[str, np.ndarray]:
    """The parameters in a layer's tensors."""
    parameters, flat = list_parameters(config), {name: x.ravel() for name, x in tensors.items()}
    if flat.keys() >= set(_THIRDS):
        sizes = [math.prod(parameters[part].shape) for part in PARTS["conv1d.weight"]]
        if (stored := [flat[name].size for name in _THIRDS]) != sizes:
            if sum(stored) != sum(sizes):
                raise ValueError(
                    f"{', '.join(_THIRDS)} must hold {sum(sizes)} values in all; got {sum(stored)}"
                )
            flat["conv1d.weight"] = np.concatenate([flat.pop(name) for name in _THIRDS])
    found = {}
    for name, tensor in flat.items():
        groups, shapes = _groups(name, config), [parameters[part].shape for part in PARTS[name]]
        ends = np.cumsum([math.prod(shape) // groups for shape in shapes])
        pieces = np.split(tensor.reshape(groups, -1), ends[:-1], axis=1)
        for part, shape, piece in zip(PARTS[name], shapes, pieces, strict=True):
            found[part] = piece.reshape(shape[::-1]).T
    return found


def _gathered(x: Array) -> Array:
    """A tensor's rows mix the devices' shares, so an explicitly sharded array is made whole."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    whole: Array = jax.sharding.reshard(x, sharding.update(spec=jax.P()))  # type: ignore[no-untyped-call]
    return whole


@partial(jax.jit, static_argnums=(1, 2))
def join_tensors(
    parameters: Mapping[str, Array], tensors: tuple[tuple[str, Shape], ...], config: Config
) -> dict[str, Array]:
    """The reverse of `split_tensors`, given the tensors' names and shapes."""

    def join(name: str) -> Array:
        parts = (_gathered(parameters[part]) for part in PARTS[name])
        pieces = [part.T.reshape(_groups(name, config), -1) for part in parts]
        with jax.numpy_dtype_promotion("standard"):
            return jnp.concatenate(pieces, axis=1).ravel()

    shapes = dict(tensors)
    flat = {name: join(name) for name in shapes}
    if any(flat[name].size != math.prod(shape) for name, shape in tensors):
        ends = np.cumsum([math.prod(shapes[name]) for name in _THIRDS])
        flat |= zip(_THIRDS, jnp.split(join("conv1d.weight"), ends[:-1]), strict=True)
    return {name: flat[name].reshape(shape) for name, shape in tensors}
