"""The layer: its parameters and its arguments' checks. The arithmetic is in `forward.py`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from gdr_jax.fast import checks
from gdr_jax.nnx.config import Config, as_config
from gdr_jax.nnx.forward import Cache, Settings, Weights, apply_layer, check_cache, empty_cache
from npu_model.arguments import whole_number
from npu_model.numerics import Arithmetic

# At first exp(A_log) is uniform in one range and softplus(dt_bias) log-uniform in the other, so
# that heads remember from one token to a thousand.
INITIAL_RATES = (1, 16)
INITIAL_STEPS = (0.001, 0.1)


@dataclass(frozen=True)
class Origin:
    """How a checkpoint names and lays out the layer's tensors."""

    prefix: str = ""
    family: str = "qwen3_5"


def float_type(name: str, dtype: Any) -> np.dtype[Any]:
    """`dtype` as a NumPy type, if it is one that the layer works in."""
    try:
        known = dtype is not None and np.dtype(dtype).name in checks.FLOAT_TYPES
    except TypeError:
        known = False
    if not known:
        raise TypeError(f"{name} must be one of {', '.join(checks.FLOAT_TYPES)}; got {dtype!r}")
    return jax.dtypes.canonicalize_dtype(dtype)


class GatedDeltaNet(nnx.Module):
    """The linear-attention layer of Qwen3.5 and Qwen3-Next.

        q, k, v = silu(convolution(x W_q, x W_k, x W_v)), with q and k at unit length
        o = gated_delta_rule(q, k, v, g=-exp(A_log) softplus(x W_a + dt_bias), beta=sigmoid(x W_b))
        y = (rms_norm(o) silu(x W_z)) W_out

    Args:
        config: A `Config`, or the contents of a model's config.json.
        dtype: Of the projections and the result. None takes the wider of x's and the kernels'.
            The convolution, the gates, the state and the norm are worked in float32 or wider.
        param_dtype: Of the parameters.
        precision: Of the matrix products on a GPU or TPU. None is the highest.
        arithmetic: If given, such as `npu_model.EXACT`, the rule is `gdr_jax.reference`: the
            310P's kernel with all its roundings, which gradients pass straight through.
        implementation: Of the rule, as in `chunk_gated_delta_rule`. A single token always takes
            the recurrent rule.
        rngs: For the initial values.

    Example:
        >>> layer = GatedDeltaNet(Config(8, 1, 2, 4, 4), rngs=nnx.Rngs(0))
        >>> y, cache = layer.extend(jnp.ones((3, 1, 8)), layer.init_cache(3))
        >>> y.shape, cache.state.shape
        ((3, 1, 8), (3, 2, 4, 4))

    Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024.
    """

    def __init__(
        self,
        config: Config | Mapping[str, Any],
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.Precision | str | None = None,
        arithmetic: Arithmetic | None = None,
        implementation: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if not (arithmetic is None or isinstance(arithmetic, Arithmetic)):
            raise TypeError(f"arithmetic must be an Arithmetic or None; got {arithmetic!r}")
        if arithmetic is not None and implementation is not None:
            raise ValueError("expected at most one of arithmetic and implementation; got both")
        self.config = config = as_config(config)
        self.dtype = None if dtype is None else float_type("dtype", dtype)
        self.precision = checks.check_precision(precision)
        self.arithmetic = arithmetic
        self.implementation = checks.check_implementation(implementation)
        self._origin = Origin()
        param_dtype = float_type("param_dtype", param_dtype)

        def parameter(value: Array) -> nnx.Param[Array]:
            # Drawn in float32: a 16-bit draw has few values, and 0 is one of them.
            return nnx.Param(value.astype(param_dtype))

        def uniform(shape: tuple[int, ...], low: float, high: float) -> Array:
            return jax.random.uniform(rngs.params(), shape, np.float32, low, high)

        def kernel(inputs: int, outputs: int) -> nnx.Param[Array]:
            draw = nnx.initializers.lecun_normal()
            return parameter(draw(rngs.params(), (inputs, outputs), np.float32))

        def convolution(channels: int) -> nnx.Param[Array]:
            taps = config.linear_conv_kernel_dim
            return parameter(uniform((taps, channels), -(taps**-0.5), taps**-0.5))

        hidden, heads = config.hidden_size, config.linear_num_value_heads
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = heads * config.linear_value_head_dim
        # One array for each part, so that each can be sharded over its own heads.
        self.q_kernel, self.k_kernel = kernel(hidden, keys), kernel(hidden, keys)
        self.v_kernel, self.z_kernel = kernel(hidden, values), kernel(hidden, values)
        self.a_kernel, self.b_kernel = kernel(hidden, heads), kernel(hidden, heads)
        self.q_conv, self.k_conv, self.v_conv = map(convolution, (keys, keys, values))
        self.A_log = parameter(jnp.log(uniform((heads,), *INITIAL_RATES)))
        steps = jnp.exp(uniform((heads,), *np.log(INITIAL_STEPS).tolist()))
        self.dt_bias = parameter(jnp.log(jnp.expm1(steps)))
        self.norm_scale = parameter(jnp.ones(config.linear_value_head_dim))
        self.out_kernel = kernel(values, hidden)

    def __call__(
        self,
        x: Float[ArrayLike, "B T hidden"],
        *,
        segment_ids: Int[ArrayLike, "B T"] | None = None,
        sequence_axis: str | None = None,
    ) -> Float[Array, "B T hidden"]:
        """Runs whole sequences.

        Args:
            x: The tokens.
            segment_ids: 0 marks padding, which is skipped and has zero outputs. A token whose id
                differs from the last non-zero one starts a new document. May be traced, unless
                the layer has an `arithmetic`.
            sequence_axis: Inside `jax.shard_map`, the mesh axis over which T is split.
        """
        tokens = self._check_input(x)
        if segment_ids is not None:
            segment_ids = checks.check_segment_ids(segment_ids, tokens)
        return self._run(tokens, self.init_cache(len(tokens)), segment_ids, sequence_axis)[0]

    def init_cache(self, batch: int) -> Cache:
        """The cache of `batch` empty sequences. It keeps its shapes and type as they grow."""
        rows = whole_number("batch", batch, least=0)
        return empty_cache(
            self.config, rows, self.q_kernel.dtype if self.dtype is None else self.dtype
        )

    def extend(
        self,
        x: Float[ArrayLike, "B T hidden"],
        cache: Cache,
        *,
        mask: Bool[ArrayLike, "B T"] | None = None,
        sequence_axis: str | None = None,
    ) -> tuple[Float[Array, "B T hidden"], Cache]:
        """Continues sequences by any number of tokens: prefill, continuation and decoding.

        Args:
            x: The new tokens.
            cache: From `init_cache` or the last call. It is not changed.
            mask: False or 0 marks tokens to skip. They have zero outputs and leave no trace.
            sequence_axis: Inside `jax.shard_map`, the mesh axis over which T is split.

        Returns:
            The new tokens' outputs, and the cache after them.
        """
        tokens = self._check_input(x)
        check_cache(cache, self.config, len(tokens))
        if mask is not None:
            mask = checks.check_segment_ids(mask, tokens, name="mask").astype(bool)
        return self._run(tokens, cache, mask, sequence_axis)

    def _check_input(self, x: Any) -> Array:
        """x in the type of the projections."""
        array = checks.float_array("x", x)
        checks.require_shape("x", array, B=None, T=None, hidden_size=self.config.hidden_size)
        with jax.numpy_dtype_promotion("standard"):
            widest = jnp.promote_types(array.dtype, self.q_kernel.dtype)
        return array.astype(widest if self.dtype is None else self.dtype)

    def _run(
        self, x: Array, cache: Cache, segment_ids: Any, sequence_axis: str | None
    ) -> tuple[Array, Cache]:
        weights = Weights(*(getattr(self, name)[...] for name in Weights._fields))
        axis = checks.check_sequence_axis(sequence_axis)
        settings = Settings(self.config, self.precision, self.arithmetic, self.implementation, axis)
        return apply_layer(weights, x, cache, segment_ids, settings)


def linen_layer(
    config: Config | Mapping[str, Any],
    *,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike = jnp.float32,
    precision: jax.lax.Precision | str | None = None,
    arithmetic: Arithmetic | None = None,
    implementation: str | None = None,
    name: str | None = None,
) -> nnx.bridge.ToLinen:
    """`GatedDeltaNet` as a Linen module, with parameters of the same names.

    Args:
        config, dtype, param_dtype, precision, arithmetic, implementation: As for `GatedDeltaNet`.
        name: The module's name within its parent.

    Example:
        >>> module, x = linen_layer(Config(8, 1, 2, 4, 4)), jnp.ones((3, 1, 8))
        >>> module.init(jax.random.key(0), x)["params"]["v_kernel"].shape
        (8, 8)
    """
    module: nnx.bridge.ToLinen = nnx.bridge.to_linen(
        GatedDeltaNet,
        as_config(config),
        name=name,
        dtype=dtype,
        param_dtype=param_dtype,
        precision=precision,
        arithmetic=arithmetic,
        implementation=implementation,
    )
    return module
