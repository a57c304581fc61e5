"""Runs a function in float64 with a random error wherever an implementation would round.

This is Monte Carlo arithmetic. The scatter of a few runs shows how far each result may lie from the
exact one, whatever the order of the sums and whichever operations are fused.

The error is a hash of the value and a seed. So equal values get equal errors, as in real rounding:
ties stay ties, and a repeated value does not average its error away. An exact result gets none.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util

from npu_model.compare.metrics import float_info
from npu_model.numerics import FLOAT64
from npu_model.precision.emulation import primitives
from npu_model.precision.emulation.function import emulate, read_call, rounds
from npu_model.precision.emulation.interpreter import Interpreter, Values
from npu_model.precision.emulation.primitives import float_type
from npu_model.precision.emulation.steps import Step, is_literal

_ROUNDED_ONCE = {"add", "add_any", "sub", "mul", "square"}
_PRODUCTS = {"dot_general", "conv_general_dilated", "ragged_dot_general"}
_SUMS = {"reduce_sum", "cumsum", "reduce_window_sum", "scatter-add"}
# Kernels often compute these with a 1 added or taken away, so small results are no more accurate
# than results near 1.
_ABSOLUTE = {"cos", "erf", "erfc", "expm1", "log", "log1p", "log2", "logistic", "sin", "tanh"}
# The error of these grows with the exponent, which a change of base rounds.
_EXPONENTIAL = {"exp", "exp2", "pow"}
# A small change in the operands of these can make a large one in the result.
_JUMPS = {"argmax", "argmin", "ceil", "floor", "rem", "round", "sign", "sort", "top_k"}
_JUMPS |= {"eq", "ge", "gt", "le", "lt", "ne", "bitcast_convert_type", "reduce_precision"}
# The most by which a library function may be off in fp32, in ulps, apart from its last rounding.
_LIBRARY_ULPS = 2.0
_FP32_EPS = 2.0**-23


class Noise(NamedTuple):
    """The settings of one run. All are traced, so the runs share one compiled function.

    Attributes:
        seed: Chooses the errors.
        amplitude: A factor on all errors; 0 gives the exact result.
        eps: With `smallest`, a format to which every input and result is rounded too; 0 for none.
        smallest: That format's smallest subnormal.
        accumulates: Whether running sums are kept in that format.
        site: The one place, as an index into `sites`, that really rounds to it; -1 for none.
        truncates: Whether that place rounds towards zero.
        reorders: Whether equal keys of a sort or a top-k come in another order.
    """

    seed: int = 0
    amplitude: float = 1.0
    eps: float = 0.0
    smallest: float = 0.0
    accumulates: bool = False
    site: int = -1
    truncates: bool = False
    reorders: bool = False

    def narrowed_to(self, dtype: Any) -> "Noise":
        eps, smallest = _format(dtype)
        return self._replace(eps=eps, smallest=smallest)


class NoisyFunction:
    """One call of a function, which can be run under any `Noise`.

    Attributes:
        sites: A description of each place that rounds. The first run fills it in.
        has_jumps: Whether a tiny error can change a result by a whole step, as in `round`.
        has_ties: Whether it sorts or takes a top-k, where equal keys may come in any order.

    Example:
        >>> third = NoisyFunction(lambda x: x / 3, {"x": np.float16([1])})
        >>> third(Noise(amplitude=0.0)).item(), 0 < abs(third(Noise()).item() - 1 / 3) < 2**-11
        (0.3333333333333333, True)
    """

    def __init__(self, fun: Callable[..., Any], inputs: Mapping[str, Any]) -> None:
        emulated = emulate(fun, arithmetic=FLOAT64)
        body, results, paths, arrays = read_call(emulated, inputs)
        self.sites: list[str] = []
        self.has_ties = any(map(_has_free_ties, body.walk()))
        self.has_jumps = self.has_ties or any(map(_jumps, body.walk()))
        types = (x.equation.outvars[0].aval.dtype for x in body.walk() if x.kind == "on_the_chip")
        narrowest = max([np.float32, *types], key=_format)

        def run(noise: Noise, arrays: list[Array]) -> Any:
            self.sites.clear()
            noisy = _Noisy(FLOAT64, emulated.chip, _no_route, noise, self.sites, narrowest)
            given = map(noisy.argument, body.jaxpr.invars, paths, arrays)
            return jax.tree.unflatten(jax.tree.structure(results), noisy.run(body, *given))

        with jax.enable_x64(True):
            self._arrays, self._run = jax.device_put(arrays), jax.jit(run)

    def __call__(self, noise: Noise) -> Any:
        """The function's results on the host, with floats in float64."""
        with jax.enable_x64(True):
            return jax.device_get(self._run(noise, self._arrays))


