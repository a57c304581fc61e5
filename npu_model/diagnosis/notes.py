"""What a report says beside its verdict: hints at a cause, and doubts."""

from collections.abc import Iterator, Sequence

import numpy as np

from npu_model.compare.metrics import float_info
from npu_model.diagnosis.causes import FIT_LIMIT, Matches
from npu_model.diagnosis.exhibit import Exhibit


def on_a_named_fault(outputs: Sequence[Exhibit]) -> Iterator[str]:
    values = (e.values[e.strict.judged] for e in outputs)
    if not any(x[np.isfinite(x)].any() for x in values):
        yield "The outputs hold only NaN or 0, as if never written: the fault may be another."


def on_an_unknown_fault(wrong: Sequence[Exhibit], matches: Matches) -> Iterator[str]:
    for exhibit in wrong:
        if factor := _factor_text(exhibit):
            yield f"All of {exhibit.name} is the reference's times {factor}."
        elif exhibit.name in matches.of_one:
            name = matches.of_one[exhibit.name][0].name
            description = exhibit.runs.kernel.faults[name].description
            yield f"Taken alone, {exhibit.name} fits {name}: {description}."


def on_overflow(exhibits: Sequence[Exhibit]) -> Iterator[str]:
    for e in exhibits:
        truth = e.runs.of("truth")[e.name]
        if lost := int((e.judged & ~np.isfinite(e.reference) & np.isfinite(truth)).sum()):
            yield f"The reference itself overflows in {lost:,} values of {e.name}."


def on_resolution(exhibits: Sequence[Exhibit]) -> Iterator[str]:
    for e in exhibits:
        if e.resolution and e.differing:
            yield (
                f"{e.name} is known only to within {e.resolution:g}, as when printed in decimal. "
                "That shows in its bits and its nrmse, and is left out of its score."
            )


def _factor_text(exhibit: Exhibit) -> str | None:
    """The factor without which the array would be right, if there is one."""
    yardstick = exhibit.fair
    seen, own = (x[yardstick.numbers] for x in (exhibit.values, yardstick.reference))
    factor = float(seen @ own / (own @ own))
    # Most wrong arrays fail this, which is quicker to see than their scores.
    if not (factor and np.linalg.norm(seen - factor * own) < np.linalg.norm(seen - own) / 2):
        return None
    if yardstick.marks(exhibit.values / factor).scores.max() > FIT_LIMIT:
        return None
    if abs(factor - 1) < 1e-3:
        return f"1 {'+' if factor > 1 else '-'} {abs(factor - 1):.2g}"
    return f"{factor:.{min(float_info(exhibit.dtype).precision + 1, 6)}g}"
