"""The six templates in the tile language."""

from softmax_jax.program.build import build_program

__all__ = ["build_program"]
