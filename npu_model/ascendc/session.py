"""Answers the program's messages from its start to its end, and gathers its launches."""

import dataclasses
import re
import struct
from typing import Any

import numpy as np
import numpy.typing as npt

from npu_model.ascendc.arguments import Empty, Request
from npu_model.ascendc.assembly import assemble
from npu_model.ascendc.child import WINDOW, Child, Command, Message, started
from npu_model.ascendc.errors import KernelError, NotModelledError
from npu_model.ascendc.launch import Launch, Observations, Run
from npu_model.ascendc.records import MEMORIES
from npu_model.ascendc.rewriting import KINDS
from npu_model.ascendc.sites import Site, Sites
from npu_model.ascendc.spelling import respelt
from npu_model.ascendc.trace import Trace
from npu_model.chips import Chip
from npu_model.ir.arrays import Ints
from npu_model.ir.tensor import Buffer
from npu_model.isa.types import CUBE_UNIT, DTYPES, FAMILIES
from npu_model.sim.hazards.findings import ERROR, WARNING, Hazard, Location

MAX_ROUND_TRIPS = 100_000
MAX_LAUNCHES = 1000

# An `empty` is an output, unless its parameter is named like this.
_WORKSPACE = re.compile(r"work|scratch|te?mp|^ws$", re.IGNORECASE)


@dataclasses.dataclass
class _Pending:
    """A launch that has begun. The roles of its tensors depend on what the host does later."""

    name: str
    block_dim: int
    site: Site
    trace: Trace
    given: set[Buffer] = dataclasses.field(default_factory=set)
    named: set[Buffer] = dataclasses.field(default_factory=set)
    copied_back: set[Buffer] = dataclasses.field(default_factory=set)
    findings: dict[tuple[int, bool, bytes], int] = dataclasses.field(default_factory=dict)
    approximate: dict[str, None] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    kind: str = ""
    is_inferred: bool = False


def run_program(command: Command, chip: Chip, request: Request, *, auto_sync: bool) -> Run:
    with started(command) as child:
        session = _Session(child, chip, Sites(command.program), request)
        handlers = [getattr(session, f"on_{kind.name.lower()}") for kind in Message]
        for kind, numbers, text in child.messages():
            handlers[kind](numbers, text)
        code = child.exit_code()
        if session.is_launching or (request.kernel >= 0 and not session.launches):
            raise KernelError(f"the program ended, with exit code {code}, before its kernel did")
        return Run(code, [session.finished(each, auto_sync) for each in session.launches])


