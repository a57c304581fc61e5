"""The likely range of a real time around a modelled one, and whether that is calibrated."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npu_model.chips import Chip

# The sentence that a report prints for each word of a `caveat`.
CAVEATS = {
    "calibrated": "The model is calibrated on real timings of this chip.",
    "uncalibrated": "The time is uncalibrated: the model was fitted only to other chips of this "
    "family.",
    "what-if": "This is a what-if: the vendor's kernel does not run on this chip, so a port of it "
    "is timed.",
}
_UNTESTED = (
    "The time is uncalibrated: it depends on the scalar unit, whose speed on this chip is assumed. "
    "The range is wide enough to hold the published times of such a kernel."
)
# Each class of estimate has its own pair of constants: `range_low` and `range_high`, and a suffix.
_SHORT, _MEDIUM, _LONG, SCALAR = "_short", "_medium", "", "_scalar"
_SHORT_US, _MEDIUM_US = 10, 200
_SCALAR_BOUND = 0.25  # of the critical path
# The share of left-out rows beyond each end. More of an unseen source's rows lie there.
_TAIL = 0.08
_FEWEST_IN_ALL, _FEWEST_IN_CLASS, _FEWEST_SCALAR = 20, 12, 5


class Modelled(NamedTuple):
    """A modelled time, and the share of its critical path that the scalar unit takes."""

    time_us: float
    scalar_share: float

    def class_on(self, chip: Chip) -> str:
        if f"range_low{SCALAR}" in chip and self.scalar_share >= _SCALAR_BOUND:
            return SCALAR
        return (
            _SHORT if self.time_us < _SHORT_US else _MEDIUM if self.time_us < _MEDIUM_US else _LONG
        )

    def likely_range(self, chip: Chip) -> tuple[float, float]:
        low, high = (chip[f"range_{end}{self.class_on(chip)}"] for end in ("low", "high"))
        return self.time_us * low, self.time_us * high

    def is_untested(self, chip: Chip) -> bool:
        """Whether the scalar unit limits it, on a chip where no such kernel was fitted."""
        fitted = {constant.name for constant in chip.constants if constant.basis == "fitted"}
        return self.class_on(chip) == SCALAR and f"range_low{SCALAR}" not in fitted

    def is_calibrated(self, chip: Chip) -> bool:
        return chip.calibrated and not self.is_untested(chip)

    def caveat(self, chip: Chip, *, what_if: bool) -> str:
        state = "calibrated" if self.is_calibrated(chip) else "uncalibrated"
        return f"what-if, {state}" if what_if else state

    def caveat_text(self, chip: Chip, *, what_if: bool) -> str:
        """The same in whole sentences."""
        texts = CAVEATS | ({"uncalibrated": _UNTESTED} if self.is_untested(chip) else {})
        return " ".join(texts[word] for word in self.caveat(chip, what_if=what_if).split(", "))


def range_factors(
    chip: Chip, estimates: Sequence[Modelled], measured_us: Sequence[float]
) -> dict[str, float]:
    """The range constants that some left-out rows can set. A rare size takes all rows' range."""
    factors = np.array(measured_us) / [each.time_us for each in estimates]
    classes = np.array([each.class_on(chip) for each in estimates])
    found: dict[str, float] = {}
    by_size = factors[classes != SCALAR]
    for name in (_SHORT, _MEDIUM, _LONG, SCALAR):
        own = factors[classes == name]
        enough = len(own) >= _FEWEST_SCALAR if name == SCALAR else len(by_size) >= _FEWEST_IN_ALL
        if name != SCALAR and len(own) < _FEWEST_IN_CLASS:
            own = by_size
        if enough:
            # This method allows for a small sample, whose extremes understate the spread.
            low, high = np.quantile(own, [_TAIL, 1 - _TAIL], method="weibull").tolist()
            found |= {f"range_low{name}": min(low, 1.0), f"range_high{name}": max(high, 1.0)}
    return found
