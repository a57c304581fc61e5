"""Finds an fp32 dump that is the reference's result times one factor.

Another order of sums errs by as much as a factor of a few ulps does, but differently in each row.
A dump that repeats the reference's own error in every row has the reference's order, so other
orders do not excuse it.
"""

from collections.abc import Iterable

import numpy as np

from npu_model.compare.metrics import float_info, ulp
from npu_model.diagnosis.yardstick import Yardstick
from npu_model.guide import Values

# Fewer rows than this could share a factor by chance.
_LEAST_ROWS = 8
# An Exp and a Div that are each an ulp off could make a factor this near to 1.
_LEAST_ULPS = 2
# Two sizes or scatters count as different if one is this many times the other.
_MARGIN = 3


def is_beyond_order(values: Values, yardstick: Yardstick, others: Iterable[Values]) -> bool:
    """Whether `values` have a common factor that no correct order of sums would give them.

    Args:
        values: The dump.
        yardstick: The reference's.
        others: What other correct implementations give. Some inputs bias a sum the same way in
            every row, as when one large term swallows the small ones; these then show it.
    """
    if yardstick.dtype != np.float32:
        return False
    own, info = yardstick.reference, float_info(yardstick.dtype)
    normal = yardstick.numbers & (abs(own) >= float(info.tiny)) & (abs(own) < float(info.max))
    gains = _row_gains(values, own, normal)
    if len(gains) < _LEAST_ROWS or not _LEAST_ULPS * float(info.eps) < abs(gains.mean()) < 1:
        return False
    gain, scatter = gains.mean(), gains.std()
    seen = values[normal]
    if (abs(seen - (1 + gain) * own[normal]) > ulp(seen, yardstick.dtype)).any():
        return False
    # Where the reference errs alike in all rows, so would any other order.
    if not _row_gains(yardstick.truth, own, normal).std() > _MARGIN * scatter:
        return False
    return not any(_is_like(_row_gains(x, own, normal), gains) for x in others)


def _is_like(theirs: Values, gains: Values) -> bool:
    """Whether another implementation's bias is about as large as the dump's, and as steady."""
    bias, gain = abs(theirs.mean()), abs(gains.mean())
    unsteadiness = max(gains.std() / gain, 0.1)
    return not (_MARGIN * bias < gain or theirs.std() > _MARGIN * unsteadiness * bias)


def _row_gains(values: Values, own: Values, usable: Values) -> Values:
    """Each row's mean ratio to the reference, less 1."""
    counts = usable.sum(axis=2)
    sums = np.divide(values, own, out=np.zeros_like(own), where=usable).sum(axis=2)
    gains: Values = sums[counts > 0] / counts[counts > 0] - 1
    return gains
