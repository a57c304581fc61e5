"""The Gated DeltaNet layer in Flax, and the checkpoints of the models that use it."""

from gdr_jax.nnx.cache import Cache
from gdr_jax.nnx.checkpoint import export_layer, load_layer
from gdr_jax.nnx.config import Config
from gdr_jax.nnx.layer import GatedDeltaNet, linen_layer

__all__ = ["Cache", "Config", "GatedDeltaNet", "export_layer", "linen_layer", "load_layer"]
