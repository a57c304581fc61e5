"""The program that stands for a gated delta rule in a table of timings."""

from gdr_jax.definition import Problem
from gdr_jax.program import build_program
from gdr_jax.tiling.tiles import CHUNK
from npu_model.chips import Chip
from npu_model.tile import Program
from npu_model.timings.measurement import Measurement, sizes

_MOST_SEQUENCES = 2**16


def program_for(row: Measurement, chip: Chip) -> Program:
    if (chunk := row.shape.get("chunk", CHUNK)) != CHUNK:
        raise ValueError(
            f"a kernel with chunks of {chunk} is not the one modelled, which has {CHUNK}"
        )
    names = ("seqs", "t", "hk", "hv", "dk", "dv")
    sequences, tokens, *heads_and_dims = sizes("shape", [row.shape.get(name) for name in names])
    if sequences > _MOST_SEQUENCES:
        raise ValueError(f"seqs may be at most {_MOST_SEQUENCES:,}; got {sequences:,}")
    key_heads, value_heads, key_dim, value_dim = heads_and_dims
    problem = Problem((tokens,) * sequences, key_heads, value_heads, key_dim, value_dim)
    return build_program(problem, chip=chip)
