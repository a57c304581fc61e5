"""The 310P kernel's blocked algorithm on whole problems, rounding by rounding."""

from gdr_jax.exact.api import reference, run_stages
from gdr_jax.exact.float64 import float64_outputs
from gdr_jax.exact.layout import STAGES, Chunk, chunks

__all__ = ["STAGES", "Chunk", "chunks", "float64_outputs", "reference", "run_stages"]
