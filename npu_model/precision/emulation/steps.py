"""A jaxpr as the steps that `emulate` runs, each with its kind and the scope of its sites."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend

from npu_model.kernel.routes import scope_of
from npu_model.numerics.arithmetic import SEALED
from npu_model.precision.emulation import primitives
from npu_model.precision.emulation.primitives import float_type
from npu_model.precision.emulation.scopes import is_parameter, layer_of, name_scopes
from npu_model.precision.emulation.softmax import softmax_ending_in

_CONTROL = {
    **dict.fromkeys(("jit", "pjit", "closed_call", "core_call", "call"), "call"),
    **dict.fromkeys(("remat", "remat2", "checkpoint"), "checkpoint"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "custom_derivative"),
    **{name: name for name in ("scan", "while", "cond")},
}
_ROUNDING_KINDS = ("product", "softmax", "cast", "on_the_chip", "by_xla")


@dataclasses.dataclass(eq=False)
class Step:
    """One equation. `kind` names the interpreter's rule for it, or for a softmax that it ends."""

    kind: str
    equation: Any
    inputs: Sequence[Any]
    scope: str = ""
    bodies: Sequence["Body"] = ()
    weight: str = ""  # the path of the argument or parameter that it reads
    axis: int = 0  # of a softmax

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)


class Origin(NamedTuple):
    """Where a value is from: an argument or weight, or the steps that rounded it last."""

    weight: str = ""
    steps: frozenset[Step] = frozenset()


class Body(NamedTuple):
    jaxpr: Any
    consts: Sequence[Any]
    steps: list[Step]
    origins: list[Origin]  # of its results

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.walk()


def read(traced: Any, arguments: Sequence[str], weights: Mapping[int, str], softmax: bool) -> Body:
    """The steps of a traced function.

    Args:
        traced: Its closed jaxpr.
        arguments: The path of each of its inputs.
        weights: The paths of arrays that it may close over, by their `id`.
        softmax: Whether to make each softmax one step.
    """
    body = _Reader(weights, softmax).body(traced, [Origin(path) for path in arguments], "")
    name_scopes([step for step in body.walk() if step.kind in _ROUNDING_KINDS])
    return body


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def is_literal(atom: Any) -> bool:
    return isinstance(atom, jax.extend.core.Literal)


