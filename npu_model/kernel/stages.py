"""Reading and replacing the named stages of a reference.

A reference states its mathematics in order, and passes each stage's value through a `Recorder`.
Its package checks a caller's arguments into a `Call`, which can be run for any of those stages.
"""

import abc
import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
from jax import Array

from npu_model.arguments import one_of
from npu_model.kernel.operands import in_working_type, real_array
from npu_model.numerics import Arithmetic
from npu_model.numerics.arithmetic import working_types

Results = dict[str, Array]


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["given"], meta_fields=["names", "recomputed"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class Recorder:
    """Keeps the stages that are asked for, and puts given arrays in place of computed ones.

    As a pytree of its given arrays, it passes into jit and scan. There `results` starts empty.

    Attributes:
        names: The stages to keep.
        given: Arrays that later stages read in place of the named ones.
        recomputed: Keep a given stage as it is computed, not as given.
        results: The stages kept so far.

    Example:
        >>> record = Recorder(("a", "b"), given={"a": 5})
        >>> b = record("b", 2 * record("a", 1))
        >>> record.results
        {'a': 5, 'b': 10}
    """

    names: tuple[str, ...] = ()
    given: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    recomputed: bool = False
    results: Results = dataclasses.field(default_factory=dict, init=False)

    def __call__(self, name: str, value: Array) -> Array:
        """Records a stage, and returns what later stages read."""
        used = self.given.get(name, value)
        if name in self.names:
            self.results[name] = value if self.recomputed else used
        return used

    def needs(self, name: str) -> bool:
        """Whether a stage is asked for or given. If not, a reference need not form it whole."""
        return name in self.names or name in self.given


class Layout(NamedTuple):
    """The shape that a given intermediate must have, with its axes' names for error messages."""

    axes: str
    shape: tuple[int, ...]
    also: tuple[tuple[int, ...], ...] = ()  # other shapes that are taken, and reshaped
    advice: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Call(abc.ABC):
    """One call of a reference, with its arguments checked. A kernel's subclass holds them.

    Attributes:
        arithmetic: How to round.
        names: The stages that `run` returns. A kernel sets them to its outputs.
        given: Arrays in the working type, which later stages read in place of the named ones.
        recomputed: Return a given stage as it is computed, not as given.
    """

    arithmetic: Arithmetic
    names: tuple[str, ...]
    given: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    recomputed: bool = False

    @property
    @abc.abstractmethod
    def stages(self) -> Collection[str]:
        """The names of all stages, in order."""

    @property
    def usual_stages(self) -> Collection[str]:
        """Those that are returned if none is named."""
        return self.stages

    @abc.abstractmethod
    def layouts(self) -> Mapping[str, Layout]:
        """The layout of each stage that a caller may give."""

    @abc.abstractmethod
    def compute(self, record: Recorder) -> Results:
        """Runs the reference, and returns what `record` asks for."""

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def asking_for(self, names: Iterable[str] | None, given: Any, recomputed: bool) -> Self:
        """This call with a caller's choice of stages, which is checked."""
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"given must map stage names to arrays; got a {type(given).__name__}")
        if names is None:
            names = self.usual_stages
        listed = [names] if isinstance(names, str) else names
        return self.replace(
            names=tuple(one_of("each of names", name, self.stages) for name in listed),
            given={name: self._checked(name, x) for name, x in (given or {}).items()},
            recomputed=bool(recomputed),
        )

    def _checked(self, name: str, value: Any) -> Any:
        layouts = self.layouts()
        axes, shape, also, advice = layouts[one_of("each key of given", name, layouts)]
        array = real_array(f"given[{name!r}]", value)
        if array.shape not in (shape, *also):
            raise ValueError(
                f"given[{name!r}] must be [{axes}] = {shape}{advice}; got {array.shape}"
            )
        with working_types(self.arithmetic):
            return in_working_type(array, self.arithmetic).reshape(shape)

    def run(self) -> Results:
        """The stages in `names`."""
        # Sorted, so that the same stages in another order compile nothing new.
        record = Recorder(tuple(sorted(set(self.names))), dict(self.given), self.recomputed)
        with working_types(self.arithmetic):
            return self.compute(record)

    def stage(self, name: str) -> Array:
        """One stage, as it is computed from those before it."""
        return self.replace(names=(name,), recomputed=name in self.given).run()[name]

    def run_with(self, **values: Array) -> Results:
        """`run`, as if the named stages had computed these values."""
        computed = {
            name: x
            for name, x in values.items()
            if name in self.names and (self.recomputed or name not in self.given)
        }
        others = tuple(name for name in self.names if name not in computed)
        rest = self.replace(names=others, given={**values, **self.given})
        return computed | (rest.run() if others else {})
