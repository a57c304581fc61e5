"""What the kernel computes: a call's sizes, the token recurrence in float64, and its arguments."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int
from numpy.typing import NDArray

from npu_model.arguments import one_of, whole_number
from npu_model.kernel.operands import as_array, ignored_inputs, real_array, true_or_false

# The kernel holds token offsets in int32.
MAX_TOKENS = 2**31 - 1
Lengths = Sequence[int] | Int[ArrayLike, "B"]
LAYOUTS = {
    "query": ("T", "H", "Dk"),
    "key": ("T", "H", "Dk"),
    "value": ("T", "Hv", "Dv"),
    "beta": ("T", "Hv"),
    "initial_state": ("B", "Hv", "Dv", "Dk"),
    "g": ("T", "Hv"),
}
IN_FLOAT16 = ("query", "key", "value", "beta", "initial_state")
REQUIRED = (*IN_FLOAT16, "actual_seq_lengths")
ARGUMENTS = (*REQUIRED, "g", "scale")
_SHORT_NAMES = {"q": "query", "k": "key", "v": "value"}


@dataclasses.dataclass(frozen=True)
class Problem:
    """The sizes of one call: everything that the kernel's control flow depends on.

    Attributes:
        lengths: Tokens in each packed sequence. A length may be 0.
        key_heads: Query and key heads; must divide `value_heads`.
        value_heads: Value heads. Head `h` reads key head `h // (value_heads // key_heads)`.
        key_dim: Dk.
        value_dim: Dv.
        has_g: Whether log decays are given.

    Example:
        >>> Problem([70, 5], key_heads=1, value_heads=2, key_dim=64, value_dim=32).lengths
        (70, 5)
    """

    lengths: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    has_g: bool = True

    def __post_init__(self) -> None:
        try:
            given = list(self.lengths)
        except TypeError:
            raise TypeError(
                f"lengths must list the tokens of each sequence, such as (2048,); "
                f"got {self.lengths!r}"
            ) from None
        lengths = tuple(whole_number("each of lengths", n, least=0) for n in given)
        if sum(lengths) > MAX_TOKENS:
            raise ValueError(f"lengths add up to {sum(lengths)}; the limit is {MAX_TOKENS}")
        object.__setattr__(self, "lengths", lengths)
        for name in ("key_heads", "value_heads", "key_dim", "value_dim"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least=1))
        object.__setattr__(self, "has_g", true_or_false("has_g", self.has_g))
        if self.value_heads % self.key_heads:
            raise ValueError(
                f"value_heads must be a multiple of key_heads; got {self.value_heads} value "
                f"heads and {self.key_heads} key heads"
            )


def check_problem(problem: Problem) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a gdr_jax.Problem; got {type(problem).__name__}")


def float64_outputs(**inputs: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """What `reference` approximates: no chunks, and no rounding of inputs or outputs.

    Args:
        **inputs: The arrays of `reference`, with `actual_seq_lengths` and `scale`.

    Returns:
        `(out, final_state)` as NumPy arrays. As in `reference`, an empty sequence's state is 0.

    Example:
        >>> ones = np.ones((2, 1, 1))
        >>> out, _ = float64_outputs(query=ones, key=ones, value=ones, beta=ones[..., 0] / 2,
        ...     initial_state=np.zeros((1, 1, 1, 1)), actual_seq_lengths=[2])
        >>> out.ravel().tolist()
        [0.5, 0.75]
    """
    for name in inputs:
        one_of("each input", name, ARGUMENTS)
    lengths = np.array(problem_of(inputs).lengths, np.int32)
    q, k, v, beta, states = (_for_the_scan(inputs[name]) for name in IN_FLOAT16)
    g = np.zeros_like(beta) if inputs.get("g") is None else _for_the_scan(inputs["g"])
    scale = np.asarray(inputs.get("scale", 1.0), np.float64)
    if not len(v):
        return np.zeros(v.shape), np.zeros(states.shape)
    sequence = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    is_first = np.diff(sequence, prepend=-1) > 0
    with jax.enable_x64(True):
        states, out = _packed_recurrence(states, scale, sequence, is_first, q, k, v, g, beta)
        return np.asarray(out), np.asarray(states).mT


def _for_the_scan(x: Any) -> NDArray[Any]:
    """float16 is widened a token at a time, to save memory. XLA would flush float32 subnormals."""
    array = np.asarray(x)
    return array if array.dtype == np.float16 else array.astype(np.float64, copy=False)


@jax.jit
def _packed_recurrence(initial: Array, scale: Array, *tokens: Array) -> tuple[Array, Array]:
    def step(carry: tuple[Array, Array], token: tuple[Array, ...]) -> tuple[Any, Array]:
        (state, finals), (sequence, is_first, *rows) = carry, token
        q, k, v, g, beta = (x.astype(np.float64) for x in rows)
        q, k = (jnp.repeat(x, len(v) // len(x), axis=0) for x in (q * scale, k))
        state = lax.cond(is_first, lambda: initial[sequence].mT.astype(v.dtype), lambda: state)
        state, out = _delta_step(state, q, k, v, g, beta)
        return (state, lax.dynamic_update_index_in_dim(finals, state, sequence, 0)), out

    finals = jnp.zeros(initial.mT.shape, np.float64)
    (_, finals), out = lax.scan(step, (finals[0], finals), tokens)
    return finals, out


def _delta_step(
    state: Float[Array, "... Dk Dv"],
    q: Float[Array, "... Dk"],
    k: Float[Array, "... Dk"],
    v: Float[Array, "... Dv"],
    g: Float[Array, "..."],
    beta: Float[Array, "..."],
) -> tuple[Float[Array, "... Dk Dv"], Float[Array, "... Dv"]]:
    """Advances the state by one token and reads it with an already scaled query.

    `S = exp(g) S;  S += k (beta (v - S^T k))^T;  o = S^T q`. Returns `(S, o)`.
    """
    # Multiply and add, not `dot`: a float64 dot loses its type under vmap when x64 is local.
    state = state * jnp.exp(g)[..., None, None]
    error = v - jnp.sum(state * k[..., None], axis=-2)
    state = state + k[..., None] * (beta[..., None] * error)[..., None, :]
    return state, jnp.sum(state * q[..., None], axis=-2)


def problem_of(inputs: Mapping[str, Any]) -> Problem:
    """The sizes of a call of `reference`. Reads no array's values but the lengths.

    Args:
        inputs: The arrays under the reference's argument names. `g` and `scale` may be absent.

    Returns:
        The problem.

    Raises:
        ValueError, TypeError: If an input is missing, or its shape or type does not fit.

    Example:
        >>> from gdr_jax.diagnosis.cases import CASES
        >>> problem_of(CASES["correlated"]()).lengths
        (200,)
    """
    for name in REQUIRED:
        if inputs.get(name) is None:
            advice = "; pass zeros of shape [B, Hv, Dv, Dk]" if name == "initial_state" else ""
            raise ValueError(f"{name} is required{advice}")
    shapes = {name: _shape(name, inputs[name]) for name in LAYOUTS if inputs.get(name) is not None}
    _check_scale(inputs.get("scale", 1.0))
    (tokens, heads, key_dim), (_, value_heads, value_dim) = shapes["query"], shapes["value"]
    lengths = _lengths(inputs["actual_seq_lengths"], tokens)
    sizes = {"T": tokens, "H": heads, "Dk": key_dim, "Hv": value_heads, "Dv": value_dim}
    sizes["B"] = len(lengths)
    for name, shape in shapes.items():
        expected = tuple(sizes[axis] for axis in LAYOUTS[name])
        if shape != expected:
            advice = _shape_advice(name, shape, expected)
            raise ValueError(f"{name} must be {_layout(name)} = {expected}; got {shape}{advice}")
    return Problem(lengths, heads, value_heads, key_dim, value_dim, has_g="g" in shapes)


def complete_inputs(arrays: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A file's arrays under the reference's names, with what it leaves out filled in."""
    for short, name in _SHORT_NAMES.items():
        if short in arrays and name in arrays:
            raise ValueError(f"the inputs hold both {short} and {name}; keep one")
    named = {
        _SHORT_NAMES.get(name, name): np.asarray(as_array(name, x)) for name, x in arrays.items()
    }
    inputs: dict[str, Any] = {name: x for name, x in named.items() if name in ARGUMENTS}
    if missing := [name for name in IN_FLOAT16[:-1] if name not in inputs]:
        raise ValueError(
            f"the inputs lack {', '.join(missing)}; they need q, k, v and beta (or query, key, "
            f"value), and hold {', '.join(arrays)}"
        )
    if "cu_seqlens" in named and "actual_seq_lengths" not in named:
        raise ValueError("the kernel takes actual_seq_lengths; save numpy.diff(cu_seqlens) as that")
    notes = _fill_in(inputs)
    problem_of(inputs)
    if wide := [name for name in IN_FLOAT16 if inputs[name].dtype != np.float16]:
        with np.errstate(over="ignore"):
            inputs |= {name: inputs[name].astype(np.float16) for name in wide}
        notes.append(f"Rounded {', '.join(wide)} to float16, the kernel's type.")
    return inputs, notes + ignored_inputs(named, ARGUMENTS)


