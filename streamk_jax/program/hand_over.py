"""How a cube core passes whole tiles to its two vector cores through GM, and faults in that."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from types import MappingProxyType

from npu_model.arguments import ceil_div
from npu_model.ir.index import Int
from npu_model.isa.sync import SECOND_VECTOR_CORE
from npu_model.isa.types import DType
from npu_model.tile import Builder, Tensor
from streamk_jax.program.epilogue import Rows
from streamk_jax.tiling.tiles import Tiling

HAND_OVERS: Mapping[str, str] = MappingProxyType(
    {
        "fused": "tile by tile: mode 2 flags to both vector cores, and back once they have read",
        "mode-4": "the same with a flag for each vector core; the 950 only",
        "mode-1": "as fused, but the two vector cores also meet before they signal back",
        "kfc": "each vector core asks for its tiles by messages, and finishes them alone",
        "mode-0": "all at once, after every core has finished its products",
        "unfused": "the same as two launches: a matmul, then an activation",
    }
)
AT_THE_END = ("mode-0", "unfused")

PROGRAM_FAULTS: Mapping[str, str] = MappingProxyType(
    {
        "no_signal_back": "a staging buffer is reused without waiting for its readers",
        "unequal_counts": "the vector cores wait for one tile more than the cube core signals",
        "idle_skips_wait": "a vector core with no rows in a tile skips its wait",
        "tail_offset": "the second vector core starts at half of base_m, whatever the tile's rows",
    }
)


Finish = Callable[[Rows, int, int], None]
"""Finishes rows of a staged tile, given the first one's number and how many there are."""

PARTNERS = (0, 1)
_STAGING = (0, 1)
_FULL, _FREE, _MEET = range(3)
_MESSAGE_FLOATS = 32


class HandOver:
    """Two staging buffers for each cube core. Flags say when one is full, and when it is free."""

    def __init__(
        self, b: Builder, tiling: Tiling, dtype: DType, form: str, faults: Collection[str]
    ) -> None:
        self.b, self._tiling, self._faults = b, tiling, faults
        self._mode, self._meets = 4 if form == "mode-4" else 2, form == "mode-1"
        shape = (tiling.cores, len(_STAGING), tiling.base_m, tiling.base_n)
        self._staging: Tensor = b.workspace("staging", shape, dtype)
        self._turns = b.ring(_STAGING)

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Around all of a core's tiles: both buffers start free, and are free again at the end."""
        for _ in _STAGING:
            for partner in PARTNERS:
                with self.b.own_vector_core(partner):
                    self._signal_back()
        yield
        for _ in _STAGING:
            self._await_free()
        for partner in PARTNERS if "unequal_counts" in self._faults else ():
            with self.b.own_vector_core(partner):
                self.b.cross_core_wait_flag(_FULL, mode=self._mode, pipe="MTE2")

    @contextlib.contextmanager
    def tile(
        self, core: Int, rows: int, finish: Finish
    ) -> Iterator[tuple[Rows, Callable[[], None]]]:
        """Yields where to write a tile, and what to call before the first write."""
        staged = self._buffer(core, self._turns.next())
        yield staged, self._await_free
        signal_vector_cores(self.b, _FULL, self._mode)
        half = ceil_div(rows, 2)
        shares = [(0, half), (half, rows - half)]
        if "tail_offset" in self._faults:
            shares = [(0, rows // 2), (self._tiling.base_m // 2, rows // 2)]
        for partner, (first, count) in zip(PARTNERS, shares, strict=True):
            with self.b.own_vector_core(partner):
                if count or "idle_skips_wait" not in self._faults:
                    self.b.cross_core_wait_flag(_FULL, mode=self._mode, pipe="MTE2")
                finish(staged, first, count)
                if self._meets:
                    self.b.cross_core_set_flag(_MEET, mode=1, pipe="MTE2")
                    self.b.cross_core_wait_flag(_MEET, mode=1, pipe="MTE2")
                self._signal_back()

    def _buffer(self, core: Int, turn: int) -> Rows:
        size = self._tiling.base_m * self._tiling.base_n
        return Rows(self._staging[(core * len(_STAGING) + turn) * size], self._tiling.base_n)

    def _signal_back(self) -> None:
        if "no_signal_back" not in self._faults:
            self.b.cross_core_set_flag(_FREE, mode=self._mode, pipe="MTE2")

    def _await_free(self) -> None:
        for flag in _ids(_FREE, self._mode) if "no_signal_back" not in self._faults else ():
            self.b.cross_core_wait_flag(flag, mode=self._mode, pipe="FIX")


class Messages(HandOver):
    """KFC: the vector cores take turns to ask for a tile, then for its result, and wait for it."""

    def __init__(self, b: Builder, tiling: Tiling, dtype: DType) -> None:
        super().__init__(b, tiling, dtype, "kfc", ())
        self._message = b.buffer("message", _MESSAGE_FLOATS, "float32")
        shape = (tiling.cores, len(PARTNERS), 2, _MESSAGE_FLOATS)
        self._mailboxes = b.workspace("mailboxes", shape, "float32")

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        yield

    @contextlib.contextmanager
    def tile(
        self, core: Int, rows: int, finish: Finish
    ) -> Iterator[tuple[Rows, Callable[[], None]]]:
        b, partner = self.b, self._turns.next()
        staged = self._buffer(core, partner)
        with b.own_vector_core(partner):
            for request in range(2):  # "iterate", then "get C"
                at = ((core * len(PARTNERS) + partner) * 2 + request) * _MESSAGE_FLOATS
                b.data_copy(self._mailboxes[at], self._message, _MESSAGE_FLOATS)
                b.post_message(partner, pipe="MTE3")
        b.await_message(partner)
        yield staged, lambda: b.await_message(partner)
        b.post_message(partner, pipe="FIX")
        with b.own_vector_core(partner):
            b.await_message(partner)
            finish(staged, 0, rows)


def signal_vector_cores(b: Builder, flag: int, mode: int) -> None:
    """From a cube core, once its results so far have left."""
    for each in _ids(flag, mode):
        b.cross_core_set_flag(each, mode=mode, pipe="FIX")


def _ids(flag: int, mode: int) -> tuple[int, ...]:
    """What a cube core calls a flag that it shares with both of its vector cores."""
    return (flag, flag + SECOND_VECTOR_CORE) if mode == 4 else (flag,)
