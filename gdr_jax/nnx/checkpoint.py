"""One layer out of a model's folder, and back under its tensors' names."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from gdr_jax.nnx.config import FIELDS, Config
from gdr_jax.nnx.families import FAMILIES, as_config, find_family
from gdr_jax.nnx.folders import find_tensors, read_json, read_tensor
from gdr_jax.nnx.layer import GatedDeltaNet, float_type
from gdr_jax.nnx.parameters import list_parameters
from gdr_jax.nnx.tensors import (
    PARTS,
    Origin,
    family_tensors,
    join_tensors,
    parts_of,
    split_tensors,
    tensor_shapes,
)
from npu_model.arguments import one_of, whole_number
from npu_model.numerics import Arithmetic

# Outside `linear_attn`, only a decay or a convolution tells the layer from softmax attention.
LAYER_PREFIX = re.compile(
    r"(?:.*\.)?layers\.(\d{1,9})\."
    r"(?:linear_attn\.|(?:attn|self_attn|attention)\.(?=A_log|dt_bias|forget_gate|q_conv1d))"
)
# What GPTQ, AWQ, FP8, compressed-tensors, bitsandbytes and MLX store beside or for a weight.
QUANTIZED = re.compile(r"[._](qweight|qzeros|scales?|scale_inv|packed|absmax|SCB)$")


def _find_prefix(names: Collection[str], index: int, folder: Path) -> str:
    layers = {match[0]: int(match[1]) for name in names if (match := LAYER_PREFIX.match(name))}
    prefixes = sorted(prefix for prefix, number in layers.items() if number == index)
    if not prefixes:
        present = ", ".join(map(str, sorted(set(layers.values())))) or "none"
        raise ValueError(
            f"{folder} has no tensor named *layers.{index}.linear_attn.*, nor another delta-rule "
            f"layer there; its Gated DeltaNet layers are: {present}"
        )
    if len(prefixes) > 1:
        raise ValueError(f"{folder} holds layer {index} more than once: {', '.join(prefixes)}")
    return prefixes[0]


def _check_tensors(
    held: set[str], prefix: str, config: Config, family: str, folder: Path, quantized: bool
) -> None:
    """The tensors must give each parameter once, and nothing else."""
    parameters = list_parameters(config).keys()
    placed = {name for name in held if name in PARTS and parameters >= set(PARTS[name])}
    counts, unknown = Counter(parts_of(placed)), sorted(held - placed)
    listed = ", ".join(prefix + name for name in unknown)
    if any(quantized or QUANTIZED.search(name) for name in unknown):
        raise ValueError(
            f"the layer is quantized, and quantized checkpoints are not read: {folder} holds "
            f"{listed}. Load the model that it was made from"
        )
    if unknown:
        raise ValueError(
            f"{folder} holds {listed}, which the layer of its config has no place for "
            f"(merge adapters first; an unknown family is not read)"
        )
    if absent := parameters - counts.keys():
        usual = [name for name in family_tensors(family, config) if absent & set(PARTS[name])]
        missing = [prefix + name for name in usual] or [f"a tensor for {min(absent)}"]
        raise ValueError(f"{folder} lacks {', '.join(missing)}")
    if twice := sorted(name for name in placed if any(counts[part] > 1 for part in PARTS[name])):
        names = ", ".join(prefix + name for name in twice)
        raise ValueError(f"{folder} holds a parameter more than once, in {names}")


def _guess_family(held: set[str], settings: Mapping[str, Any] | None, folder: Path) -> str:
    """For a config without `model_type`. Outside Qwen, names do not tell the layer's options."""
    family = max(FAMILIES, key=lambda name: len(held & set(FAMILIES[name].tensors)))
    if "q_proj.weight" in held and settings is not None and not FIELDS.keys() <= settings.keys():
        raise ValueError(
            f"{folder / 'config.json'} must have a model_type, or every field of Config, since "
            f"families with different layers share these tensors' names"
        )
    return family