def _fill_in(inputs: dict[str, Any]) -> list[str]:
    # A wrong rank is for `problem_of` to report, so the shapes are padded rather than trusted.
    tokens, *_, key_dim = (*inputs["query"].shape, 0, 0)[: max(inputs["query"].ndim, 2)]
    heads, value_dim = (0, 0, *inputs["value"].shape)[-2:]
    notes = []
    if "actual_seq_lengths" not in inputs:
        inputs["actual_seq_lengths"] = np.array([tokens], np.int32)
        notes.append(f"No actual_seq_lengths: taking one sequence of {tokens} tokens.")
    inputs["actual_seq_lengths"] = np.atleast_1d(inputs["actual_seq_lengths"])
    if "initial_state" not in inputs:
        shape = (len(inputs["actual_seq_lengths"]), heads, value_dim, key_dim)
        inputs["initial_state"] = np.broadcast_to(np.float16(0), shape)
        notes.append("No initial_state: starting from zeros.")
    if "g" not in inputs:
        notes.append("No g: running without decay.")
    if "scale" not in inputs:
        notes.append("No scale: using the kernel's default of 1, not Dk ** -0.5.")
    elif inputs["scale"].size == 1:
        inputs["scale"] = inputs["scale"].reshape(())
    return notes


def _layout(name: str) -> str:
    return f"[{', '.join(LAYOUTS[name])}]"


