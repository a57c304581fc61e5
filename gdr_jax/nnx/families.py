"""The model families: what each one's config.json says about the layer, and its tensors' names.

Each follows the family's code in transformers or flash-linear-attention. A key that describes the
layer is either read by the family's function or checked afterwards, so none passes unseen.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gdr_jax.nnx.config import FIELDS, Config, check_field, real_number
from npu_model.arguments import one_of
from npu_model.kernel.operands import true_or_false

Fields = dict[str, Any]  # arguments of Config
NESTED = "linear_attn_config"


class Keys:
    """The keys of a config.json that have not been read yet."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        nested = settings.get(NESTED) or {}
        if not isinstance(nested, Mapping):
            raise TypeError(f"{NESTED} must be a dict; got {nested!r}")
        own = {key: value for key, value in settings.items() if key != NESTED}
        # JSON has one kind of number, so some tools write 16 as 16.0.
        self.unread = {
            str(key): int(value) if isinstance(value, float) and value.is_integer() else value
            for key, value in (own | {f"{NESTED}.{key}": x for key, x in nested.items()}).items()
        }

    def flag(self, key: str, default: bool) -> bool:
        return true_or_false(key, self.unread.pop(key, default))

    def fields(self, **spellings: str | tuple[str, ...]) -> Fields:
        """Each field from the first of its keys that is present and not null, if one is."""
        found, missing = {}, []
        for field, spelled in spellings.items():
            keys = [spelled] if isinstance(spelled, str) else spelled
            given = [(key, x) for key in keys if (x := self.unread.pop(key, None)) is not None]
            if given:
                found[field] = check_field(field, given[0][1], given[0][0])
            elif FIELDS[field].default is dataclasses.MISSING:
                missing.append(keys[-1])
        if missing:
            raise ValueError(
                f"config lacks {', '.join(missing)}, which a Gated DeltaNet layer needs"
            )
        return found

    def named(self, *fields: str) -> Fields:
        """Fields whose keys have their own names."""
        return self.fields(**{field: field for field in fields})

    def require(self, key: str, *modelled: Any) -> None:
        one_of(key, self.unread.pop(key, modelled[0]), modelled)

    def require_silu(self) -> None:
        """In transformers, the convolution takes the activation of the whole model."""
        self.require("hidden_act", "silu", "swish")


_SIZES = (*list(FIELDS)[:5], "linear_conv_kernel_dim")


def _read_own(keys: Keys) -> Fields:
    keys.require_silu()
    return keys.named(*FIELDS)


def _read_qwen(keys: Keys) -> Fields:
    keys.require_silu()
    return keys.named(*_SIZES, "rms_norm_eps", "output_gate_type")


def _read_olmo(keys: Keys) -> Fields:
    keys.require_silu()
    keys.unread.pop("rms_norm_eps", None)  # it belongs to the model's other norms
    negative = keys.flag("linear_allow_neg_eigval", True)
    gate = keys.fields(use_gate="linear_use_gate")
    return keys.named(*_SIZES) | gate | {"linear_allow_neg_eigval": negative}


def _read_fla(keys: Keys, expand_v: float) -> Fields:
    """Here `hidden_act` belongs to the MLP alone."""
    fields = keys.named("hidden_size", "use_short_conv", "conv_bias") | keys.fields(
        linear_num_key_heads="num_heads",
        linear_key_head_dim="head_dim",
        linear_conv_kernel_dim="conv_size",
        linear_allow_neg_eigval="allow_neg_eigval",
        rms_norm_eps="norm_eps",
    )
    heads = keys.unread.pop("num_v_heads", None)
    heads = fields["linear_num_key_heads"] if heads is None else heads
    ratio = real_number("expand_v", keys.unread.pop("expand_v", expand_v), sign=1)
    width = fields["linear_key_head_dim"] * ratio
    if not (math.isfinite(width) and math.isclose(width, int(width), rel_tol=1e-5)):
        raise ValueError(f"expand_v times head_dim must be a whole number; got {width}")
    return fields | {
        "linear_num_value_heads": check_field("linear_num_value_heads", heads, "num_v_heads"),
        "linear_value_head_dim": int(width),
        "conv_bias": fields.get("conv_bias", False) and fields.get("use_short_conv", True),
    }


def _read_gated_deltanet(keys: Keys) -> Fields:
    gate = keys.fields(use_gate="use_gate", output_gate_type="output_gate_activation")
    return _read_fla(keys, expand_v=2) | gate


