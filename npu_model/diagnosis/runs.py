"""Runs a kernel's correct implementations on one set of inputs, each run once.

An *alternative* is another correct implementation, such as another tiling, which a report may name.
A *variation* is the reference under another chip's arithmetic. Each also runs on *perturbed*
inputs, moved by an ulp or two, which gives further samples of its error.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from npu_model.compare.metrics import float_info, is_float
from npu_model.diagnosis.tolerance import SPAN
from npu_model.kernel import Kernel, counted_values, named_outputs
from npu_model.kernel.guide import Arrays, Guide, Implementation, Values
from npu_model.kernel.sizes import check_memory, check_results
from npu_model.numerics import FLOAT64

Results = dict[str, Values]

_MOST_PERTURBED = 15
# Above this many input values, a third as many perturbed inputs are run.
_LARGE = 2**21
# The float64 truth and the reference are kept, at the least.
_BYTES_PER_RESULT = 12


def on_host(arrays: Arrays) -> Results:
    return {name: in_common_type(np.asarray(x)) for name, x in arrays.items()}


def in_common_type(x: Values) -> Values:
    """Floats of 8 bits or fewer as float32, and integers of fewer than 8 bits as int8."""
    if x.itemsize > 1 or not x.dtype.name.startswith(("float", "int", "uint")):
        return x
    if x.dtype.name.startswith("float"):
        return x.astype(np.float32)
    return x if x.dtype.kind in "iu" else x.astype(np.int8)


def _perturbed(inputs: Arrays, seed: int) -> dict[str, Any]:
    """The inputs with each float moved by up to two ulps: that gives new errors of like size."""
    rng = np.random.default_rng(seed)

    def moved(value: Any) -> Any:
        if not (hasattr(value, "dtype") and np.ndim(value) and is_float(np.dtype(value.dtype))):
            return value
        x = np.asarray(value)
        step = max(float(float_info(x.dtype).eps), 2.0**-23)
        with np.errstate(all="ignore"):
            factors = 1 + step * rng.uniform(-1, 1, x.shape)
            near = (x.astype(np.float64) * factors).astype(x.dtype)
            return np.where(np.isfinite(near), near, x)

    return {name: moved(value) for name, value in inputs.items()}


@dataclasses.dataclass(eq=False)
class Runs:
    """The outputs, and the intermediates in `stages`, of the correct implementations."""

    kernel: Kernel
    guide: Guide
    stages: tuple[str, ...]
    _done: dict[tuple[str, int], Results] = dataclasses.field(default_factory=dict)
    _faults: dict[str, Results] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_results(counts := counted_values(self.kernel, self.guide.inputs, self.guide.tiling))
        check_memory("diagnosing this call", _BYTES_PER_RESULT * counts.results)

    def run(self, inputs: Arrays, **options: Any) -> Results:
        """The reference, with `options` in place of the guide's tiling and arithmetic."""
        kernel, results = self.kernel, {}
        options = {"tiling": self.guide.tiling, "arithmetic": self.guide.arithmetic, **options}
        if self.stages:
            names = {*self.stages, *kernel.outputs} & kernel.stages.keys()
            results = self.run_stages(inputs, names, **options)
        if not results.keys() >= set(kernel.outputs):
            results |= on_host(named_outputs(kernel, kernel.reference(**{**inputs, **options})))
        return results

    def run_stages(
        self, inputs: Arrays, names: Iterable[str], given: Arrays | None = None, **options: Any
    ) -> Results:
        assert self.kernel.run_stages is not None
        options = {"tiling": self.guide.tiling, "names": sorted(names), "given": given, **options}
        return on_host(self.kernel.run_stages(**{**inputs, **options}))

    def float64(self, inputs: Arrays) -> Results:
        truth = on_host(named_outputs(self.kernel, self.kernel.definition(**inputs)))
        return truth | (
            self.run_stages(inputs, self.stages, arithmetic=FLOAT64) if self.stages else {}
        )

    @functools.cached_property
    def alternatives(self) -> dict[str, Implementation]:
        return self.guide.alternatives(self.run)

    @functools.cached_property
    def variations(self) -> dict[str, Implementation]:
        listed = self.guide.variations().items()
        return {name: functools.partial(self.run, **options) for name, options in listed}

    @functools.cached_property
    def inputs(self) -> list[Arrays]:
        """The real inputs, then enough perturbed ones to give each span about 256 errors."""
        real, outputs = self.guide.inputs, self.reference
        widths = [self.guide.as_rows(n, x).shape[2] for n, x in outputs.items() if x.size]
        count = min(max(math.ceil(256 / min([SPAN, *widths])) - 1, 3), _MOST_PERTURBED)
        if sum(map(np.size, real.values())) > _LARGE:
            count //= 3
        return [real, *(_perturbed(real, seed) for seed in range(count))]

    @property
    def reference(self) -> Results:
        return self.of("reference")

    def of(self, source: str, sample: int = 0) -> Results:
        """What "reference", "truth", "saturating", "trial" or an alternative gives on a sample."""
        if (source, sample) not in self._done:
            inputs = self.inputs[sample] if sample else self.guide.inputs
            self._done[source, sample] = on_host(self._implementation(source)(inputs))
        return self._done[source, sample]

    def of_fault(self, name: str) -> Results:
        """A known fault's outputs. Small ones are kept for the next dump."""
        if (results := self._faults.get(name)) is None:
            options = {"tiling": self.guide.tiling, "arithmetic": self.guide.trial_arithmetic()}
            results = on_host(self.kernel.faults[name].outputs(self.guide.inputs, **options))
            if sum(x.size for x in results.values()) <= _LARGE:
                self._faults[name] = results
        return results

    def _implementation(self, source: str) -> Implementation:
        saturating = dataclasses.replace(self.guide.arithmetic, narrowing="saturate")
        own: dict[str, Implementation] = {
            "reference": self.run,
            "truth": self.float64,
            "saturating": functools.partial(self.run, arithmetic=saturating),
            "trial": functools.partial(self.run, arithmetic=self.guide.trial_arithmetic()),
        }
        return own[source] if source in own else (self.alternatives | self.variations)[source]
