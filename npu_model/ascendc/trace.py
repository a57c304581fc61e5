"""`Trace`: one launch while it runs. It takes the program's calls and has them executed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npu_model.ascendc.errors import KernelError, NotModelledError
from npu_model.ascendc.records import MEMORIES, Form, TensorArgument, read_form
from npu_model.ascendc.sites import Site, Sites
from npu_model.ascendc.spelling import in_ascendc
from npu_model.ascendc.templates import (
    MAX_SCALARS_AT_ONCE,
    SCALARS,
    Conversion,
    Template,
    TemplateBuilder,
)
from npu_model.chips import Chip
from npu_model.ir.arrays import Ints
from npu_model.ir.tensor import Buffer
from npu_model.ir.tree import Op
from npu_model.isa import scalar
from npu_model.isa.types import REGISTER_BYTES, REGISTERS, UNITS, unsigned
from npu_model.progress import track
from npu_model.sim.execute.stepping import REGISTER_FILE_BYTES, Bytes, Machine, Rows
from npu_model.tile.recorder import States

_CORE_BITS = 16  # a call comes as its form's number above its core's
_CALLS_AT_ONCE = MAX_SCALARS_AT_ONCE // 2  # no call has more than two scalars
_REGISTER_FILE = Buffer("", REGISTERS, 0)
_ON_CHIP = [Buffer("", memory, 0) for memory in MEMORIES]
_SOURCES = ("a", "b", "src", "offsets", "sel_mask", "pattern", "element")
_BYTE = np.dtype(np.uint8)


class Batch(NamedTuple):
    """Calls in the order in which they were made.

    Attributes:
        template: Each call's index into `Trace.templates`.
        group: Its group of cores.
        start: Where its values start.
        values: Offsets in elements, and scalars as their registers hold them.
        scalars: The places of those among the values.
    """

    template: Ints
    group: Ints
    start: Ints
    values: Ints
    scalars: Ints


class Trace:
    """The calls so far, and the memories that they have left.

    Attributes:
        allocations: GM, by the program's numbers. Their roles are settled only after the run.
        written: The buffers that some call writes.
        bypassed: Those that are read past L2.
        dropped: The sites of calls that did nothing, with the unit that lacked their memory.
        names: The author's name for a call, by our name for it and its line.
    """

    def __init__(self, chip: Chip, sites: Sites, blocks: int) -> None:
        self.chip, self._sites = chip, sites
        self.machine = Machine(chip, min(blocks, max(chip.cube_cores, chip.vector_cores // 2)))
        self.machine.add(SCALARS)
        self.builder = TemplateBuilder(chip, self._buffer_of)
        self.allocations: dict[int, Buffer] = {}
        self._declared: list[tuple[list[int], str]] = []
        self._local_buffers: list[Buffer] = []
        self.written: set[Buffer] = set()
        self.bypassed: set[Buffer] = set()
        self.dropped: set[tuple[Site, int]] = set()
        self.names: dict[tuple[str, str], str] = {}
        self.templates: list[Template] = []
        self.batches: list[Batch] = []
        self.forms: list[Form] = []
        self._state_of_core: dict[int, int] = {}
        self._states: dict[States, int] = {frozenset(): 0}
        # By form, unit and state: a template and the next state, or None if the call's
        # values must follow in the key.
        self._found: dict[tuple[int, ...], tuple[int, int] | None] = {}
        self._executed: list[list[int]] = []  # for each template, its numbers in `machine.calls`
        self._registers_written = 0

    @property
    def local_buffers(self) -> list[Buffer]:
        """Naming one takes a look-up of its line, so those are left until they are needed."""
        for (site, memory, at, size, slot), name in self._declared[len(self._local_buffers) :]:
            name = (name or self._sites[site].buffer_name()) + (f"[{slot}]" if slot >= 0 else "")
            self._local_buffers.append(Buffer(name, MEMORIES[memory], size, at))
        return self._local_buffers

    def add_allocation(self, number: int, size_bytes: int, name: str) -> Buffer:
        buffer = Buffer(name, "GM", size_bytes, 0, "workspace", (size_bytes,), _BYTE)
        self.allocations[number] = buffer
        try:
            self.machine.add(buffer)
        except ValueError as error:
            raise NotModelledError(str(error)) from None
        return buffer

    def add_buffer(self, numbers: list[int], name: str) -> None:
        self._declared.append((numbers, name))

    def add_form(self, text: bytes) -> None:
        self.forms.append(read_form(text))

    def add_calls(self, calls: Ints, values: Ints) -> None:
        """Records and executes them."""
        done, starts = 0, range(0, len(calls), _CALLS_AT_ONCE)
        for first in track(starts, "Executing") if len(starts) > 1 else starts:
            batch, rows = self._batch_of(calls[first:][:_CALLS_AT_ONCE].tolist(), values[done:])
            self.batches.append(batch)
            done += len(batch.values)
            self._write_new_registers()
            if len(batch.scalars):
                scalars = batch.values[batch.scalars].view(np.uint8)
                self.machine.view(SCALARS)[: len(scalars)] = scalars
                rows.values[batch.scalars] = np.arange(len(batch.scalars))
            try:
                self.machine.run(rows)
            except ValueError as error:
                raise NotModelledError(str(error)) from None

    def view(self, owner: int, memory: int) -> Bytes:
        """As `Machine.view`. `owner` is an allocation of GM, or a core."""
        if MEMORIES[memory] == "GM":
            return self.machine.view(self.allocations[owner])
        return self.machine.view(_ON_CHIP[memory], owner)

    def results(self, core: int) -> list[int]:
        """What the last call returned."""
        found = []
        for register in self.templates[self.batches[-1].template[-1]].results:
            assert isinstance(register.offset_bytes, int)
            held = self.machine.view(register.buffer, core)[register.offset_bytes :]
            found.append(int(held[:REGISTER_BYTES].view(register.dtype)[0]))
        return found

    def _buffer_of(self, tensor: TensorArgument) -> Buffer:
        return self.allocations[tensor.owner] if tensor.in_gm else self.local_buffers[tensor.owner]

    def _batch_of(self, calls: list[int], values: Ints) -> tuple[Batch, Rows]:
        """Also what the machine is to run. Most batches are short, so this avoids NumPy."""
        kept, executed, scalars, start = list[int](), list[int](), list[int](), 0
        converted: list[tuple[int, Conversion]] = []
        for call in calls:
            form, core = divmod(call, 1 << _CORE_BITS)
            group, unit = divmod(core, UNITS)
            key = form, unit, self._state_of_core.get(core, 0)
            stop = start + self.forms[form].values
            entry = self._found.get(key) or self._template_for(key, values[start:stop].tolist())
            template, self._state_of_core[core] = entry
            kept += (template, group, start)
            for number in self._executed[template]:
                executed += (number, group, start)
            for conversion in self.templates[template].conversions:
                scalars.append(start + conversion.value)
                if conversion.given != conversion.wanted:
                    converted.append((scalars[-1], conversion))
            start = stop
        own = values[:start].copy()
        for place, (_, given, wanted) in converted:
            with np.errstate(all="ignore"):
                held = own[place : place + 1].view(given)[:1].astype(wanted)
            own[place] = held.view(unsigned(wanted))[0]
        batch = Batch._make([*_columns(kept), own, np.array(scalars, np.int64)])
        return batch, Rows._make([*_columns(executed), own.copy()])

    def _template_for(self, key: tuple[int, ...], values: list[int]) -> tuple[int, int]:
        if key not in self._found:
            self._found[key] = self._new_template(key, None)
        entry = self._found[key] or self._found.get((*key, -1, *values))
        if entry is None:
            entry = self._found[(*key, -1, *values)] = self._new_template(key, values)
        assert entry is not None
        return entry

    def _new_template(
        self, key: tuple[int, ...], values: Sequence[int] | None
    ) -> tuple[int, int] | None:
        form, unit, states = self.forms[key[0]], key[1], list(self._states)[key[2]]
        site = self._sites[form.site]
        try:
            template = self.builder.template(form, site, unit, states, values)
        except (TypeError, ValueError) as error:
            raise _rejection(site, form, error) from None
        if template is None:
            return None
        if template.is_dropped:
            self.dropped.add((site, unit))
        self._require_foreseen_writes(form, template)
        self.bypassed.update(self._buffer_of(each) for each in form.tensors if each.bypasses_l2)
        self._executed.append([])
        for call in template.calls:
            op = call.op
            self.names[op.call, op.line] = site.call
            self.written.update(o.buffer for n, o in enumerate(op.operands) if op.writes(n))
            if _changes_memory(op, form):
                self._executed[-1].append(len(self.machine.calls))
                self.machine.calls.append(call)
        self.templates.append(template)
        return len(self.templates) - 1, self._states.setdefault(template.states, len(self._states))

    def _require_foreseen_writes(self, form: Form, template: Template) -> None:
        """The program tells by their keywords which tensors a call changes; see record.cpp."""
        named = [
            (keyword, tensor)
            for keyword, given in form.arguments.items()
            for tensor in (given if type(given) is tuple else (given,))
            if isinstance(tensor, TensorArgument)
        ]
        foreseen = {
            self._buffer_of(tensor)
            for keyword, tensor in named
            if (keyword == "dst" if tensor.in_gm else keyword not in _SOURCES)
        }
        for op in (call.op for call in template.calls if form.method != "write_element"):
            for slot, (buffer, *_) in enumerate(op.operands):
                if op.runs and op.writes(slot) and buffer.memory in ("GM", "UB"):
                    assert buffer in foreseen, f"{form.method} writes to one of its sources"

    def _write_new_registers(self) -> None:
        registers, done = self.builder.registers, self._registers_written
        if len(registers) > REGISTER_FILE_BYTES:
            raise NotModelledError("a launch with so many different forms of call is not modelled")
        new = np.frombuffer(registers[done:], np.uint8)
        for group in range(self.machine.groups if len(new) else 0):
            self.machine.view(_REGISTER_FILE, group * UNITS)[done:][: len(new)] = new
        self._registers_written = len(registers)


def _columns(triples: list[int]) -> Ints:
    return np.array(triples, np.int64).reshape(-1, 3).T


def _changes_memory(op: Op, form: Form) -> bool:
    """A GetValue of the author's has its value already; one inside another call does not."""
    is_authors_read = op.instruction is scalar.GET_VALUE and form.method == "read_element"
    return op.runs and bool(op.operands) and not is_authors_read


def _rejection(site: Site, form: Form, error: Exception) -> ValueError:
    text = in_ascendc(str(error), {form.method: site.call})
    if site.call not in text:
        text = f"{site.call}: {text}"
    refused = isinstance(error, NotModelledError) or "not modelled" in text
    return (NotModelledError if refused else KernelError)(site.located(text))
