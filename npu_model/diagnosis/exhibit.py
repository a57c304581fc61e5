"""`Exhibit`: one array of a dump, set against what correct implementations give."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from npu_model.compare.metrics import float_info, is_float, other_bits, round_to, same_value, widen
from npu_model.diagnosis.factors import is_beyond_order
from npu_model.diagnosis.runs import Runs
from npu_model.diagnosis.yardstick import STAGE_LENIENCE, Marks, Sample, Yardstick, span_sums
from npu_model.guide import Values
from npu_model.numerics.conversions import NARROW_TYPES

# A dump is unlike a rival if, in the spans where the rival differs from the reference, it has the
# reference's bits this often, and there are this many such spans.
_LOYAL_SHARE, _LEAST_SPANS = 0.75, 8


@dataclasses.dataclass(eq=False)
class Exhibit:
    """An observed array.

    Attributes:
        name: The output or intermediate that it is.
        stored: Its values, in the reference's shape.
        judged: False where it was not dumped, or the kernel writes nothing.
        resolution: How far its values may be from the kernel's, as when printed in decimal.
        runs: The correct implementations.
    """

    name: str
    stored: Values
    judged: Values
    resolution: float
    runs: Runs

    def rows(self, x: Values) -> Values:
        return np.ascontiguousarray(self.runs.guide.as_rows(self.name, np.asarray(x)))

    def wide_rows(self, x: Values) -> Values:
        """Another implementation's values, as if it had stored them in the dump's type."""
        if float_info(self.dtype).nmant < float_info(_float_type(x)).nmant:
            return round_to(widen(self.rows(x)), self.dtype)
        return widen(self.rows(x))

    @property
    def reference(self) -> Values:
        return self.runs.reference[self.name]

    @functools.cached_property
    def values(self) -> Values:
        return widen(self.rows(self.stored))

    @functools.cached_property
    def differing(self) -> int:
        return int((other_bits(self.stored, self.reference) & self.judged).sum())

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The coarser of the dump's type and the one that the reference rounds to."""
        types = [_float_type(self.stored), _float_type(self.reference)]
        if self.name in self.runs.kernel.outputs and types[1] == np.float32:
            # A reference may hand back 16-bit values in fp32.
            values, truth = widen(self.reference), self.runs.of("truth")[self.name]
            for narrow in NARROW_TYPES:
                fits = same_value(round_to(values, narrow), values).all()
                if fits and (abs(values - truth) > 2.0**-16 * abs(truth)).mean() > 0.25:
                    types.append(narrow)
        return min(types, key=lambda dtype: float_info(dtype).nmant)

    @functools.cached_property
    def strict(self) -> Yardstick:
        """From the errors of the reference alone."""
        own = self._samples("reference")
        lenience = 1.0 if self.name in self.runs.kernel.outputs else STAGE_LENIENCE
        bare = Yardstick(own[0], self.dtype, self.rows(self.judged), lenience)
        units = self.runs.guide.unit_ulps * 2.0**-23 * np.nan_to_num(abs(bare.truth))
        return bare.widened(own, self.resolution + units)

    @functools.cached_property
    def strict_marks(self) -> Marks:
        return self.strict.marks(self.values, self._saturated)

    @functools.cached_property
    def fair(self) -> Yardstick:
        """Also from those of each rival that the dump could be like."""
        yardstick, runs = self.strict, self.runs
        score = self.strict_marks.scores.max()
        if score > runs.guide.hopeless and self.name in runs.kernel.outputs:
            return yardstick
        theirs = (self.wide_rows(runs.of(who)[self.name]) for who in self._others())
        if is_beyond_order(self.values, yardstick, theirs):
            return dataclasses.replace(yardstick, allowance=self.resolution)
        if score <= 1:
            return yardstick
        any_order = runs.guide.order_allowance(self.name, runs.of("truth")[self.name])
        allowance = 0.0 if any_order is None else self.rows(any_order) + yardstick.allowance
        for who in filter(self._could_be_like, self._others()):
            yardstick = yardstick.widened(self._samples(who), allowance)
        return yardstick

    @functools.cached_property
    def marks(self) -> Marks:
        if self.fair is self.strict:
            return self.strict_marks
        return self.fair.marks(self.values, self._saturated)

    @property
    def is_wrong(self) -> bool:
        return bool(self.differing and self.marks.scores.max() > 1)

    def is_wrong_without_rivals(self) -> bool:
        """Goes by the reference's own error from now on. Returns whether the array is wrong."""
        self.fair, self.marks = self.strict, self.strict_marks
        return self.is_wrong

    @functools.cached_property
    def _truths(self) -> list[tuple[Values, Values | float]]:
        found = []
        for sample in range(len(self.runs.inputs)):
            truth = widen(self.runs.of("truth", sample)[self.name])
            weights = self.runs.guide.weights(self.name, truth, self.dtype)
            found.append((self.rows(truth), 1.0 if weights is None else self.rows(weights)))
        return found

    def _samples(self, who: str) -> list[Sample]:
        return [
            Sample(self.wide_rows(self.runs.of(who, sample)[self.name]), *truth)
            for sample, truth in enumerate(self._truths)
        ]

    @functools.cached_property
    def _saturated(self) -> Values | bool:
        """Where the dump has the number that a saturating chip gives in place of NaN."""
        if not (np.isnan(self.strict.reference) & np.isfinite(self.values)).any():
            return False
        return np.isclose(self.values, self.wide_rows(self.runs.of("saturating")[self.name]), 0.02)

    def _others(self) -> Iterator[str]:
        """The rivals and stand-ins that give this array. Each is run only when it is reached."""
        for who in (*self.runs.rivals, *self.runs.stand_ins):
            theirs = self.runs.of(who).get(self.name)
            if theirs is not None and theirs.shape == self.stored.shape:
                yield who

    def _could_be_like(self, who: str) -> bool:
        """A dump that keeps the reference's bits where a rival leaves them is not that rival."""
        theirs, own, live = self.runs.of(who)[self.name], self.strict.own.values, self.strict.live
        moved = ~same_value(self.wide_rows(theirs), own) & live
        telling = span_sums(moved) > 0
        loyal = span_sums(moved & (self.values != own))[telling] == 0
        return len(loyal) < _LEAST_SPANS or loyal.mean() < _LOYAL_SHARE


def _float_type(x: Values) -> np.dtype[Any]:
    return x.dtype if is_float(x.dtype) else np.dtype(np.float64)
