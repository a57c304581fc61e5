"""Runs a function's steps through an `Arithmetic`.

Every float of up to 32 bits travels in the working type, and its type in the jaxpr says what it
is rounded to. So a changed site can hand on values that the type lacks, and no gradient is rounded.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.chips import Chip
from npu_model.numerics import Arithmetic, mmad
from npu_model.numerics.arithmetic import Function
from npu_model.numerics.contraction import as_matrices, operand_format
from npu_model.numerics.guarded import with_tangent_of
from npu_model.numerics.sites import (
    Changed,
    Sited,
    cast_to,
    cube_operands,
    joined,
    rounding_point,
    stored,
)
from npu_model.precision.emulation import primitives
from npu_model.precision.emulation.primitives import float_type
from npu_model.precision.emulation.steps import Body, Step, is_literal, scan_counts

Values = list[Any]


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Has a method for each kind of step, from the step and its operands to its results.

    Attributes:
        arithmetic: How to round.
        chip: Which gives the order of long sums, and the types that the cube has.
        route: By what they replace, the functions of `Route`s.
    """

    arithmetic: Arithmetic
    chip: Chip
    route: Callable[[str], Function]

    def run(self, body: Body, *arguments: Any) -> Values:
        jaxpr = body.jaxpr
        consts = map(self.entering, jaxpr.constvars, body.consts)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

        def read(atom: Any) -> Any:
            if not is_literal(atom):
                return values[atom]
            if float_type(atom.aval):
                return self.arithmetic.widen(np.asarray(atom.val, atom.aval.dtype))
            return atom.val

        for step in body.steps:
            results = getattr(self, f"_{step.kind}")(step, *map(read, step.inputs))
            listed = results if isinstance(results, list | tuple) else [results]
            values.update(zip(step.equation.outvars, listed, strict=True))
        return list(map(read, jaxpr.outvars))

    def entering(self, atom: Any, value: Any) -> Any:
        """A value in the type in which it travels."""
        return self.arithmetic.widen(value) if float_type(atom.aval) else value

    @property
    def _follows_errors(self) -> bool:
        """An error budget needs the true derivative, not one that is made for training."""
        return self.arithmetic.names_sites and not isinstance(self.arithmetic, Changed)

    def _at(self, step: Step) -> Arithmetic:
        return self.arithmetic.at(step.scope) if step.scope else self.arithmetic

    # Steps that round.

    def _product(self, step: Step, lhs: Array, rhs: Array) -> Array:
        ar, params = self._at(step), step.equation.params
        left, right = [x.aval.dtype for x in step.inputs]
        format = operand_format(left, right, params["precision"])
        if self.chip.family == "310P" and format in ("float32", "hf32"):
            format = "float16"  # as aclnnMatmul does there, when it is allowed to run at all
        a, b, shape = as_matrices(ar.widen(lhs), ar.widen(rhs), params["dimension_numbers"])
        has_format = format == "float32" or format == operand_format(left, right, None)
        a, b = cube_operands(ar, a, b, format, rounding_point if has_format else cast_to)

        def sums(inner: Arithmetic, a: Array, b: Array) -> Array:
            if inner.narrowing == "none" and inner.mmad == "native":
                return inner.matmul_add(0, a, b)  # Neither the chip's types nor its order matter.
            if format == "bfloat16" and self.chip["bf16"] == "none":
                where = f" in {step.scope}" if step.scope else ""
                raise TypeError(
                    f"a product{where} is in bfloat16, which the {self.chip.name} lacks; give the "
                    "model float16 in its place, or emulate a chip that has it, such as the 910B3"
                )
            return self.route("product")(inner, inner.widen(a), inner.widen(b), format, self.chip)

        total = ar.chain("mmad", sums, mmad.matmul, a, b).reshape(shape)
        return cast_to(ar, total, _result_type(step), "cast")

    def _softmax(self, step: Step, x: Array) -> Array:
        ar, dtype = self._at(step).at("softmax"), _result_type(step)
        return cast_to(ar, self.route("softmax")(ar, x, step.axis, dtype, self.chip), dtype, "y")

    def _cast(self, step: Step, x: Array) -> Array:
        return cast_to(self._at(step), self.arithmetic.widen(x), _result_type(step), "cast")

    def _on_the_chip(self, step: Step, *operands: Array) -> Array:
        compute = primitives.ON_THE_CHIP[step.name][1]
        return self._as_one_site(step, lambda ar: compute(ar, step.equation.params, *operands))

    def _by_xla(self, step: Step, *operands: Array) -> Array:
        primitive, params = step.equation.primitive, step.equation.params
        if step.name == "conv_general_dilated" and self.arithmetic.names_sites:
            operands = self._convolution_operands(step, *operands)
        operation, floats = primitives.by_xla(primitive, params, list(operands))
        return self._as_one_site(step, lambda ar: ar._apply(operation, *floats))

    def _convolution_operands(self, step: Step, x: Array, kernel: Array) -> tuple[Array, Array]:
        """Through the sites "a" and "b". As in a product, they see the summed axis last."""
        ar, layout = self._at(step), step.equation.params["dimension_numbers"]
        x_type, kernel_type = (atom.aval.dtype.name for atom in step.inputs)
        channels, (outputs, inputs, *taps) = layout.lhs_spec[1], layout.rhs_spec
        x = rounding_point(ar, jnp.moveaxis(x, channels, -1), x_type, "a")
        order = (outputs, *taps, inputs)
        filters = kernel.transpose(order)
        rows = rounding_point(ar, lax.collapse(filters, 1), kernel_type, "b")
        kernel = jnp.moveaxis(rows.reshape(filters.shape), range(len(order)), order)
        return jnp.moveaxis(x, -1, channels), kernel

    def _as_one_site(self, step: Step, compute: Callable[[Arithmetic], Array]) -> Array:
        """An operation on narrower floats runs in fp32, and its site is the cast of its result."""
        ar, dtype = self.arithmetic, _result_type(step)
        if dtype == "float32":
            return compute(self._at(step))
        inner = ar.unsited if isinstance(ar, Sited) else ar
        if dtype == "float16" and type(ar) is Arithmetic:
            # No fp16 value is an fp32 subnormal, or is rounded from one. Flushing is faster.
            inner = dataclasses.replace(ar, subnormals="flush")
        return cast_to(ar, compute(inner), dtype, site_of(step))

    # Steps that round nothing, or are left to XLA.

    def _exact(self, step: Step, *operands: Any) -> Any:
        equation = step.equation
        if step.name == "stop_gradient" and self._follows_errors:
            return operands[0]
        if step.name == "convert_element_type" and float_type(equation.outvars[0].aval):
            return self.arithmetic.widen(operands[0])
        return primitives.bind_widened(equation.primitive, equation.params, *operands)

    def _as_written(self, step: Step, *operands: Any) -> Values:
        equation = step.equation
        narrow = [
            stored(x, atom.aval.dtype) if float_type(atom.aval) else x
            for atom, x in zip(equation.invars, operands, strict=True)
        ]
        results = primitives.bind(equation.primitive, equation.params, *narrow)
        listed = results if equation.primitive.multiple_results else [results]
        return list(map(self.entering, equation.outvars, listed))

    _sealed = _as_written

    # Steps that hold others.

    def _call(self, step: Step, *operands: Any) -> Values:
        return self.run(step.bodies[0], *operands)

    def _checkpoint(self, step: Step, *operands: Any) -> Values:
        params, body = step.equation.params, functools.partial(self.run, step.bodies[0])
        prevent_cse = bool(np.any(params["prevent_cse"]))
        results: Values = jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])(
            *operands
        )
        return results

    def _custom_derivative(self, step: Step, *operands: Any) -> Values:
        """The emulated values, with the user's rule as their derivative."""
        if self._follows_errors:
            return self._call(step, *operands)
        values = self._call(step, *map(lax.stop_gradient, operands))
        with_rule = self._as_written(step, *operands)
        return [
            with_tangent_of(value, ruled) if jnp.issubdtype(value.dtype, jnp.inexact) else value
            for value, ruled in zip(values, with_rule, strict=True)
        ]

    def _scan(self, step: Step, *operands: Any) -> Values:
        params = step.equation.params
        start, carried = scan_counts(params)

        def body(carry: Values, xs: Sequence[Any]) -> tuple[Values, Values]:
            results = self.run(step.bodies[0], *operands[:start], *carry, *xs)
            return results[:carried], results[carried:]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        first = list(operands[start : start + carried])
        carry, ys = lax.scan(body, first, operands[start + carried :], **options)
        return [*carry, *ys]

    def _while(self, step: Step, *operands: Any) -> Values:
        params, (test, body) = step.equation.params, step.bodies
        tests, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def going(carry: Values) -> Any:
            return self.run(test, *operands[:tests], *carry)[0]

        def advance(carry: Values) -> Values:
            new = self.run(body, *operands[tests:start], *carry)
            if not (rank := test.jaxpr.outvars[0].aval.ndim):
                return new
            # A vmap inside the function has given each row a condition of its own.
            active = going(carry)
            masks = (lax.broadcast_in_dim(active, x.shape, range(rank)) for x in new)
            return list(map(lax.select, masks, new, carry))

        results: Values = lax.while_loop(
            lambda carry: jnp.any(going(carry)), advance, list(operands[start:])
        )
        return results

    def _cond(self, step: Step, index: Array, *operands: Any) -> Values:
        branches = [functools.partial(self.run, body) for body in step.bodies]
        results: Values = lax.switch(index, branches, *operands)
        return results


def _result_type(step: Step) -> str:
    return str(step.equation.outvars[0].aval.dtype.name)


def site_of(step: Step) -> str:
    """The site of an operation that is not a product or a cast."""
    return joined(step.scope, primitives.ON_THE_CHIP.get(step.name, (step.name,))[0])


def last_sites(step: Step) -> Mapping[str, str]:
    """The sites whose formats decide what a step's result holds, each with its short name."""
    if step.kind in ("on_the_chip", "by_xla"):
        return {site_of(step): site_of(step)}
    scope = joined(step.scope, "softmax") if step.kind == "softmax" else step.scope
    cast, operation = ("y", "y.div") if step.kind == "softmax" else ("cast", "mmad")
    sites = {joined(scope, cast): cast}
    if step.kind != "cast" and _result_type(step) == "float32":
        sites[joined(scope, operation)] = joined(scope, operation)
    return sites
