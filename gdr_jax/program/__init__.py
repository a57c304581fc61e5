"""The kernel in the tile language, a module for each group of phases."""

from gdr_jax.program.build import build_program

__all__ = ["build_program"]