def _read_kda(keys: Keys) -> Fields:
    fields = _read_fla(keys, expand_v=1) | keys.fields(decay_lower_bound="lower_bound")
    keys.flag("safe_gate", False)  # it picks a faster kernel; the bound decides the formula
    return fields | dict.fromkeys(
        ("decay_rank", "output_gate_rank"), fields["linear_value_head_dim"]
    )


def _square_heads(fields: Fields) -> Fields:
    return fields | {
        "linear_num_value_heads": fields["linear_num_key_heads"],
        "linear_value_head_dim": fields["linear_key_head_dim"],
    }


def _read_kimi(keys: Keys) -> Fields:
    keys.require_silu()
    fields = keys.named("hidden_size", "rms_norm_eps") | keys.fields(
        linear_num_key_heads=(f"{NESTED}.num_heads", "linear_num_heads"),
        linear_key_head_dim=(f"{NESTED}.head_dim", "linear_head_dim"),
        linear_conv_kernel_dim=(f"{NESTED}.short_conv_kernel_size", "linear_conv_kernel_dim"),
        decay_lower_bound=f"{NESTED}.gate_lower_bound",
    )
    rank = fields["linear_key_head_dim"]
    gate_rank = None if keys.flag(f"{NESTED}.use_full_rank_gate", False) else rank
    defaults = {"rms_norm_eps": 1e-5, "decay_rank": rank, "output_gate_rank": gate_rank}
    return defaults | _square_heads(fields)


def _read_glm(keys: Keys) -> Fields:
    nested = any(key.startswith(NESTED) for key in keys.unread)
    key, bound = "linear_lower_bound", keys.unread.pop("linear_lower_bound", -5)
    if f"{NESTED}.gate_lower_bound" in keys.unread:
        key, bound = (key := f"{NESTED}.gate_lower_bound"), keys.unread.pop(key)
    if keys.flag(f"{NESTED}.safe_gate", nested) and bound is None:
        bound = -5
    return _read_kimi(keys) | {"decay_lower_bound": check_field("decay_lower_bound", bound, key)}


def _read_bailing(keys: Keys) -> Fields:
    keys.require_silu()
    keys.require("linear_attention", "kda")
    for key in ("linear_silu", "no_kda_lora"):
        keys.require(key, True)
    for key in ("use_kda_lora", "value_norm", "use_nGPT"):
        keys.require(key, False)
    # On saving, transformers overwrites head_dim with the width of the rotary embedding.
    fields = keys.named("hidden_size", "rms_norm_eps") | keys.fields(
        linear_num_key_heads=("linear_num_heads", "num_attention_heads"),
        linear_key_head_dim=("linear_head_dim", "head_dim"),
        linear_conv_kernel_dim=("linear_conv_kernel_dim", "short_conv_kernel_size"),
        decay_lower_bound="kda_lower_bound",
    )
    bound = fields.get("decay_lower_bound", -5) if keys.flag("kda_safe_gate", True) else None
    return _square_heads(fields) | {"decay_lower_bound": bound}


class Family(NamedTuple):
    """Models whose layers are configured and stored alike."""

    model_types: tuple[str, ...]
    read: Callable[[Keys], Fields]
    fixed: Fields  # what the family's code sets, whatever its config.json says
    tensors: tuple[str, ...]  # as `save_pretrained` names them, optional ones included


def _weights(modules: str) -> tuple[str, ...]:
    return tuple(f"{module}.weight" for module in modules.split())


_QWEN = ("A_log", "dt_bias", *_weights("conv1d out_proj"))
_APART = ("A_log", "dt_bias", *_weights("q_proj k_proj v_proj b_proj o_norm o_proj"))
_APART += _weights("q_conv1d k_conv1d v_conv1d")
_CONV_BIASES = ("q_conv1d.bias", "k_conv1d.bias", "v_conv1d.bias")
_KIMI = (*_APART, *_weights("f_a_proj f_b_proj g_a_proj g_b_proj g_proj"))

_PER_HEAD = {"per_channel_decay": False, "decay_lower_bound": None}
_PER_CHANNEL = {"per_channel_decay": True, "output_gate_type": "sigmoid"}
_PLAIN = {"linear_allow_neg_eigval": False, "use_gate": True, "use_short_conv": True}