def _shape(name: str, value: Any) -> tuple[int, ...]:
    """The shape of an input whose type and rank are right."""
    array = real_array(name, value)
    own = "float32" if name == "g" else "float16"
    if array.dtype.name not in (own, "float32", "float64"):
        reason = " (the 310P kernel has no bfloat16)" if array.dtype == jnp.bfloat16 else ""
        raise TypeError(
            f"{name} must be {own} or wider; got {array.dtype}{reason}: use .astype('{own}')"
        )
    if array.ndim != len(LAYOUTS[name]):
        batched = name != "initial_state" and array.ndim == len(LAYOUTS[name]) + 1
        advice = "; pack the batch along T and list its lengths in actual_seq_lengths"
        raise ValueError(
            f"{name} must be {_layout(name)}; got shape {array.shape}{advice if batched else ''}"
        )
    return tuple(array.shape)


def _shape_advice(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> str:
    if name != "initial_state":
        return ""
    if shape == (*expected[:2], expected[3], expected[2]):
        return ", which looks transposed: use .swapaxes(-1, -2)"
    return "; give one state for each of actual_seq_lengths" if shape[0] != expected[0] else ""


def _check_scale(scale: Any) -> None:
    if scale is None:
        raise TypeError("scale must be a number, such as 1.0 or Dk ** -0.5; got None")
    if shape := real_array("scale", scale).shape:
        raise ValueError(f"scale must be a single number; got shape {shape}")


def _lengths(value: Any, tokens: int) -> tuple[int, ...]:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            "actual_seq_lengths must be static, since it selects each chunk's algorithm: close "
            "over a list, or pass a tuple with static_argnames='actual_seq_lengths'"
        )
    array = np.asarray(real_array("actual_seq_lengths", value))
    if array.ndim != 1:
        raise ValueError(
            f"actual_seq_lengths must be [B], such as [{tokens}]; got shape {array.shape}"
        )
    if array.size and not np.issubdtype(array.dtype, np.integer):
        raise TypeError(f"actual_seq_lengths must hold integers; got {array.dtype}")
    lengths = tuple(int(length) for length in array)
    if min(lengths, default=0) < 0:
        raise ValueError(f"actual_seq_lengths must not be negative; got {min(lengths)}")
    if sum(lengths) != tokens:
        offsets = lengths[-1:] == (tokens,) and all(a <= b for a, b in itertools.pairwise(lengths))
        advice = "; they look like offsets, so pass their differences" if offsets else ""
        raise ValueError(
            f"actual_seq_lengths must add up to the {tokens} tokens of query; got a sum of "
            f"{sum(lengths)}{advice}"
        )
    return lengths
