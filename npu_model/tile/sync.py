"""Flags and barriers, within a core and across cores."""

from npu_model.arguments import one_of, whole_number
from npu_model.ir.tree import Signal
from npu_model.isa import sync
from npu_model.isa.instruction import Instruction
from npu_model.isa.sync import SECOND_VECTOR_CORE
from npu_model.isa.types import CUBE_UNIT, PIPES, VECTOR_UNITS
from npu_model.tile.recorder import Recorder

_MODES = (0, 1, 2, 4)


class SyncCalls(Recorder):
    def set_flag(self, source: str, target: str, event_id: int = 0) -> None:
        """Sets a flag once all earlier work of pipe `source` is complete. Nothing is blocked."""
        self._user_flag(sync.SET_FLAG, source, target, event_id)

    def wait_flag(self, source: str, target: str, event_id: int = 0) -> None:
        """Blocks pipe `target` until the flag is set, then clears it."""
        self._user_flag(sync.WAIT_FLAG, source, target, event_id)

    def flag(self, source: str, target: str, event_id: int = 0) -> None:
        """A set and its wait: later work of `target` follows all earlier work of `source`."""
        self.set_flag(source, target, event_id)
        self.wait_flag(source, target, event_id)

    def pipe_barrier(self, pipe: str) -> None:
        """Makes a pipe finish its earlier work before it starts more. "ALL" drains every pipe."""
        self._barrier(one_of("pipe", pipe, (*PIPES[1:], "ALL")))

    def cross_core_set_flag(self, flag_id: int, *, mode: int, pipe: str) -> None:
        """Signals other cores once `pipe` has finished its earlier work.

        Args:
            flag_id: 0 to 15. In mode 4 a cube core adds 16 to mean its second vector core.
            mode: 0 for all cores of this kind; 1 for the two vector cores of a group; 2 between
                a cube core and both its vector cores; 4 between it and one of them.
            pipe: Any pipe; "S" in mode 4 only.
        """
        one_of("pipe", pipe, PIPES if mode == 4 else PIPES[1:])
        self._record(sync.CROSS_CORE_SET_FLAG, pipe=pipe, signal=self._cross_core(flag_id, mode))

    def cross_core_wait_flag(
        self, flag_id: int, *, mode: int, pipe: str = "S", cores: int | None = None
    ) -> None:
        """Waits until every core that takes part has signalled.

        Args:
            flag_id: As in `cross_core_set_flag`.
            mode: That of the set. Give it on A2 too, where AscendC's wait ignores its mode.
            pipe: What is blocked on the 950. On A2 the whole core always stops issuing.
            cores: In mode 0, how many cores of this kind were launched; by default all.
        """
        self._wait_for_cores(self._cross_core(flag_id, mode), one_of("pipe", pipe, PIPES), cores)

    def sync_all(self, cores: int, flag_id: int = 14, *, mixed: bool = False) -> None:
        """Holds this core until the first `cores` have finished their earlier work and called it.

        On split chips that is a mode 0 flag. The 310P has none, and polls GM instead. Meetings
        of different numbers of cores need different ids; the vendor keeps 11 to 14 for them.

        With `mixed`, AscendC's `isAIVOnly=false`, `cores` cube cores and both vector cores of
        each meet, and all must call it. It takes the three ids below `flag_id`.
        """
        signal = self._cross_core(flag_id, 0)
        with self._within(listed=False, timed=False):
            self._barrier("ALL")
        if mixed:
            self._sync_mixed(cores, whole_number("flag_id", flag_id, least=3))
            return
        if self.chip.unified:
            signal = signal._replace(kind="polled")
        self._record(sync.CROSS_CORE_SET_FLAG, pipe="MTE3", signal=signal)
        self._wait_for_cores(signal, "S", cores)

    def post_message(self, partner: int, *, pipe: str) -> None:
        """Tells the other side that a message in GM is ready, once `pipe` has finished its work.

        Messages pass between a cube core and its vector core `partner`, 0 or 1. The receiver
        polls for them, so they need no cross-core mode and take no flag id.
        """
        one_of("pipe", pipe, PIPES[1:])
        self._record(sync.CROSS_CORE_SET_FLAG, pipe=pipe, signal=self._message(partner))

    def await_message(self, partner: int) -> None:
        """Stops this core until the other side's next `post_message`."""
        self._record(sync.CROSS_CORE_WAIT_FLAG, pipe="S", signal=self._message(partner))

    def _sync_mixed(self, cores: int, flag_id: int) -> None:
        """Each cube core waits for its vector cores, meets the others, and signals back."""
        among_cubes, arrived, released = range(flag_id - 3, flag_id)
        if self._context.unit != CUBE_UNIT:
            self.cross_core_set_flag(arrived, mode=2, pipe="MTE3")
            self.cross_core_wait_flag(released, mode=2)
            return
        self.cross_core_wait_flag(arrived, mode=2)
        self.cross_core_set_flag(among_cubes, mode=0, pipe="FIX")
        self.cross_core_wait_flag(among_cubes, mode=0, cores=cores)
        self.cross_core_set_flag(released, mode=2, pipe="FIX")

    def _user_flag(self, half: Instruction, source: str, target: str, event_id: int) -> None:
        if one_of("source", source, PIPES) == one_of("target", target, PIPES):
            raise ValueError(
                f"a flag joins two pipes; got {source} twice: use pipe_barrier({source!r})"
            )
        signal = Signal("flag", whole_number("event_id", event_id, least=0), source, target)
        self._signal(half, signal, fields={"event_id": event_id})

    def _cross_core(self, flag_id: int, mode: int) -> Signal:
        if (unit := self._context.unit) is None:
            raise ValueError("cross-core flags belong inside cube_core() or vector_core()")
        one_of("mode", mode, _MODES)
        if mode == 1 and unit == CUBE_UNIT and not self.chip.unified:
            raise ValueError("mode 1 joins two vector cores; a cube core uses mode 0, 2 or 4")
        most = SECOND_VECTOR_CORE * (2 if mode == 4 and unit == CUBE_UNIT else 1) - 1
        return Signal("cross", whole_number("flag_id", flag_id, least=0, most=most), mode=mode)

    def _wait_for_cores(self, signal: Signal, pipe: str, cores: int | None) -> None:
        on_cube, attributes = self._context.unit == CUBE_UNIT and signal.kind == "cross", {}
        if signal.mode == 0:
            most = self.chip.cube_cores if on_cube else self.chip.vector_cores
            count = most if cores is None else whole_number("cores", cores, least=1, most=most)
            attributes["cores"] = count
        self._record(sync.CROSS_CORE_WAIT_FLAG, pipe=pipe, signal=signal, attributes=attributes)

    def _message(self, partner: int) -> Signal:
        """A message travels as a mode 4 flag does, under its partner's number."""
        unit = self._context.unit
        vector_unit = VECTOR_UNITS[whole_number("partner", partner, least=0, most=1)]
        if self.chip.unified or unit not in (CUBE_UNIT, vector_unit):
            raise ValueError(
                "a message passes between cube_core() and the vector_core() that partner names, "
                "on a chip that has both"
            )
        offset = SECOND_VECTOR_CORE * partner if unit == CUBE_UNIT else 0
        return Signal("polled", partner + offset, mode=4)
