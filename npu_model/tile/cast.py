"""Cast, and the scale with which it turns int32 into float16."""

from typing import Unpack

from npu_model.arguments import one_of
from npu_model.ir.tensor import Tensor, broadcast
from npu_model.isa import cast
from npu_model.isa.instruction import Instruction
from npu_model.isa.types import FLOAT16, FLOAT32, INT32
from npu_model.tile.lanewise import LanewiseCalls, Layout, Repeats
from npu_model.tile.masks import Mask
from npu_model.tile.recorder import Number, element_bytes

_DEQ_SCALE = "the scale for a cast from int32 to float16 (set_deq_scale)"
_EVEN_LANES = int("01" * 64, 2)


class CastCalls(LanewiseCalls):
    def cast(
        self,
        dst: Tensor,
        a: Tensor,
        count: Mask,
        *,
        round_mode: str | None = None,
        int4: bool = False,
        **form: Unpack[Repeats],
    ) -> None:
        """Converts `a` to the type of `dst`. Integers saturate. The wider type sizes a repeat.

        Args:
            dst: The result. From float32 to float32, it is `a` rounded to a whole number.
            a: The source. From int32 to float16, it is multiplied by `set_deq_scale`'s value.
            count: As in `add`.
            round_mode: AscendC's RoundMode: "none" and "rint" go to nearest even, "round" to
                nearest with ties away from zero; or "floor", "ceil", "trunc" or "odd". By
                default, whichever of the first two the chip has for these types.
            int4: Whether the 8-bit tensor holds two int4 values in each byte, low half first.
            form: As in `add`.
        """
        element_bytes(cast.CAST, dst, a)
        if round_mode is not None:
            one_of("round_mode", round_mode, cast.ROUND_MODES)
        elif dst.dtype == a.dtype == FLOAT32:
            raise TypeError("cast from float32 to float32 drops the fraction; give a round_mode")
        if one_of("int4", int4, (False, True)):
            self._cast_int4(dst, a, count, form, round_mode)
        elif (dst.dtype, a.dtype) == (FLOAT16, INT32):
            scale, row = self._deq_scale(), cast.CAST_WITH_SCALE
            layout = Layout((dst, a), form, self._extent_of(row, (dst, a), count, form))
            accesses = [*layout.accesses, broadcast(scale, *layout.extent[:2])]
            self._record_lanes(row, accesses, layout)
        else:
            mode = round_mode or self._nearest(cast.CAST, f"{dst.dtype}/{a.dtype}")
            self._vector(cast.CAST, (dst, a), count, form, attributes={"round_mode": mode})

    def set_deq_scale(self, scale: Number) -> None:
        """Sets the float16 factor of this core's later casts from int32 to float16."""
        source = self._in_register(scale, FLOAT16)
        register = self._special_register(_DEQ_SCALE, FLOAT16, FLOAT16.itemsize)
        self._record(cast.SET_DEQ_SCALE, broadcast(register), broadcast(source))

    def _deq_scale(self) -> Tensor:
        return self._special_register(_DEQ_SCALE, FLOAT16)

    def _nearest(self, instruction: Instruction, types: str) -> str:
        options = instruction.options_by_type.get((self.chip.family, types), {})
        return "none" if "none" in options.get("round_mode", ()) else "rint"

    def _cast_int4(
        self, dst: Tensor, a: Tensor, count: Mask, form: Repeats, round_mode: str | None
    ) -> None:
        packs = dst.dtype.itemsize == 1
        row, wide = (cast.CAST_TO_INT4, a) if packs else (cast.CAST_FROM_INT4, dst)
        extent = self._extent_of(row, (dst, a), count, form)
        if extent.bits and (extent.bits ^ extent.bits >> 1) & _EVEN_LANES:
            raise ValueError(f"an int4 mask must treat both halves of a byte alike; got {count!r}")
        layout = Layout((dst, a), form, extent, (2, 1) if packs else (1, 2))
        self._record_lanes(
            row,
            layout.accesses,
            layout,
            attributes={"round_mode": round_mode or self._nearest(row, wide.dtype.name)},
            fields={"count of int4 values": extent.lanes if extent.count is None else extent.count},
        )