class _Session:
    """It has a method for each kind of `Message`."""

    def __init__(self, child: Child, chip: Chip, sites: Sites, request: Request) -> None:
        self._child, self._chip, self._sites, self._request = child, chip, sites, request
        self.launches: list[_Pending] = []
        self.is_launching = False
        self._announced: list[tuple[list[int], str]] = []
        self._last_writer: dict[int, tuple[_Pending, Buffer]] = {}
        self._values: Ints = np.zeros(0, np.int64)

    @property
    def _trace(self) -> Trace:
        return self.launches[-1].trace

    def on_site(self, numbers: Ints, _: bytes) -> None:
        self._sites.add(numbers.tolist())

    def on_constant(self, _: Ints, name: bytes) -> None:
        family = FAMILIES.index(self._chip.family)
        value = family if name == b"family" else self._chip[name.decode()]
        self._child.reply(struct.unpack("q", struct.pack("d", value)))

    def on_request(self, *_: object) -> None:
        for number, array in enumerate(self._request.arrays):
            if not isinstance(array, Empty):
                self._child.write_memory(number, 0, array.reshape(-1).view(np.uint8))
        self._child.reply(self._request.numbers)

    def on_bad_argument(self, numbers: Ints, expected: bytes) -> None:
        raise self._request.rejection(numbers[0], expected.decode())

    def on_allocation(self, numbers: Ints, name: bytes) -> None:
        self._announced.append((numbers.tolist(), name.decode()))
        if self.is_launching:
            self._place_allocations()

    def on_launch(self, numbers: Ints, name: bytes) -> None:
        site, blocks = self._sites[numbers[0]], int(numbers[1])
        if len(self.launches) == MAX_LAUNCHES:
            message = f"a run of more than {MAX_LAUNCHES:,} launches is not modelled"
            raise NotModelledError(site.located(message))
        trace = Trace(self._chip, self._sites, blocks)
        self.launches.append(_Pending(name.decode(), blocks, site, trace))
        self.is_launching = True
        self._place_allocations()
        self._child.reply()

    def on_buffer(self, numbers: Ints, name: bytes) -> None:
        self._trace.add_buffer(numbers.tolist(), name.decode())

    def on_form(self, _: Ints, text: bytes) -> None:
        self._trace.add_form(text)

    def on_values(self, numbers: Ints, _: bytes) -> None:
        self._values = numbers

    def on_calls(self, numbers: Ints, _: bytes) -> None:
        self._trace.add_calls(numbers, self._values)

    def on_fetch(self, numbers: Ints, _: bytes) -> None:
        site, owner, memory, start, size = numbers.tolist()
        self._limit_round_trips(site)
        allocation, at = (owner, start) if MEMORIES[memory] == "GM" else (WINDOW, 0)
        self._child.write_memory(allocation, at, self._trace.view(owner, memory)[start:][:size])
        self._child.reply()

    def on_results(self, numbers: Ints, _: bytes) -> None:
        site, core, count = numbers.tolist()
        self._limit_round_trips(site)
        self._child.reply([*self._trace.results(core), *[0] * count][:count])

    def on_finding(self, numbers: Ints, text: bytes) -> None:
        findings, key = self.launches[-1].findings, (int(numbers[0]), bool(numbers[1]), text)
        findings[key] = findings.get(key, 0) + 1

    def on_approximate(self, _: Ints, call: bytes) -> None:
        self.launches[-1].approximate[call.decode()] = None

    def on_raw_read(self, numbers: Ints, _: bytes) -> None:
        self.launches[-1].notes.append(
            f"{self._sites[numbers[0]].line} follows a raw pointer into GM that this launch has "
            "written. A read made so gets the right value, but is neither checked nor timed."
        )

    def on_end(self, numbers: Ints, _: bytes) -> None:
        launch, written = self.launches[-1], []
        launch.kind, launch.is_inferred = KINDS[numbers[0]], bool(numbers[1])
        for number, buffer in launch.trace.allocations.items():
            if buffer in launch.trace.written:
                self._child.write_memory(number, 0, launch.trace.machine.view(buffer))
                self._last_writer[number] = launch, buffer
                written.append(number)
        launch.trace.machine.release()
        self.is_launching = False
        self._child.reply(written)

    def on_copied_back(self, numbers: Ints, _: bytes) -> None:
        if numbers[0] in self._last_writer:
            launch, buffer = self._last_writer[int(numbers[0])]
            launch.copied_back.add(buffer)

    def on_refusal(self, numbers: Ints, text: bytes) -> None:
        message = f"{text.decode(errors='replace')} is not modelled"
        raise NotModelledError(self._sites[numbers[0]].located(message))

    def on_failure(self, numbers: Ints, text: bytes) -> None:
        raise KernelError(self._sites[numbers[0]].located(text.decode(errors="replace")))

    def _limit_round_trips(self, site: int) -> None:
        if len(self._trace.batches) > MAX_ROUND_TRIPS:
            message = (
                f"a launch that waits for its own results more than {MAX_ROUND_TRIPS:,} times, "
                "which may be an endless loop, is not modelled"
            )
            raise NotModelledError(self._sites[site].located(message))

    def _place_allocations(self) -> None:
        launch, names = self.launches[-1], self._request.names
        filled: list[tuple[int, Buffer]] = []
        for (number, size, is_written, fill), name in self._announced:
            name = names.get(number, name)
            taken = {buffer.name for buffer in launch.trace.allocations.values()}
            unique = name if name and name not in taken else f"{name or 'GM'} {len(taken)}"
            buffer = launch.trace.add_allocation(number, size, unique)
            if name:
                launch.named.add(buffer)
            if is_written:
                launch.given.add(buffer)
            # The machine's own memory starts as all ones.
            if is_written or not fill:
                filled.append((number, buffer))
        # Once all have their place, the memory has its final size.
        for number, buffer in filled:
            self._child.read_memory(number, launch.trace.machine.view(buffer))
        self._announced.clear()

    def finished(self, launch: _Pending, auto_sync: bool) -> Launch:
        trace = launch.trace
        used = {o.buffer for t in trace.templates for c in t.calls for o in c.op.operands}
        settled = {
            buffer: self._settled(launch, number, buffer)
            for number, buffer in trace.allocations.items()
            if buffer in used or buffer in launch.named
        }
        line = launch.site._replace(frames=launch.site.frames[:1]).line
        program, polls = assemble(trace, launch.name, line, settled)
        notes = [*launch.notes, *(poll.note for poll in polls)]
        if launch.is_inferred and launch.kind != "vector" and not self._chip.unified:
            notes.append(
                "The source does not say which cores the kernel runs on, so that was inferred; "
                "KERNEL_TASK_TYPE_DEFAULT says it."
            )
        if any(form.method == "read_element" for form in trace.forms):
            notes.append(
                "The kernel reads values, so its hazards and its time hold for these inputs only. "
                "Its own scalar arithmetic is not timed."
            )
        unexecuted = [
            Hazard(
                "out-of-bounds", ERROR, reason, "keep it within its buffers", (Location.of_op(op),)
            )
            for op, reason in trace.machine.faults.items()
        ]
        stale = (respelt(hazard, trace.names) for poll in polls for hazard in poll.hazards())
        hazards = [*self._hazards(launch), *stale]
        seen = Observations(hazards, unexecuted, trace.names, notes, auto_sync)
        outputs, approximate = self._outputs(trace), tuple(launch.approximate)
        return Launch(
            launch.name, launch.block_dim, launch.kind, outputs, program, approximate, seen
        )

    def _settled(self, launch: _Pending, number: int, buffer: Buffer) -> Buffer:
        """An allocation with its role, and with the shape and type that Python gave it."""
        role, shape, dtype = "workspace", buffer.shape, buffer.dtype
        is_argument = number in self._request.names
        if buffer in launch.given:
            role = "input_output" if buffer in launch.trace.written else "input"
        elif buffer in launch.copied_back or (is_argument and not _WORKSPACE.search(buffer.name)):
            role = "output"
        if is_argument and (array := self._request.arrays[number]).dtype in DTYPES:
            shape, dtype = array.shape, array.dtype
        l2 = "bypass" if buffer in launch.trace.bypassed else "cold"
        return dataclasses.replace(buffer, role=role, shape=shape, dtype=dtype, l2=l2)

    def _outputs(self, trace: Trace) -> dict[str, npt.NDArray[Any]]:
        outputs = {}
        for name, number in self._request.allocations.items():
            array, buffer = self._request.arrays[number], trace.allocations[number]
            if isinstance(array, Empty) or buffer in trace.written:
                contents = np.empty(buffer.size_bytes, np.uint8)
                self._child.read_memory(number, contents)
                outputs[name] = contents.view(array.dtype).reshape(array.shape)
        return outputs

    def _hazards(self, launch: _Pending) -> list[Hazard]:
        def at(site: Site) -> tuple[Location]:
            return (Location(site.call, site.line, site.function, "S"),)

        found = []
        for (site, is_error, text), count in launch.findings.items():
            kind, fix, message = text.decode(errors="replace").split("\0")
            severity = ERROR if is_error else WARNING
            found.append(Hazard(kind, severity, message, fix, at(self._sites[site]), None, count))
        if launch.kind in ("vector", "cube"):
            for place, unit in sorted(launch.trace.dropped):
                lacking = "vector" if unit == CUBE_UNIT else "cube"
                message = f"it does nothing, as the launch has no {lacking} cores"
                fix = "say which cores the kernel needs, as with __mix__(1, 2)"
                found.append(Hazard("unsupported", ERROR, message, fix, at(place)))
        return found