def _no_route(name: str) -> Any:
    raise AssertionError(f"no step is routed to a kernel, but {name} was")


def _format(dtype: Any) -> tuple[float, float]:
    info = float_info(dtype)
    return float(info.eps), float(info.smallest_subnormal)


def _has_free_ties(step: Step) -> bool:
    """A stable sort of integers is asked for because of its order, so that is kept."""
    return step.name == "top_k" or (step.name == "sort" and bool(float_type(step.inputs[0].aval)))


def _is_quantised(atom: Any) -> bool:
    return not float_type(atom.aval) or atom.aval.dtype.itemsize < 2


def _jumps(step: Step) -> bool:
    if not any(float_type(x.aval) for x in step.inputs):
        return False
    converts = step.name == "convert_element_type"
    return step.name in _JUMPS or (converts and _is_quantised(step.equation.outvars[0]))


def _described(step: Step) -> str:
    place = source_info_util.summarize(step.equation.source_info).partition(" (")[0]
    file, _, line = place.rpartition(":")[0].rpartition(":")
    return f"the result of {step.name}" + f" at {PurePath(file).name}:{line}" * bool(file)


def _binade(x: Array) -> Array:
    """The power of two at or below `abs(x)`."""
    bits = lax.bitcast_convert_type(x, np.uint64) & np.uint64(0x7FF << 52)
    return lax.bitcast_convert_type(bits, np.float64)


def _plus(x: Array, error: Array) -> Array:
    return jnp.where(jnp.isfinite(error), x + error, x)


