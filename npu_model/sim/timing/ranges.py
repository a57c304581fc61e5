"""How far a real time is likely to lie from a modelled one."""

from collections.abc import Sequence

import numpy as np

from npu_model.chips import Chip

# Assumed: what a launch costs is this many times less certain than the rest, in logs.
_LAUNCH_UNCERTAINTY = 3


def likely_range(chip: Chip, time_us: float, launch_us: float) -> tuple[float, float]:
    uncertainty = _uncertainty(launch_us / time_us if time_us else 0)
    return time_us * chip["range_low"] ** uncertainty, time_us * chip["range_high"] ** uncertainty


def range_factors(ratios: Sequence[float], launch_shares: Sequence[float]) -> dict[str, float]:
    """The constants with which `likely_range` holds 80% of some rows, and the modelled time.

    Args:
        ratios: Predicted over measured, for rows that the fit has not seen.
        launch_shares: The launch's share of each prediction.
    """
    factors = [
        ratio ** (-1 / _uncertainty(share))
        for ratio, share in zip(ratios, launch_shares, strict=True)
    ]
    low, high = np.quantile(factors, [0.1, 0.9]).tolist()
    return {"range_low": min(low, 1.0), "range_high": max(high, 1.0)}


def _uncertainty(launch_share: float) -> float:
    return 1 + (_LAUNCH_UNCERTAINTY - 1) * launch_share