FAMILIES = {
    "qwen3_5": Family(
        ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"),
        _read_qwen,
        _PER_HEAD | _PLAIN,
        (*_weights("in_proj_qkv in_proj_z in_proj_b in_proj_a norm"), *_QWEN),
    ),
    "qwen3_next": Family(
        ("qwen3_next",),
        _read_qwen,
        _PER_HEAD | _PLAIN,
        (*_weights("in_proj_qkvz in_proj_ba norm"), *_QWEN),
    ),
    "lara_mini": Family(
        ("lara_mini",), _read_qwen, _PER_HEAD | _PLAIN, (*_weights("in_proj out_norm"), *_QWEN)
    ),
    "gated_deltanet": Family(
        ("gated_deltanet",),
        _read_gated_deltanet,
        _PER_HEAD,
        (*_APART, *_CONV_BIASES, *_weights("a_proj g_proj")),
    ),
    "olmo_hybrid": Family(
        ("olmo_hybrid",),
        _read_olmo,
        _PER_HEAD | {"rms_norm_eps": 1e-5, "output_gate_type": "silu", "use_short_conv": True},
        (*_APART, *_weights("a_proj g_proj")),
    ),
    "kimi_linear": Family(("kimi_linear",), _read_kimi, _PER_CHANNEL | _PLAIN, _KIMI),
    "glm5_next": Family(("glm5_next",), _read_glm, _PER_CHANNEL | _PLAIN, _KIMI),
    "bailing_hybrid": Family(
        ("bailing_hybrid",),
        _read_bailing,
        _PER_CHANNEL | _PLAIN,
        (*_APART, *_weights("f_proj g_proj")),
    ),
    "kda": Family(
        ("kda",),
        _read_kda,
        _PER_CHANNEL | {"output_gate_bias": True},
        (*_APART, *_CONV_BIASES, *_weights("f_proj.0 f_proj.1 g_proj.0 g_proj.1"), "g_proj.1.bias"),
    ),
}
MODEL_TYPES = {kind: name for name, family in FAMILIES.items() for kind in family.model_types}

# One family's key in another's config.json is refused, unless it says what the layer does anyway.
_FIELD_OF_KEY = {field: field for field in FIELDS} | {
    "allow_neg_eigval": "linear_allow_neg_eigval",
    "conv_size": "linear_conv_kernel_dim",
    "linear_norm_eps": "rms_norm_eps",
    "linear_use_gate": "use_gate",
    "lower_bound": "decay_lower_bound",
    "num_v_heads": "linear_num_value_heads",
    "output_gate_activation": "output_gate_type",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "use_output_gate": "use_gate",
}
_LAYER_KEY_PREFIXES = ("linear_", "kda_", "gdn_", "output_gate_")
# These set initial values, or say which layers are linear.
_WITHOUT_EFFECT = (
    *("linear_a_log_min", "linear_a_log_max", "linear_dt_min", "linear_dt_max"),
    *("linear_dt_init_floor", f"{NESTED}.kda_layers", f"{NESTED}.full_attn_layers"),
)


def _check_unread(keys: Keys, config: Config, family: str | None) -> None:
    for key, value in keys.unread.items():
        if value is None or key in _WITHOUT_EFFECT:
            continue
        if field := _FIELD_OF_KEY.get(key):
            if check_field(field, value, key) != getattr(config, field):
                raise ValueError(
                    f"{key}={value!r} is not an option of {family or 'Config'}, and this layer "
                    f"has {field}={getattr(config, field)!r}; remove the key or pass a Config"
                )
        elif key.startswith(_LAYER_KEY_PREFIXES):
            raise ValueError(
                f"{key}={value!r} seems to describe the layer, and is not modelled; "
                f"if it changes nothing, remove the key or pass a Config"
            )


def _text_settings(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = settings.get("text_config")
    return nested if isinstance(nested, Mapping) else settings


def find_family(settings: Mapping[str, Any]) -> str | None:
    """The family that a config.json names, or None if it has no `model_type`."""
    kind = _text_settings(settings).get("model_type") or settings.get("model_type")
    if not kind:
        return None
    if (family := MODEL_TYPES.get(str(kind).removesuffix("_text"))) is None:
        raise ValueError(
            f"model_type {kind!r} is an unknown family; the known ones are "
            f"{', '.join(MODEL_TYPES)}. If its layer is one of theirs, pass a Config"
        )
    return family


def as_config(config: Config | Mapping[str, Any]) -> Config:
    """A `Config` from itself, from its fields, or from the contents of a config.json."""
    if isinstance(config, Config):
        return config
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config must be a Config or a dict like config.json; got {type(config).__name__}"
        )
    name, keys = find_family(config), Keys(_text_settings(config))
    fields = _read_own(keys) if name is None else FAMILIES[name].read(keys) | FAMILIES[name].fixed
    result = Config(**fields)
    if _text_settings(config) is not config:  # a key beside text_config must not contradict it
        outer = {key: x for key, x in config.items() if str(key).startswith(_LAYER_KEY_PREFIXES)}
        _check_unread(Keys(outer), result, "a model's outer config")
    _check_unread(keys, result, name)
    return result