@dataclasses.dataclass(frozen=True)
class _Noisy(Interpreter):
    noise: Noise
    sites: list[str]
    narrowest: Any  # the least precise type in which the function does arithmetic

    def argument(self, atom: Any, path: str, x: Array) -> Any:
        if not float_type(atom.aval):
            return x if x.dtype == atom.aval.dtype else x.astype(atom.aval.dtype)
        return self._result(self.entering(atom, x), atom.aval.dtype, f"the input {path}")

    def _uniform(self, x: Any, salt: str = "") -> Array:
        """For each value, a number within half of the amplitude from 0."""
        bits = lax.bitcast_convert_type(jnp.asarray(x, np.float32), np.uint32)
        key = (jnp.asarray(self.noise.seed, np.uint32) + 1) * np.uint32(0x9E3779B9)
        bits ^= key + np.uint32(zlib.crc32(salt.encode()))
        for factor in (0x85EBCA6B, 0xC2B2AE35):
            bits = (bits ^ (bits >> 15)) * np.uint32(factor)
        spread: Array = (bits.astype(np.float64) * 2.0**-32 - 0.5) * self.noise.amplitude
        return spread

    def _ulp(self, x: Array, dtype: Any) -> Array:
        eps, smallest = _format(dtype)
        least = jnp.maximum(smallest, self.noise.smallest)
        return jnp.maximum(_binade(x) * jnp.maximum(eps, self.noise.eps), least)

    def _rounded(self, x: Array, dtype: Any) -> Array:
        ulp = self._ulp(x, dtype)
        return _plus(x, jnp.where(jnp.floor(x / ulp) * ulp == x, 0, ulp * self._uniform(x)))

    def _result(self, x: Array, dtype: Any, site: str) -> Array:
        ulp = self._ulp(x, dtype)
        whole = jnp.where(self.noise.truncates, jnp.trunc(x / ulp), jnp.rint(x / ulp))
        chosen = (self.noise.site == len(self.sites)) & jnp.isfinite(x)
        self.sites.append(site)
        return jnp.where(chosen, whole * ulp, self._rounded(x, dtype))

    def _constant(self, atom: Any, x: Any) -> Any:
        """A literal has been rounded already, and a kernel may hold a nearer value."""
        if not (is_literal(atom) and float_type(atom.aval)) or np.ndim(atom.val):
            return x
        value, dtype = float(atom.val), atom.aval.dtype
        is_whole = value.is_integer() and abs(value) <= 2 / _format(dtype)[0]
        if is_whole or (math.frexp(value)[0] * 8).is_integer():
            return x
        return _plus(x, self._ulp(x, dtype) * self._uniform(x))

    def _computed(self, step: Step, *operands: Array) -> Array:
        name, dtype = step.name, step.equation.outvars[0].aval.dtype
        exact = functools.partial(
            primitives.bind_widened, step.equation.primitive, step.equation.params
        )
        operands = tuple(map(self._constant, step.inputs, operands))
        x = exact(*operands)
        if name == "div":
            x = _plus(x, operands[0] * self._reciprocal_error(operands[1], dtype))
        elif name in _PRODUCTS | _SUMS:
            x = _plus(x, self._sum_error(step, exact, x, operands))
        elif name in ("cumprod", "reduce_prod", "cumlogsumexp"):
            axes = step.equation.params.get("axes") or [step.equation.params.get("axis", 0)]
            steps = math.prod(operands[0].shape[axis] for axis in axes)
            scale = jnp.maximum(abs(x), name == "cumlogsumexp")
            x = _plus(x, math.sqrt(steps) * _format(dtype)[0] * scale * self._uniform(x, name))
        elif name == "integer_pow":
            more = math.sqrt(abs(step.equation.params["y"] - 2))
            x = _plus(x, more * self._ulp(x, dtype) * self._uniform(x, name))
        elif name not in _ROUNDED_ONCE:
            x = _plus(x, self._library_error(name, x, dtype))
        return self._result(x, dtype, _described(step))

    _on_the_chip = _by_xla = _computed

    def _product(self, step: Step, lhs: Array, rhs: Array) -> Array:
        return self._computed(step, lhs, rhs)

    def _reciprocal_error(self, divisor: Array, dtype: Any) -> Array:
        """A division may be a product with the reciprocal, whose error all numerators share."""
        inverse = 1 / divisor
        # jnp.mean divides in fp32 even in a 16-bit function, but a kernel need not.
        ulp = self._ulp(inverse, self.narrowest if np.size(divisor) == 1 else dtype)
        return 4 * (jnp.rint(inverse / ulp) * ulp - inverse) * self._uniform(inverse)

    def _library_error(self, name: str, x: Array, dtype: Any) -> Array:
        """An approximation's error: a part of its own for each value, and a part that all share."""
        size = jnp.maximum(abs(x), 0.5) if name in _ABSOLUTE else abs(x)
        ulps = _LIBRARY_ULPS + (abs(jnp.log(size)) / 2 if name in _EXPONENTIAL else 0)
        wide, own = 2 * ulps * _FP32_EPS * _binade(size), self._ulp(size, dtype)
        shared = wide + (_binade(size) * _format(dtype)[0] if name == "exp" else 0)
        error = (wide + 1.5 * own) * self._uniform(x, name) + shared * self._uniform(0, name)
        return jnp.where(size == 0, 0, error)

    def _sum_error(
        self, step: Step, exact: Callable[..., Array], x: Array, operands: tuple[Array, ...]
    ) -> Array:
        """The error of a running sum, which is the worst order that a correct kernel would use."""
        name, params = step.name, step.equation.params

        def on_floats(change: Callable[[Array], Array]) -> Array:
            pairs = zip(step.inputs, operands, strict=True)
            return exact(*(change(each) if float_type(atom.aval) else each for atom, each in pairs))

        # Matrix units add in fp32, whatever the type of the result.
        own = _FP32_EPS if name in _PRODUCTS else _format(step.equation.outvars[0].aval.dtype)[0]
        eps = jnp.maximum(own, self.noise.eps * self.noise.accumulates)
        squares, random = on_floats(jnp.square), self._uniform(x, name)
        if name == "cumsum":
            # With a narrow format, the carry from one tile of 64 to the next is rounded too.
            error = exact(jnp.maximum(eps, self.noise.eps / 8) * jnp.sqrt(x**2 + squares) * random)
        else:
            if name == "dot_general":
                terms: Any = math.prod(
                    operands[0].shape[a] for a in params["dimension_numbers"][0][0]
                )
            elif name == "reduce_sum":
                terms = math.prod(operands[0].shape[axis] for axis in params["axes"])
            else:
                terms = on_floats(jnp.ones_like)
            # The mean square of the partial sums, if the terms come in no particular order.
            error = 1.5 * eps * jnp.sqrt(terms * (x**2 / 3 + squares / 2)) * random
        # Partial sums of a narrow format, as when K is split over cores.
        error += self.noise.eps * jnp.sqrt(squares) * self._uniform(x, "partials")
        if name in ("cumsum", "reduce_sum") and operands[0].size:
            error += 3 * (_running_sum(name, params, operands[0]) - x) * self._uniform(0, name)
        of_small_integers = (jnp.floor(x) == x) & (jnp.floor(squares) == squares)
        return jnp.where(of_small_integers & (squares * eps <= 2), 0, error)

    def _cast(self, step: Step, x: Array) -> Array:
        (result,) = step.equation.outvars
        if _is_quantised(result):
            # Rounding to 8 bits or fewer is part of the mathematics, as `round` is.
            return self.arithmetic.widen(x).astype(result.aval.dtype).astype(np.float64)
        return self._result(self.arithmetic.widen(x), result.aval.dtype, _described(step))

    def _exact(self, step: Step, *operands: Any) -> Any:
        if _has_free_ties(step):
            return self._in_any_order(step, super()._exact, operands)
        result = super()._exact(step, *operands)
        if step.name == "convert_element_type" and not float_type(step.inputs[0].aval):
            return self._rounded(result, step.equation.outvars[0].aval.dtype)
        return result

    def _as_written(self, step: Step, *operands: Any) -> Values:
        if _has_free_ties(step):
            return self._in_any_order(step, super()._as_written, operands)
        results = super()._as_written(step, *operands)
        return self._opaque(step, results) if rounds(step) else results

    _sealed = _as_written

    def _custom_derivative(self, step: Step, *operands: Any) -> Values:
        return self._call(step, *operands)

    def _while(self, step: Step, *operands: Any) -> Values:
        if not any(float_type(x.aval) for each in step.bodies[0].walk() for x in each.inputs):
            return super()._while(step, *operands)
        # A loop that waits for floats to converge might never end if they were noisy.
        quiet = dataclasses.replace(self, noise=Noise(amplitude=0.0), sites=[])
        return self._opaque(step, Interpreter._while(quiet, step, *operands))

    def _opaque(self, step: Step, results: Values) -> Values:
        """An operation whose steps are not followed, such as an FFT, errs by its row's size."""

        def noisy(atom: Any, x: Any) -> Any:
            if _is_quantised(atom):
                return x
            rms = jnp.sqrt(jnp.mean(x**2, axis=-1 if x.ndim else None, keepdims=True))
            size = 16 * _FP32_EPS * (abs(x) + rms) + 3 * self._ulp(x, atom.aval.dtype)
            return _plus(x, size * self._uniform(x))

        return list(map(noisy, step.equation.outvars, results))

    def _in_any_order(self, step: Step, run: Callable[..., Any], operands: Any) -> Values:
        """A sort or a top-k of shuffled operands. Seed 0 reverses them."""
        params = step.equation.params
        axis = params.get("dimension", params.get("axis", -1))
        places = jnp.arange(operands[0].shape[axis])
        keys = jnp.where(self.noise.seed == 0, -places, self._uniform(places))
        order = jnp.where(self.noise.reorders, jnp.argsort(keys), places)
        results = list(run(step, *(jnp.take(x, order, axis) for x in operands)))
        if step.name == "top_k":
            results[1] = order[results[1]].astype(results[1].dtype)
        return results


def _running_sum(name: str, params: Mapping[str, Any], x: Array) -> Array:
    """A real one in fp32. Equal or tiny terms all err the same way, which no random error shows."""
    axes = sorted(params["axes"]) if name == "reduce_sum" else [params["axis"]]
    terms = jnp.moveaxis(x, axes, range(len(axes)))
    terms = terms.reshape(-1, *terms.shape[len(axes) :]).astype(np.float32)

    def add(total: Array, term: Array) -> tuple[Array, Array | None]:
        return total + term, total + term if name == "cumsum" else None

    start = jnp.zeros_like(terms[0])
    total, partial = lax.scan(add, start, terms, reverse=params.get("reverse", False))
    return total if partial is None else jnp.moveaxis(partial, 0, axes[0])