def load_layer(
    folder: str | os.PathLike[str],
    index: int,
    *,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    precision: jax.lax.Precision | str | None = None,
    arithmetic: Arithmetic | None = None,
    implementation: str | None = None,
    chunk_size: int | None = None,
    hidden_axis: str | None = None,
    heads_axis: str | None = None,
    sow_intermediates: bool = False,
    config: Config | Mapping[str, Any] | None = None,
) -> GatedDeltaNet:
    """One delta-rule layer of a model. Only its tensors are read.

    Args:
        folder: Holds config.json and safetensors files, with or without an index.
        index: The layer's place among all the model's layers, from 0.
        dtype, precision, arithmetic, implementation, chunk_size, hidden_axis, heads_axis,
            sow_intermediates: As for `GatedDeltaNet`.
        param_dtype: Converts the parameters. None keeps each tensor's stored type.
        config: Takes the place of config.json, as for a family that is not known here.

    Raises:
        FileNotFoundError: If a file that is needed is missing.
        ValueError: If a file is damaged, a tensor is missing or misshapen, the layer is quantized,
            or its family or one of its config's keys is not modelled. The cause is named.
    """
    root, index = Path(folder).expanduser(), whole_number("index", index, least=0)
    param_dtype = None if param_dtype is None else float_type("param_dtype", param_dtype)
    if not root.is_dir():
        raise FileNotFoundError(
            f"{root} is not a folder; give the one that holds config.json. A model on the Hugging "
            "Face Hub must be downloaded first"
        )
    source = read_json(root / "config.json") if config is None else config
    try:
        layer_config = as_config(source)
    except (TypeError, ValueError) as error:
        if config is not None:
            raise
        raise ValueError(f"{root / 'config.json'}: {error}") from None
    settings = None if isinstance(source, Config) else source

    files = find_tensors(root)
    prefix = _find_prefix(files, index, root)
    held = {name.removeprefix(prefix) for name in files if name.startswith(prefix)}
    family = find_family(settings or {}) or _guess_family(held, settings, root)
    quantized = any((settings or {}).get(key) for key in ("quantization_config", "quantization"))
    _check_tensors(held, prefix, layer_config, family, root, quantized)

    layer = nnx.eval_shape(
        lambda: GatedDeltaNet(
            layer_config,
            dtype=dtype,
            precision=precision,
            arithmetic=arithmetic,
            implementation=implementation,
            chunk_size=chunk_size,
            hidden_axis=hidden_axis,
            heads_axis=heads_axis,
            sow_intermediates=sow_intermediates,
            rngs=nnx.Rngs(0),
        )
    )
    tensors = {
        name: read_tensor(
            files[prefix + name], prefix + name, tensor_shapes(name, layer_config, family)
        )
        for name in sorted(held)
    }
    for name, value in split_tensors(tensors, layer_config).items():
        metadata = getattr(layer, name).get_metadata()
        setattr(layer, name, nnx.Param(jnp.asarray(value, param_dtype), **metadata))
    layer._origin = Origin(prefix, tuple((name, x.shape) for name, x in tensors.items()))
    return layer


def _misfit(family: str, config: Config) -> str | None:
    """Why a family's code could not run such a layer, if it could not."""
    for field, value in FAMILIES[family].fixed.items():
        if getattr(config, field) != value:
            return f"always has {field}={value!r}; got a layer with {getattr(config, field)!r}"
    parameters, placed = list_parameters(config), parts_of(family_tensors(family, config))
    if left := [name for name in parameters if name not in placed]:
        return f"has no tensors for this layer's {', '.join(left)}"
    return None


def _choose_family(config: Config) -> str:
    for family in FAMILIES:
        if _misfit(family, config) is None:
            return family
    raise ValueError(f"no family has a layer of {config}; save `nnx.state(layer)` instead")


def export_layer(
    layer: GatedDeltaNet, *, prefix: str | None = None, family: str | None = None
) -> dict[str, Array]:
    """The layer's parameters under a checkpoint's names and in its layout, each in its own type.

    LoRA adapters are merged into the kernels that come back.

    Args:
        layer: Loaded or new.
        prefix: Starts each name, as in "model.layers.0.linear_attn.". None takes the one that
            the layer was loaded from, and nothing for a new layer.
        family: "qwen3_5", "qwen3_next", "lara_mini", "gated_deltanet", "olmo_hybrid",
            "kimi_linear", "glm5_next", "bailing_hybrid" or "kda". None takes the names and shapes
            that the layer was loaded from, and for a new layer the first of these that fits it.

    Example:
        >>> layer = GatedDeltaNet(Config(8, 1, 2, 4, 4), rngs=nnx.Rngs(0))
        >>> export_layer(layer, prefix="layers.0.linear_attn.")["layers.0.linear_attn.A_log"].shape
        (2,)
    """
    if not isinstance(layer, GatedDeltaNet):
        raise TypeError(f"layer must be a GatedDeltaNet; got {type(layer).__name__}")
    config, shapes = layer.config, dict(layer._origin.tensors)
    prefix = layer._origin.prefix if prefix is None else prefix
    if family is not None or not shapes:
        family = _choose_family(config) if family is None else one_of("family", family, FAMILIES)
        if reason := _misfit(family, config):
            raise ValueError(f"the family {family} {reason}")
        shapes = {x: tensor_shapes(x, config, family)[0] for x in family_tensors(family, config)}
    tensors = join_tensors(layer._merged_parameters(), tuple(shapes.items()), config)
    return {prefix + name: tensors[name] for name in shapes}
