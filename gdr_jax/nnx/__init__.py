"""The Gated DeltaNet layer of Qwen3.5 and Qwen3-Next in Flax, and its checkpoints."""

from gdr_jax.nnx.checkpoint import export_layer, load_layer
from gdr_jax.nnx.config import Config
from gdr_jax.nnx.forward import Cache
from gdr_jax.nnx.layer import GatedDeltaNet, linen_layer

__all__ = ["Cache", "Config", "GatedDeltaNet", "export_layer", "linen_layer", "load_layer"]
