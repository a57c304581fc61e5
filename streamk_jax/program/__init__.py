"""Matmul and Matmul + LeakyReLU in the tile language."""

from streamk_jax.program.build import build_program

__all__ = ["build_program"]
