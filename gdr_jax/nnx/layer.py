"""The layer: its parameters and its arguments' checks. The arithmetic is in `forward.py`."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from gdr_jax.fast import checks
from gdr_jax.fast.packing import ids_from_offsets, orderly_offsets
from gdr_jax.fast.tokens import Tokens
from gdr_jax.nnx.cache import Cache, check_cache, empty_cache
from gdr_jax.nnx.config import MOST_CHANNELS, Config, real_number
from gdr_jax.nnx.families import as_config
from gdr_jax.nnx.forward import Adapters, Settings, apply_layer, working_type
from gdr_jax.nnx.parameters import initial_a_log, initial_dt_bias, initial_taps, list_parameters
from gdr_jax.nnx.rounded import static_layout
from gdr_jax.nnx.tensors import Origin
from npu_model.arguments import one_of, whole_number
from npu_model.kernel.operands import true_or_false
from npu_model.numerics import Arithmetic

Offsets = Int[ArrayLike, " N+1"] | Sequence[int]
_LECUN_NORMAL = nnx.initializers.lecun_normal()


def float_type(name: str, dtype: Any) -> np.dtype[Any]:
    """`dtype` as a NumPy type, if it is one that the layer works in."""
    try:
        known = dtype is not None and np.dtype(dtype).name in checks.FLOAT_TYPES
    except TypeError:
        known = False
    if not known:
        raise TypeError(f"{name} must be one of {', '.join(checks.FLOAT_TYPES)}; got {dtype!r}")
    return jax.dtypes.canonicalize_dtype(dtype)


def _initial_value(name: str, init: Any, key: Array, shape: tuple[int, ...], dtype: Any) -> Any:
    """Drawn in float32: a 16-bit draw has few values, and 0 is one of them."""
    if not callable(init):
        raise TypeError(f"{name} must be a function of (key, shape, dtype); got {init!r}")
    drawn = init(key, shape, np.float32)
    annotated = isinstance(drawn, nnx.VariableMetadata)  # by nnx.with_partitioning
    value = jnp.asarray(drawn.raw_value if annotated else drawn, dtype)
    if value.shape != shape:
        raise ValueError(f"{name} must return shape {list(shape)}; got {list(value.shape)}")
    return dataclasses.replace(drawn, raw_value=value) if annotated else value


def _check_offsets(cu_seqlens: Any, x: Array) -> Array:
    offsets = checks.check_offsets(cu_seqlens, Tokens(x, x, x, x, x))
    return orderly_offsets(offsets, x.shape[1])


class GatedDeltaNet(nnx.Module):
    """The linear-attention layer of Qwen3.5 and, through its config, of other delta-rule models.

        q, k, v = silu(convolution(x W_q, x W_k, x W_v)), with q and k at unit length
        o = gated_delta_rule(q, k, v, g=-exp(A_log) softplus(x W_a + dt_bias), beta=sigmoid(x W_b))
        y = (rms_norm(o) silu(x W_z)) W_out

    Args:
        config: A `Config`, or the contents of a model's config.json.
        dtype: Of the projections and the result. None takes the wider of x's and the kernels'.
            The convolution, the gates, the state and the norm are worked in float32 or wider.
            With float16 so are the projections, which could overflow it.
        param_dtype: Of the parameters.
        precision: Of the matrix products on a GPU or TPU. None is the highest.
        arithmetic: If given, such as `npu_model.EXACT`, the rule is `gdr_jax.reference`: the
            310P's kernel with all its roundings, which gradients pass straight through.
        implementation, chunk_size: Of the rule, as in `chunk_gated_delta_rule`. A single token
            always takes the recurrent rule.
        hidden_axis, heads_axis: The mesh axes, or logical ones, that shard the parameters over
            the hidden size and over the heads. They become each one's `out_sharding` metadata.
        sow_intermediates: Sow the rule's inputs as the `nnx.Intermediate`s q, k, v, g and beta.
        kernel_init, out_kernel_init, conv_init, A_log_init, dt_bias_init, scale_init, bias_init:
            Flax initialisers. None is the usual one, and for the output `kernel_init`.
        rngs: For the initial values.

    Example:
        >>> layer = GatedDeltaNet(Config(8, 1, 2, 4, 4), rngs=nnx.Rngs(0))
        >>> y, cache = layer.extend(jnp.ones((3, 1, 8)), layer.init_cache(3))
        >>> y.shape, cache.state.shape
        ((3, 1, 8), (3, 2, 4, 4))

    Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024.
    """

    q_kernel: nnx.Param[Array]  # `list_parameters` names the others

    def __init__(
        self,
        config: Config | Mapping[str, Any],
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.Precision | str | None = None,
        arithmetic: Arithmetic | None = None,
        implementation: str | None = None,
        chunk_size: int | None = None,
        hidden_axis: str | None = None,
        heads_axis: str | None = None,
        sow_intermediates: bool = False,
        kernel_init: Initializer | None = None,
        out_kernel_init: Initializer | None = None,
        conv_init: Initializer | None = None,
        A_log_init: Initializer | None = None,
        dt_bias_init: Initializer | None = None,
        scale_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config = as_config(config)
        if not (arithmetic is None or isinstance(arithmetic, Arithmetic)):
            raise TypeError(f"arithmetic must be an Arithmetic or None; got {arithmetic!r}")
        for name, option in (("implementation", implementation), ("chunk_size", chunk_size)):
            if arithmetic is not None and option is not None:
                raise ValueError(f"expected at most one of arithmetic and {name}; got both")
        if arithmetic is not None and config.per_channel_decay:
            raise ValueError("arithmetic needs per_channel_decay=False, as the 310P's kernel does")
        self.dtype = None if dtype is None else float_type("dtype", dtype)
        self.precision = checks.check_precision(precision)
        self.arithmetic = arithmetic
        self.implementation = checks.check_implementation(implementation)
        self.chunk_size = chunk_size
        if chunk_size is not None:
            self.chunk_size = whole_number("chunk_size", chunk_size, least=1)
        self.sow_intermediates = true_or_false("sow_intermediates", sow_intermediates)
        self._origin, self._lora_scale = Origin(), 0.0
        initializers = {
            "kernel": kernel_init or _LECUN_NORMAL,
            "out_kernel": out_kernel_init or kernel_init or _LECUN_NORMAL,
            "conv": conv_init or initial_taps,
            "A_log": A_log_init or initial_a_log,
            "dt_bias": dt_bias_init or initial_dt_bias,
            "scale": scale_init,
            "bias": bias_init,
        }
        axes = {"hidden": hidden_axis, "heads": heads_axis}
        self._create_parameters(initializers, axes, float_type("param_dtype", param_dtype), rngs)

    def _create_parameters(
        self, initializers: Mapping[str, Any], axes: Mapping[Any, Any], dtype: Any, rngs: nnx.Rngs
    ) -> None:
        for name, axis in axes.items():
            if not (axis is None or isinstance(axis, str)):
                raise TypeError(f"{name}_axis must be an axis name or None; got {axis!r}")
        for name, (shape, own_axes, kind) in list_parameters(self.config).items():
            if initializers[kind] is None:  # takes no key, which would shift the later draws
                value = jnp.full(shape, 1 if kind == "scale" else 0, dtype)
            else:
                key = rngs.params()
                value = _initial_value(f"{kind}_init", initializers[kind], key, shape, dtype)
            metadata: dict[str, Any] = {}
            if any(axes.values()) and not isinstance(value, nnx.VariableMetadata):
                metadata["out_sharding"] = tuple(map(axes.get, own_axes))
            setattr(self, name, nnx.Param(value, **metadata))

    def __call__(
        self,
        x: Float[ArrayLike, "B T hidden"],
        *,
        segment_ids: Int[ArrayLike, "B T"] | None = None,
        cu_seqlens: Offsets | None = None,
        sequence_axis: str | None = None,
    ) -> Float[Array, "B T hidden"]:
        """Runs whole sequences.

        Args:
            x: The tokens.
            segment_ids: 0 marks padding, which is skipped and has zero outputs. A token whose id
                differs from the last non-zero one starts a new document. May be traced, unless
                the layer has an `arithmetic`.
            cu_seqlens: In place of those, for B = 1: the offsets of the documents, from 0. Tokens
                past the last offset are padding.
            sequence_axis: Inside `jax.shard_map`, the mesh axis over which T is split.
        """
        tokens = self._check_input(x)
        if cu_seqlens is not None:
            if segment_ids is not None or sequence_axis is not None:
                raise ValueError("cu_seqlens cannot be used with segment_ids or sequence_axis")
            # Known offsets give known ids, which an arithmetic needs.
            with jax.ensure_compile_time_eval() if self.arithmetic else contextlib.nullcontext():
                segment_ids = ids_from_offsets(_check_offsets(cu_seqlens, tokens), tokens.shape[1])
        if segment_ids is not None:
            segment_ids = checks.check_segment_ids(segment_ids, tokens)
        cache = self.init_cache(tokens.shape[0])
        return self._run(tokens, cache, segment_ids, None, sequence_axis, all_states=False)[0]

    def init_cache(self, batch: int, dtype: DTypeLike | None = None) -> Cache:
        """The cache of `batch` empty sequences. It keeps its shapes and type as they grow.

        Args:
            batch: The number of sequences.
            dtype: None is the type that the layer works in, float32 or wider. With bfloat16 or
                float16, the cache is rounded at the end of each call.
        """
        symbolic = jax.export.is_symbolic_dim(batch)
        rows: Any = batch if symbolic else whole_number("batch", batch, least=0)
        own = working_type(self.q_kernel.dtype if self.dtype is None else self.dtype)
        return empty_cache(self.config, rows, own if dtype is None else float_type("dtype", dtype))

    def extend(
        self,
        x: Float[ArrayLike, "B T hidden"],
        cache: Cache,
        *,
        mask: Bool[ArrayLike, "B T"] | None = None,
        cu_seqlens: Offsets | None = None,
        output_all_states: bool = False,
        sequence_axis: str | None = None,
    ) -> tuple[Float[Array, "B T hidden"], Cache]:
        """Continues sequences by any number of tokens: prefill, continuation and decoding.

        Args:
            x: The new tokens.
            cache: From `init_cache` or the last call. It is not changed.
            mask: False or 0 marks tokens to skip. They have zero outputs and leave no trace.
            cu_seqlens: For B = 1, the offsets of the new tokens of N sequences, from 0. The cache
                then has N rows. May be traced.
            output_all_states: Return the cache after every token, for speculative decoding. Each
                of its arrays starts with the axes [B, T].
            sequence_axis: Inside `jax.shard_map`, the mesh axis over which T is split.

        Returns:
            The new tokens' outputs, and the cache after them.
        """
        tokens, offsets = self._check_input(x), None
        all_states = true_or_false("output_all_states", output_all_states)
        if self.arithmetic is not None and (all_states or cu_seqlens is not None):
            raise ValueError("with an arithmetic, extend takes no output_all_states or cu_seqlens")
        if cu_seqlens is None:
            check_cache(cache, self.config, tokens.shape[0], "B")
        elif mask is not None or sequence_axis is not None:
            raise ValueError("cu_seqlens cannot be used with mask or sequence_axis")
        else:
            offsets = _check_offsets(cu_seqlens, tokens)
            check_cache(cache, self.config, offsets.shape[0] - 1, "N")
        if mask is not None:
            mask = checks.check_segment_ids(mask, tokens, name="mask").astype(bool)
        return self._run(tokens, cache, mask, offsets, sequence_axis, all_states=all_states)

    def add_lora(
        self,
        rank: int,
        *,
        alpha: float | None = None,
        kernels: Collection[str] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        """Adds `alpha / rank * lora_a lora_b` to kernels, as the `nnx.LoRA`s `self.lora[name]`.

        They start at zero, in float32. Train them with `wrt=nnx.LoRAParam`.

        Args:
            rank: Of each adapter.
            alpha: None is `rank`.
            kernels: The parameters to adapt. None is those of q, k, v, z and the output.
            rngs: For the initial values.
        """
        if hasattr(self, "lora"):
            raise ValueError("the layer has adapters already; call merge_lora first")
        rank = whole_number("rank", rank, least=1, most=MOST_CHANNELS)
        scale = 1.0 if alpha is None else real_number("alpha", alpha, sign=1) / rank
        known = [name for name, x in list_parameters(self.config).items() if "kernel" in x.kind]
        if kernels is None:
            kernels = [x for x in known if x.endswith("_kernel") and x[:2] not in ("a_", "b_")]
        if isinstance(kernels, str) or not kernels:
            raise ValueError(f"kernels must be a list of one or more names; got {kernels!r}")
        adapters = {}
        for name in kernels:
            kernel = getattr(self, one_of("each of kernels", name, known))
            options: dict[str, Any] = {}
            if (axes := kernel.get_metadata().get("out_sharding")) is not None:
                rows, columns = (*axes, None, None)[:2]
                options["a_metadata"] = kernel.get_metadata() | {"out_sharding": (rows, None)}
                options["b_metadata"] = kernel.get_metadata() | {"out_sharding": (None, columns)}
            adapters[name] = nnx.LoRA(kernel.shape[0], rank, kernel.shape[1], rngs=rngs, **options)
        self.lora, self._lora_scale = nnx.Dict(adapters), scale

    def merge_lora(self) -> None:
        """Adds the adapters into their kernels, in the kernels' types, and removes them."""
        if not hasattr(self, "lora"):
            raise ValueError("the layer has no adapters; add_lora makes them")
        merged = self._merged_parameters()
        for name in self.lora:
            getattr(self, name)[...] = merged[name]
        del self.lora
        self._lora_scale = 0.0

    def _parameters(self) -> dict[str, Array]:
        return {name: getattr(self, name)[...] for name in list_parameters(self.config)}

    def _adapters(self) -> Adapters:
        adapters = getattr(self, "lora", {}).items()
        return {name: (x.lora_a[...], self._lora_scale * x.lora_b[...]) for name, x in adapters}

    def _merged_parameters(self) -> dict[str, Array]:
        parameters = self._parameters()
        for name, (first, second) in self._adapters().items():
            kernel, wide = parameters[name], working_type(parameters[name].dtype)
            change = jnp.matmul(first, second, precision="highest").astype(wide)
            parameters[name] = (kernel.astype(wide) + change).astype(kernel.dtype)
        return parameters

    def _check_input(self, x: Any) -> Array:
        array = checks.float_array("x", x)
        checks.require_shape("x", array, B=None, T=None, hidden_size=self.config.hidden_size)
        return array

    def _run(
        self,
        x: Array,
        cache: Cache,
        segment_ids: Any,
        offsets: Array | None,
        sequence_axis: str | None,
        *,
        all_states: bool,
    ) -> tuple[Array, Cache]:
        with jax.numpy_dtype_promotion("standard"):
            widest = jnp.promote_types(x.dtype, self.q_kernel.dtype)
        rounded_and_packed = self.arithmetic is not None and segment_ids is not None
        settings = Settings(
            config=self.config,
            dtype=np.dtype(widest if self.dtype is None else self.dtype),
            precision=self.precision,
            arithmetic=self.arithmetic,
            implementation=self.implementation,
            chunk_size=self.chunk_size,
            sequence_axis=checks.check_sequence_axis(sequence_axis),
            all_states=all_states,
            intermediates=self.sow_intermediates,
            layout=static_layout(segment_ids) if rounded_and_packed else None,
        )
        if 0 in x.shape:
            if all_states:
                cache = Cache(*(jnp.zeros(x.shape[:2] + y.shape[1:], y.dtype) for y in cache))
            return x.astype(settings.dtype), cache
        y, cache, seen = apply_layer(
            self._parameters(), self._adapters(), x, cache, segment_ids, offsets, settings
        )
        for name, value in seen._asdict().items() if seen else ():
            self._record(name, value)
        return y, cache

    def _record(self, name: str, value: Array) -> None:
        self.sow(nnx.Intermediate, name, value)


