"""The layer's sizes, and the choices in which the model families differ."""

import dataclasses
import math
import numbers
from typing import Any

from npu_model.arguments import one_of, whole_number
from npu_model.kernel.operands import true_or_false

# Far above any model's, and low enough that a damaged file cannot ask for endless work.
MOST_CHANNELS = 2**20
MOST_TAPS = 64


def real_number(name: str, value: Any, *, sign: int) -> float:
    """`value` as a float, if it is finite and on the side of 0 that `sign` gives."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not 0 < sign * float(value) < math.inf:
        side = "above" if sign > 0 else "below"
        raise ValueError(f"{name} must be {side} 0 and finite; got {value!r}")
    return float(value)


def gate_activation(name: str, value: Any) -> str:
    """The output gate's activation under its one name here; "swish" is "silu"."""
    return "sigmoid" if one_of(name, value, ("silu", "swish", "sigmoid")) == "sigmoid" else "silu"


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes and options of a Gated DeltaNet layer. The defaults give Qwen3.5's.

    Attributes:
        hidden_size: The width of the layer's input and output.
        linear_num_key_heads: H, the heads of q and k.
        linear_num_value_heads: Hv, the heads of v; a multiple of H.
        linear_key_head_dim: Dk.
        linear_value_head_dim: Dv.
        linear_conv_kernel_dim: The taps of the short convolution.
        rms_norm_eps: Added to the mean square in the output's norm.
        output_gate_type: The output gate's activation, "silu" or "sigmoid".
        linear_allow_neg_eigval: Doubles beta, so that a token can flip the state's sign.
        use_gate: False leaves the output gate out.
        use_short_conv: False leaves the convolution out, but not its activation.
        conv_bias: Whether the convolution adds a bias.
        per_channel_decay: One decay for each key channel of a head (Kimi Delta Attention).
        decay_lower_bound: If given, `g = bound sigmoid(exp(A_log) (a + dt_bias))`.
        decay_rank: If given, the decay's projection is a product of two matrices of this rank.
        output_gate_rank: The same for the output gate's projection.
        output_gate_bias: Whether the output gate's projection adds a bias.

    Example:
        >>> Config(1024, 16, 16, 128, 128).linear_conv_kernel_dim  # Qwen3.5-0.8B
        4
    """

    hidden_size: int
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    _: dataclasses.KW_ONLY
    linear_conv_kernel_dim: int = 4
    rms_norm_eps: float = 1e-6
    output_gate_type: str = "silu"
    linear_allow_neg_eigval: bool = False
    use_gate: bool = True
    use_short_conv: bool = True
    conv_bias: bool = False
    per_channel_decay: bool = False
    decay_lower_bound: float | None = None
    decay_rank: int | None = None
    output_gate_rank: int | None = None
    output_gate_bias: bool = False

    def __post_init__(self) -> None:
        for name in FIELDS:
            object.__setattr__(self, name, check_field(name, getattr(self, name)))
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError(
                f"linear_num_value_heads must be a multiple of linear_num_key_heads "
                f"({self.linear_num_key_heads}); got {self.linear_num_value_heads}"
            )
        for name, needed in _NEEDS.items():
            if getattr(self, name) and not getattr(self, needed):
                raise ValueError(f"{name}={getattr(self, name)} needs {needed}=True; got False")


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
_NEEDS = {
    "conv_bias": "use_short_conv",
    "output_gate_rank": "use_gate",
    "output_gate_bias": "use_gate",
}


def check_field(field: str, value: Any, name: str | None = None) -> Any:
    """`value` as the field of `Config` holds it. An error calls it `name`, if that is given."""
    name = name or field
    if value is None and FIELDS[field].default is None:
        return None
    if field == "output_gate_type":
        return gate_activation(name, value)
    if field in ("rms_norm_eps", "decay_lower_bound"):
        return real_number(name, value, sign=1 if field == "rms_norm_eps" else -1)
    if FIELDS[field].type is bool:
        return true_or_false(name, value)
    most = MOST_TAPS if field == "linear_conv_kernel_dim" else MOST_CHANNELS
    return whole_number(name, value, least=1, most=most)
