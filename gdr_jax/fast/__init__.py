"""The gated delta rule for training and decoding, under flash-linear-attention's names."""

from gdr_jax.fast.calls import (
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
    recurrent_gated_delta_rule,
)

__all__ = [
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "recurrent_gated_delta_rule",
]
