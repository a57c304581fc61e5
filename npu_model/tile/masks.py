"""Which lanes of each repeat a vector call works on."""

from collections.abc import Sequence
from typing import NamedTuple

from npu_model.arguments import whole_number
from npu_model.ir.index import Int, checked_size

# A count of leading lanes, or AscendC's two 64-bit words with a bit for each lane.
Mask = Int | Sequence[int]


class Lanes(NamedTuple):
    count: Int  # up to the last one in use
    bits: int | None = None  # where some before that are left out


def lanes_of(mask: Mask) -> Lanes:
    if not isinstance(mask, Sequence):
        return Lanes(checked_size("the mask", mask))
    if len(mask) not in (1, 2):
        raise ValueError(f"a bit mask must be two 64-bit words, the low one first; got {mask!r}")
    words = (whole_number("each word of a bit mask", w, least=0, most=2**64 - 1) for w in mask)
    bits = sum(word << 64 * place for place, word in enumerate(words))
    return Lanes(bits.bit_length(), bits if bits & (bits + 1) else None)