@dataclasses.dataclass(frozen=True)
class _Reader:
    weights: Mapping[int, str]
    softmax: bool

    def body(self, closed: Any, given: Sequence[Origin], scope: str) -> Body:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = [Origin(self.weights.get(id(x), "")) for x in consts]
        origins = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*known, *given], strict=True))

        def origins_of(atoms: Sequence[Any]) -> list[Origin]:
            return [Origin() if is_literal(x) else origins[x] for x in atoms]

        steps = self._needed_steps(jaxpr)
        for step in steps:
            step.scope = scope_of(step.equation.source_info.name_stack, scope)
            results = self._follow(step, origins_of(step.inputs))
            origins.update(zip(step.equation.outvars, results, strict=True))
        return Body(jaxpr, consts, steps, origins_of(jaxpr.outvars))

    def _needed_steps(self, jaxpr: Any) -> list[Step]:
        producers = {x: equation for equation in jaxpr.eqns for x in equation.outvars}
        needed, steps = {x for x in jaxpr.outvars if not is_literal(x)}, []
        for equation in reversed(jaxpr.eqns):
            if equation.effects or not needed.isdisjoint(equation.outvars):
                step = Step(_kind(equation), equation, equation.invars)
                if self.softmax and (found := softmax_ending_in(equation, producers)):
                    step = Step("softmax", equation, [found.x], axis=found.axis)
                needed.update(x for x in step.inputs if not is_literal(x))
                steps.append(step)
        return steps[::-1]

    def _follow(self, step: Step, inputs: list[Origin]) -> list[Origin]:
        """Reads the step's bodies or finds its weight, and gives the origins of its results."""
        count, weights = len(step.equation.outvars), [x.weight for x in inputs if x.weight]
        if step.kind in _CONTROL.values():
            return self._follow_control(step, inputs)
        if step.kind in ("exact", "as_written", "sealed"):
            moved = inputs if step.kind == "exact" else []
            weight = inputs[0].weight if step.name in primitives.VIEWS and inputs else ""
            return [_merged(moved)._replace(weight=weight)] * count
        if step.kind == "product":
            step.weight = max(reversed(weights), key=is_parameter, default="")
        else:
            step.weight = next(filter(layer_of, weights), "")
        return [Origin(inputs[0].weight if step.kind == "cast" else "", frozenset({step}))]

    def _follow_control(self, step: Step, inputs: list[Origin]) -> list[Origin]:
        params = step.equation.params

        def body(closed: Any, given: Sequence[Origin]) -> Body:
            return self.body(closed, given, step.scope)

        if step.kind == "cond":
            branches = params["branches"]
            if platforms := params.get("branches_platforms"):
                # Only this platform's branch can be compiled.
                here = jax.default_backend()
                names = {"gpu": ("cuda", "rocm")}.get(here, (here,))
                fits = (x is None or not set(x).isdisjoint(names) for x in platforms)
                branches = [next(x for x, ok in zip(branches, fits, strict=True) if ok)]
            step.bodies = [body(branch, inputs[1:]) for branch in branches]
            return [_merged(x) for x in zip(*(x.origins for x in step.bodies), strict=True)]
        if step.kind == "while":
            tests, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carry = [_merged([x]) for x in inputs[start:]]
            test = body(params["cond_jaxpr"], inputs[:tests] + carry)
            step.bodies = [test, body(params["body_jaxpr"], inputs[tests:start] + carry)]
            return [_merged(x) for x in zip(carry, step.bodies[1].origins, strict=True)]
        if step.kind == "scan":
            start, carried = scan_counts(params)
            inputs[start : start + carried] = [_merged([x]) for x in inputs[start:][:carried]]
        step.bodies = [body(params.get("jaxpr") or params["call_jaxpr"], inputs)]
        return step.bodies[0].origins


def _merged(origins: Sequence[Origin]) -> Origin:
    return Origin(steps=frozenset().union(*(x.steps for x in origins)))


def _kind(equation: Any) -> str:
    name, atoms = equation.primitive.name, [*equation.invars, *equation.outvars]
    if name in _CONTROL:
        return "sealed" if str(equation.params.get("name")).startswith(SEALED) else _CONTROL[name]
    if not any(float_type(x.aval) for x in atoms):
        _refuse_hidden_products(equation)
        return "as_written"
    if name == "convert_element_type":
        return "exact" if _converts_exactly(*(x.aval for x in atoms)) else "cast"
    if name in primitives.EXACT_IN_ANY_TYPE:
        return "exact"
    if not any(map(is_wide, atoms)) and all(float_type(x.aval) for x in equation.outvars):
        if name == "dot_general":
            return "product"
        if name in primitives.ON_THE_CHIP:
            return "on_the_chip"
        if name in primitives.COMPUTED_BY_XLA:
            return "by_xla"
    _refuse_hidden_products(equation)
    return "as_written"


def is_wide(atom: Any) -> bool:
    """Whether it is a float64 or complex, which no chip has."""
    dtype = getattr(atom.aval, "dtype", None)
    return getattr(dtype, "name", None) in ("float64", "complex64", "complex128")


def _converts_exactly(source: Any, target: Any) -> bool:
    """Whether the conversion is no rounding site."""
    if float_type(target) in (None, "float32") or source.dtype == bool:
        return True
    return bool(source.dtype == target.dtype)


def _refuse_hidden_products(equation: Any) -> None:
    """A solver's own products are no part of a model. Any others would be missed without a word."""
    pending = list(jax.extend.core.jaxprs_in_params(equation.params))
    while pending and equation.primitive.name != "custom_linear_solve":
        jaxpr = pending.pop()
        if any(x.primitive.name == "dot_general" for x in jaxpr.eqns):
            raise ValueError(
                f"emulate cannot enter {equation.primitive.name}, which holds a matrix product: "
                "use that part's plain JAX form, or call emulate inside it"
            )
        pending.extend(jax.extend.core.subjaxprs(jaxpr))
