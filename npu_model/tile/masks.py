"""Which lanes of each repeat a vector call works on: its own mask, or one set before it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from npu_model.arguments import whole_number
from npu_model.ir.index import Index, Int, checked_size
from npu_model.ir.tree import ELEMENTS, Call, Node
from npu_model.isa import masks
from npu_model.isa.instruction import Instruction
from npu_model.tile.recorder import Recorder

# A count of leading lanes, or AscendC's two 64-bit words with a bit for each lane. None stands
# for the mask that `set_vector_mask` gave, as `isSetMask = false` does in AscendC.
Mask = Int | Sequence[int] | None

_REGISTER_BITS = 128
_ALL_LANES = (2**64 - 1, 2**64 - 1)
_AN_INDEX = "index"  # in a core's state, for a mask that depends on a loop


class Lanes(NamedTuple):
    span: Int  # up to the last one in use
    bits: int | None = None  # where some before that are left out


class Extent(NamedTuple):
    """What a call covers: its operands' repeats and lanes, and `_record`'s `mask` and `count`."""

    repeats: Int
    lanes: Int
    bits: int | None = None
    # Where a count of elements takes the place of the repeats.
    count: Int | None = None  # type: ignore[assignment]


def lanes_of(mask: Int | Sequence[int]) -> Lanes:
    if not isinstance(mask, Sequence):
        return Lanes(checked_size("the mask", mask))
    if len(mask) not in (1, 2):
        raise ValueError(f"a bit mask must be two 64-bit words, the low one first; got {mask!r}")
    words = (whole_number("each word of a bit mask", w, least=0, most=2**64 - 1) for w in mask)
    return _lanes_of_bits(sum(word << 64 * place for place, word in enumerate(words)))


def _lanes_of_bits(bits: int) -> Lanes:
    return Lanes(bits.bit_length(), bits if bits & (bits + 1) else None)


def _count_of(mask: Int | Sequence[int]) -> Int:
    """In counter mode the low word is a count."""
    if isinstance(mask, Sequence) and any(mask[1:]):
        raise ValueError(f"in counter mode the mask is a count of elements; got {mask!r}")
    return checked_size("the mask", mask[0] if isinstance(mask, Sequence) else mask)


class MaskCalls(Recorder):
    def set_vector_mask(self, mask: Int | Sequence[int]) -> None:
        """Sets the mask for the vector calls that pass None in place of their own.

        It is a count of leading lanes, or a bit for each lane as `[low word, high word]`. In
        counter mode it is the count of elements. A call with a mask of its own replaces it.
        """
        self._set_mode(masks.SET_VECTOR_MASK, self._as_state(mask), None)

    def reset_mask(self) -> None:
        """Turns every lane on again."""
        self._set_mode(masks.RESET_MASK, None, None)

    def set_mask_count(self) -> None:
        """Starts counter mode: a mask is now a call's whole count, and `repeats` has no effect.

        A call in the count form ends it, as `set_mask_norm` does.
        """
        self._set_mode(masks.SET_MASK_COUNT, True, False)

    def set_mask_norm(self) -> None:
        """Ends counter mode: a mask selects among the lanes of each repeat again."""
        self._set_mode(masks.SET_MASK_NORM, False, False)

    @property
    def _in_counter_mode(self) -> bool:
        return self._mode(masks.COUNTER_MODE, False)

    def _extent(self, instruction: Instruction, mask: Mask, repeats: Int, full: int) -> Extent:
        """For a call with a mask and repeats. `full` is the number of lanes in a whole repeat."""
        repeats, own = checked_size("repeats", repeats), mask is not None
        if mask is None:
            mask = self._outer_mask(instruction)
        elif self._mode(masks.VECTOR_MASK, None) is not None:
            self._keep_mask(mask)
        if self._in_counter_mode:
            return Extent(0, full, count=_count_of(mask))
        lanes, bits = lanes_of(mask)
        if not own and isinstance(lanes, int) and full < lanes <= _REGISTER_BITS:
            # A call on a wider type reads only the register's first bits.
            lanes, bits = _lanes_of_bits((bits or -1) & ((1 << full) - 1))
        return Extent(repeats, lanes, bits)

    def _counted(self, count: Int, full: int) -> Extent:
        """For a call in the count form, which leaves the mask and its mode at their defaults."""
        if self._in_counter_mode or self._mode(masks.VECTOR_MASK, None) is not None:
            with self._within(listed=False, timed=False):
                self.set_mask_norm()
                self.reset_mask()
        return Extent(0, full, count=count)

    @functools.cached_property
    def _index_masks(self) -> dict[int | None, tuple[Index, list[Node]]]:
        """For each unit: its last mask that was an index, and the body in which that was set."""
        return {}

    def _as_state(self, mask: Int | Sequence[int]) -> int | tuple[int, ...] | str:
        lanes = lanes_of(mask).span
        if isinstance(lanes, Index):
            self._index_masks[self._context.unit] = lanes, self._nodes
            return _AN_INDEX
        return tuple(map(int, mask)) if isinstance(mask, Sequence) else lanes

    def _keep_mask(self, mask: Int | Sequence[int]) -> None:
        self._set_state((masks.VECTOR_MASK, self._context.unit), self._as_state(mask), None)

    def _outer_mask(self, instruction: Instruction) -> Int | Sequence[int]:
        mask: int | tuple[int, ...] | str | None = self._mode(masks.VECTOR_MASK, None)
        if isinstance(mask, str):
            index, body = self._index_masks[self._context.unit]
            if any(body is nodes for nodes in self._open):
                return index
        elif mask is not None:
            return mask
        elif self._mask_is_reset():
            self._keep_mask(_ALL_LANES)
            return _ALL_LANES
        raise ValueError(
            f"{instruction.name} got None for its mask, and the mask in force is not known here; "
            "call set_vector_mask before it, in the same loop if the mask depends on an index"
        )

    def _mask_is_reset(self) -> bool:
        """Whether the last call that bears on the mask turned all lanes on.

        Calls' own masks are not followed as a state, which would unroll every loop once.
        """
        for node in reversed(self._nodes):
            if not isinstance(node, Call):
                return False
            op = node.op
            if op.unit == self._context.unit and op.instruction is masks.RESET_MASK:
                return True
            if op.unit == self._context.unit and op.pipe == "V" and op.operands:
                return ELEMENTS in op.fields
        return not self._open