class _SowingIntoLinen(GatedDeltaNet):
    """The bridge copies a layer's variables to and from Linen, but it never calls `nnx.capture`.

    So the intermediates are variables from the start. Each call then adds to those of the last.
    """

    def __init__(self, config: Config, **options: Any) -> None:
        super().__init__(config, **options)
        for name in Tokens._fields:
            setattr(self, name, nnx.Intermediate(()))

    def _record(self, name: str, value: Array) -> None:
        variable = getattr(self, name)
        variable.set_value((*variable.get_value(), value))


def linen_layer(
    config: Config | Mapping[str, Any],
    *,
    dtype: DTypeLike | None = None,
    param_dtype: DTypeLike = jnp.float32,
    precision: jax.lax.Precision | str | None = None,
    arithmetic: Arithmetic | None = None,
    implementation: str | None = None,
    name: str | None = None,
    **options: Any,
) -> nnx.bridge.ToLinen:
    """`GatedDeltaNet` as a Linen module, with parameters of the same names.

    Args:
        config, dtype, param_dtype, precision, arithmetic, implementation: As for `GatedDeltaNet`.
        name: The module's name within its parent.
        options: Any other arguments of `GatedDeltaNet`, such as `kernel_init`.

    Example:
        >>> module, x = linen_layer(Config(8, 1, 2, 4, 4)), jnp.ones((3, 1, 8))
        >>> module.init(jax.random.key(0), x)["params"]["v_kernel"].shape
        (8, 8)
    """
    module: nnx.bridge.ToLinen = nnx.bridge.to_linen(
        _SowingIntoLinen if options.get("sow_intermediates") else GatedDeltaNet,
        as_config(config),
        name=name,
        dtype=dtype,
        param_dtype=param_dtype,
        precision=precision,
        arithmetic=arithmetic,
        implementation=implementation,
        **options,
    )
    return module
