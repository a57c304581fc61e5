"""The 310P kernel's blocked algorithm on whole problems, rounding by rounding."""

from gdr_jax.exact.api import reference
from gdr_jax.exact.loop import STAGES
from gdr_jax.exact.plan import chunks

__all__ = ["STAGES", "chunks", "reference"]
