"""Known ways to get a kernel wrong, and `run_stages`, which runs a reference with or without one.

A fault is a function of a correct `Call`. It runs that call with other arguments, or with a stage
replaced, and returns the wrong results. The reference itself knows nothing of faults.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from jax import Array
from jax.typing import ArrayLike

from npu_model.arguments import one_of
from npu_model.kernel.stages import Call, Results
from npu_model.numerics import EXACT, Arithmetic
from npu_model.numerics.arithmetic import working_types

CallType = TypeVar("CallType", bound=Call)
Effect = Callable[[CallType], Results]


@dataclasses.dataclass(frozen=True)
class Fault:
    """A known way to get a kernel, or a call to it, wrong, with the results that it gives.

    Attributes:
        name: The key of this fault in its kernel's `faults`.
        description: What goes wrong, in one line.
        stage: The first intermediate or output that is wrong.
        outputs: `outputs(inputs, *, tiling=None, arithmetic=EXACT)` gives the wrong outputs by
            name. On inputs that do not trigger the fault it gives the right ones.
        less_precise: Whether the kernel still computes the right thing, but rounds it worse.
    """

    name: str
    description: str
    stage: str
    outputs: Callable[..., Mapping[str, Array]] = dataclasses.field(repr=False)
    less_precise: bool = False


class FaultTable(Mapping[str, Fault], Generic[CallType]):
    """A kernel's faults by name. Where two fit a dump equally, `diagnose` names the earlier.

    Attributes:
        make_call: Checks the reference's arguments, and returns them as a `Call`.
    """

    def __init__(self, make_call: Callable[..., CallType]) -> None:
        self.make_call = make_call
        self._faults: dict[str, Fault] = {}
        self._effects: dict[str, Effect[CallType]] = {}

    def __getitem__(self, name: str) -> Fault:
        return self._faults[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._faults)

    def __len__(self) -> int:
        return len(self._faults)

    def __repr__(self) -> str:
        return repr(self._faults)

    def add(
        self, stage: str, description: str, *, less_precise: bool = False
    ) -> Callable[[Effect[CallType]], Effect[CallType]]:
        """A decorator that lists a function as the fault of the same name."""

        def decorate(effect: Effect[CallType]) -> Effect[CallType]:
            name = effect.__name__
            outputs = functools.partial(self._outputs, name)
            self._faults[name] = Fault(name, description, stage, outputs, less_precise)
            self._effects[name] = effect
            return effect

        return decorate

    def run(self, fault: str | Fault, call: CallType) -> Results:
        """What `call` gives if the kernel has this fault."""
        name = one_of("fault", fault.name if isinstance(fault, Fault) else fault, self)
        with working_types(call.arithmetic):
            return self._effects[name](call)

    def _outputs(
        self,
        name: str,
        inputs: Mapping[str, Any],
        *,
        tiling: Any = None,
        arithmetic: Arithmetic = EXACT,
    ) -> Results:
        call = self.make_call(**inputs, tiling=tiling, arithmetic=arithmetic)
        results = self.run(name, call)
        return {output: results[output] for output in call.names}


def stage_runner(faults: FaultTable[CallType]) -> Callable[..., Results]:
    """The `run_stages` of the kernel that has these faults."""

    def run_stages(
        *arrays: Any,
        names: Iterable[str] | None = None,
        given: Mapping[str, ArrayLike] | None = None,
        recomputed: bool = False,
        fault: str | Fault | None = None,
        **arguments: Any,
    ) -> Results:
        """Runs the reference, whose arguments it shares, and returns intermediates by name.

        They are in the working type. Each kernel's page of the manual gives their layouts.

        Args:
            names: Keys of the kernel's `stages`; None for all.
            given: Arrays in those layouts, which later stages read in place of the named ones.
            recomputed: Return a given intermediate as its stage computes it, not as given. With
                all of a dump given, one run then judges each stage on the dump's own inputs.
            fault: One of the kernel's `faults`, or its name, to get that fault's wrong results.

        Returns:
            The arrays, in the order of `names`.

        Example:
            >>> import numpy as np, softmax_jax
            >>> found = softmax_jax.KERNEL.run_stages(np.zeros((700, 2), np.float32), 0)
            >>> found["bin_sums"][0, :, 0].tolist()
            [256.0, 188.0, 128.0, 128.0]
        """
        call = faults.make_call(*arrays, **arguments).asking_for(names, given, recomputed)
        results = call.run() if fault is None else faults.run(fault, call)
        return {name: results[name] for name in call.names}

    return run_stages
