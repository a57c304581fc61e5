"""`Trace`: one launch while it runs. It takes the program's calls and has them executed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npu_model.ascendc.errors import KernelError, NotModelledError
from npu_model.ascendc.records import MEMORIES, Form, TensorArgument, read_form
from npu_model.ascendc.sites import Site, Sites
from npu_model.ascendc.spelling import in_ascendc
from npu_model.ascendc.templates import MAX_SCALARS_AT_ONCE, SCALARS, Template, TemplateBuilder
from npu_model.chips import Chip
from npu_model.ir.arrays import Bools, Ints, ragged_range
from npu_model.ir.tensor import Buffer
from npu_model.ir.tree import Op
from npu_model.isa import scalar
from npu_model.isa.types import UNITS, unsigned
from npu_model.sim.execute.stepping import REGISTER_FILE_BYTES, Bytes, Machine, Rows
from npu_model.tile.recorder import States

_CORE_BITS = 16  # a call comes as its form's number above its core's
_CALLS_AT_ONCE = MAX_SCALARS_AT_ONCE // 2  # no call has more than two scalars
_BYTE = np.dtype(np.uint8)


class Batch(NamedTuple):
    """Calls in the order in which they were made.

    Attributes:
        template: Each call's index into `Trace.templates`.
        group: Its group of cores.
        start: Where its values start.
        values: Offsets in elements, and scalars as their registers hold them.
        is_scalar: For each value.
    """

    template: Ints
    group: Ints
    start: Ints
    values: Ints
    is_scalar: Bools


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
        self._forms: list[Form] = []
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
        self._forms.append(read_form(text))

    def add_calls(self, calls: Ints, values: Ints) -> None:
        """Records and executes them."""
        if not len(calls):
            return
        template, start = self._templates_of(calls.tolist(), values)
        group = (calls & (1 << _CORE_BITS) - 1) // UNITS
        batch = Batch(template, group, start, values.copy(), np.zeros(len(values), bool))
        used = sorted(set(template.tolist()))
        for number in used:
            for place, given, wanted in self.templates[number].conversions:
                own = start[template == number] + place
                if given != wanted:
                    with np.errstate(all="ignore"):
                        numbers = values[own].astype(unsigned(given)).view(given).astype(wanted)
                    batch.values[own] = numbers.view(unsigned(wanted))
                batch.is_scalar[own] = True
        self.batches.append(batch)
        self._write_new_registers()
        for first in range(0, len(calls), _CALLS_AT_ONCE):
            self._execute(batch, slice(first, first + _CALLS_AT_ONCE))

    def read(self, owner: int, memory: int, start: int, size: int) -> Bytes:
        """`owner` is an allocation of GM, or a core."""
        if MEMORIES[memory] == "GM":
            return self.machine.read(self.allocations[owner], start, size)
        return self.machine.read(
            Buffer("", MEMORIES[memory], 0), start, size, *divmod(owner, UNITS)
        )

    def results(self, core: int) -> list[int]:
        """What the last call returned."""
        found = []
        for register in self.templates[self.batches[-1].template[-1]].results:
            assert isinstance(register.offset_bytes, int)
            place = register.buffer, register.offset_bytes, register.dtype.itemsize
            found += self.machine.read(*place, *divmod(core, UNITS)).view(register.dtype).tolist()
        return found

    def _buffer_of(self, tensor: TensorArgument) -> Buffer:
        return self.allocations[tensor.owner] if tensor.in_gm else self.local_buffers[tensor.owner]

    def _templates_of(self, calls: list[int], values: Ints) -> tuple[Ints, Ints]:
        templates, starts, start = [], [], 0
        found, forms, state_of_core = self._found, self._forms, self._state_of_core
        for call in calls:
            form, core = divmod(call, 1 << _CORE_BITS)
            key: tuple[int, ...] = form, core % UNITS, state_of_core.get(core, 0)
            stop = start + forms[form].values
            if (entry := found.get(key)) is None:
                entry = self._template_for(key, values[start:stop].tolist())
            templates.append(entry[0])
            starts.append(start)
            state_of_core[core], start = entry[1], stop
        return np.array(templates, np.int64), np.array(starts, np.int64)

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
        form, unit, states = self._forms[key[0]], key[1], list(self._states)[key[2]]
        site = self._sites[form.site]
        try:
            template = self.builder.template(form, site, unit, states, values)
        except (TypeError, ValueError) as error:
            raise _rejection(site, form, error) from None
        if template is None:
            return None
        if template.is_dropped:
            self.dropped.add((site, unit))
        self.bypassed.update(self._buffer_of(each) for each in form.tensors if each.bypasses_l2)
        self._executed.append([])
        for call in template.calls:
            op = call.op
            self.names[op.call, op.line] = site.call
            self.written.update(o.buffer for n, o in enumerate(op.operands) if op.writes(n))
            if _changes_memory(op):
                self._executed[-1].append(len(self.machine.calls))
                self.machine.calls.append(call)
        self.templates.append(template)
        return len(self.templates) - 1, self._states.setdefault(template.states, len(self._states))

    def _write_new_registers(self) -> None:
        registers, done = self.builder.registers, self._registers_written
        if len(registers) > REGISTER_FILE_BYTES:
            raise NotModelledError("a launch with so many different forms of call is not modelled")
        self.machine.write_registers(done, np.frombuffer(bytes(registers[done:]), np.uint8))
        self._registers_written = len(registers)

    def _execute(self, batch: Batch, part: slice) -> None:
        call, row = calls_of(batch.template[part], self._executed)
        start = batch.start[part]
        stop = batch.start[part.stop] if part.stop < len(batch.start) else None
        values, is_scalar = batch.values[start[0] : stop].copy(), batch.is_scalar[start[0] : stop]
        self.machine.write(SCALARS, 0, values[is_scalar].view(np.uint8))
        values[is_scalar] = np.arange(is_scalar.sum())
        try:
            self.machine.run(Rows(call, batch.group[part][row], start[row] - start[0], values))
        except ValueError as error:
            raise NotModelledError(str(error)) from None


def calls_of(templates: Ints, listed: Sequence[Sequence[int]]) -> tuple[Ints, Ints]:
    """The entries of `listed[t]` for each `t` in turn, and from which of `templates` each comes."""
    used, which = np.unique(templates, return_inverse=True)
    lists = [listed[number] for number in used.tolist()]
    counts = np.array([len(each) for each in lists], np.int64)
    row, place = ragged_range(counts[which])
    entries = np.array([entry for each in lists for entry in each], np.int64)
    return entries[(np.cumsum(counts) - counts)[which][row] + place], row


def _changes_memory(op: Op) -> bool:
    """A GetValue of the author's has its value already; one inside another call does not."""
    is_authors_read = op.instruction is scalar.GET_VALUE and op.listed
    return op.runs and bool(op.operands) and not is_authors_read


def _rejection(site: Site, form: Form, error: Exception) -> ValueError:
    text = in_ascendc(str(error), {form.method: site.call})
    if site.call not in text:
        text = f"{site.call}: {text}"
    refused = isinstance(error, NotModelledError) or "not modelled" in text
    return (NotModelledError if refused else KernelError)(site.located(text))
