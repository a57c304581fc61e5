"""One layer out of a Qwen3.5 or Qwen3-Next model folder, and back under its tensors' names."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array
from safetensors import SafetensorError, safe_open

from gdr_jax.nnx.config import Config, as_config
from gdr_jax.nnx.forward import Weights
from gdr_jax.nnx.layer import GatedDeltaNet, Origin, float_type
from npu_model.arguments import one_of, whole_number
from npu_model.numerics import Arithmetic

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


INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MOST_JSON_BYTES = 2**28  # the index of a model with 200,000 tensors takes a tenth of this
STORED_TYPES = ("F32", "BF16", "F16", "F64")


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise ValueError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in UTF-8, UTF-16 or UTF-32."""
    _require_file(path)
    if (size := path.stat().st_size) > MOST_JSON_BYTES:
        raise ValueError(f"{path} must hold at most {MOST_JSON_BYTES} bytes; got {size}")
    if not size:
        raise ValueError(f"{path} is empty; download or write it again")
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object; got {type(contents).__name__}")
    return contents


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    _require_file(path)
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short or is not a safetensors file: {error}") from None


def _indexed_files(index: Path) -> dict[str, Path]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise ValueError(f"{index} must have a weight_map from tensor names to file names")
    for name, file in files.items():
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{index} must place {name} in a file of its folder; got {file!r}")
    return {name: index.parent / file for name, file in files.items()}


def find_tensors(folder: Path) -> dict[str, Path]:
    """The file of each tensor. As in transformers, a single file comes before an index."""
    if (folder / SINGLE_FILE).exists():
        paths = [folder / SINGLE_FILE]
    elif (folder / INDEX).exists():
        return _indexed_files(folder / INDEX)
    else:
        paths = sorted(folder.glob("[!.]*.safetensors"))
    if not paths:
        raise FileNotFoundError(f"{folder} holds no .safetensors file; no other format is read")
    files: dict[str, Path] = {}
    for path in paths:
        with _opened(path) as file:
            names = file.keys()
        if twice := sorted(files.keys() & names):
            raise ValueError(f"{twice[0]} is in both {files[twice[0]]} and {path}; remove one")
        files |= dict.fromkeys(names, path)
    return files


def read_tensor(path: Path, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """One tensor in its stored type. Its shape is checked before its bytes are read."""
    with _opened(path) as file:
        if name not in set(file.keys()):
            raise ValueError(f"{path} lacks {name}, which the index places there")
        header = file.get_slice(name)
        if header.get_dtype() not in STORED_TYPES:
            raise ValueError(
                f"{name} must have type {', '.join(STORED_TYPES)}; got {header.get_dtype()} "
                f"(quantized checkpoints are not read)"
            )
        if tuple(header.get_shape()) != shape:
            raise ValueError(
                f"{name} must have shape {list(shape)} to match config.json; "
                f"got {header.get_shape()} in {path}"
            )
        tensor: np.ndarray = file.get_tensor(name)
        return tensor


LAYER_PREFIX = re.compile(r"(?:.*\.)?layers\.(\d{1,9})\.linear_attn\.")


def _find_origin(names: Collection[str], index: int, folder: Path) -> Origin:
    """The layer's prefix and family, if the checkpoint holds that family's tensors and no more."""
    layers = {match[0]: int(match[1]) for name in names if (match := LAYER_PREFIX.match(name))}
    prefixes = sorted(prefix for prefix, number in layers.items() if number == index)
    if not prefixes:
        present = ", ".join(map(str, sorted(set(layers.values())))) or "none"
        raise ValueError(
            f"{folder} has no tensor named *layers.{index}.linear_attn.*; "
            f"its Gated DeltaNet layers are: {present}"
        )
    if len(prefixes) > 1:
        raise ValueError(f"{folder} holds layer {index} more than once: {', '.join(prefixes)}")
    prefix = prefixes[0]
    held = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    family = max(FAMILIES, key=lambda family: len(held & FAMILIES[family].keys()))
    if missing := [prefix + name for name in FAMILIES[family] if name not in held]:
        raise ValueError(f"{folder} lacks {', '.join(missing)}")
    if unknown := [prefix + name for name in sorted(held - FAMILIES[family].keys())]:
        raise ValueError(
            f"{folder} holds {', '.join(unknown)}, which the layer has no place for "
            f"(quantized checkpoints and adapters are not read)"
        )
    return Origin(prefix, family)


def load_layer(
    folder: str | os.PathLike[str],
    index: int,
    *,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike | None = None,
    precision: jax.lax.Precision | str | None = None,
    arithmetic: Arithmetic | None = None,
    implementation: str | None = None,
) -> GatedDeltaNet:
    """One Gated DeltaNet layer of a Qwen3.5 or Qwen3-Next model. Only its tensors are read.

    Args:
        folder: Holds config.json and safetensors files, with or without an index.
        index: The layer's place among all the model's layers, from 0.
        dtype, precision, arithmetic, implementation: As for `GatedDeltaNet`.
        param_dtype: Converts the parameters. None keeps each tensor's stored type.

    Raises:
        FileNotFoundError: If a file that is needed is missing.
        ValueError: If a file is damaged, or a tensor is missing or misshapen. It is named.
    """
    root, index = Path(folder).expanduser(), whole_number("index", index, least=0)
    param_dtype = None if param_dtype is None else float_type("param_dtype", param_dtype)
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder; give the one that holds config.json")
    settings = read_json(root / "config.json")
    try:
        config = as_config(settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{root / 'config.json'}: {error}") from None
    layer = nnx.eval_shape(
        lambda: GatedDeltaNet(
            config,
            dtype=dtype,
            precision=precision,
            arithmetic=arithmetic,
            implementation=implementation,
            rngs=nnx.Rngs(0),
        )
    )
    files = find_tensors(root)
    layer._origin = _find_origin(files, index, root)
    prefix, family = layer._origin.prefix, layer._origin.family
    shapes = {name: getattr(layer, name).shape for name in Weights._fields}
    for name in FAMILIES[family]:
        tensor = read_tensor(
            files[prefix + name], prefix + name, tensor_shape(name, family, shapes)
        )
        for part, value in split_tensor(name, tensor, family, config, shapes).items():
            setattr(layer, part, nnx.Param(jnp.asarray(value, param_dtype)))
    return layer


def export_layer(
    layer: GatedDeltaNet, *, prefix: str | None = None, family: str | None = None
) -> dict[str, Array]:
    """The layer's parameters under a checkpoint's names and in its layout, each in its own type.

    Args:
        layer: Loaded or new.
        prefix: Starts each name, as in "model.layers.0.linear_attn.". None takes the one that
            the layer was loaded from, and nothing for a new layer.
        family: "qwen3_5" or "qwen3_next". None takes the one that the layer was loaded from, and
            "qwen3_5" for a new layer.

    Example:
        >>> from gdr_jax.nnx import Config
        >>> layer = GatedDeltaNet(Config(8, 1, 2, 4, 4), rngs=nnx.Rngs(0))
        >>> export_layer(layer, prefix="layers.0.linear_attn.")["layers.0.linear_attn.A_log"].shape
        (2,)
    """
    if not isinstance(layer, GatedDeltaNet):
        raise TypeError(f"layer must be a GatedDeltaNet; got {type(layer).__name__}")
    prefix = layer._origin.prefix if prefix is None else prefix
    family = layer._origin.family if family is None else one_of("family", family, FAMILIES)
    parameters = {name: getattr(layer, name)[...] for name in Weights._fields}
    return {
        prefix + name: join_tensor(name, parameters, family, layer.config)
        for name in FAMILIES[family]
    }
