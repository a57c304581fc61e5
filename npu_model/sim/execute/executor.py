"""`execute`: runs a program on modelled memories."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array, lax

from npu_model.ir.counting import totals_of
from npu_model.ir.expansion import Expansion
from npu_model.ir.program import Program, as_program
from npu_model.ir.recording import Recording
from npu_model.ir.table import expanded
from npu_model.ir.tensor import Buffer
from npu_model.ir.tree import Op
from npu_model.isa.types import FLOAT32, FLOATS, REGISTERS
from npu_model.numerics import EXACT, Arithmetic
from npu_model.progress import progress_bar
from npu_model.sim.execute import interpreter
from npu_model.sim.execute.steps import WIDE, WORD_BYTES, Kind, Step, Steps, guarded_slot
from npu_model.sim.links import link, require_progress
from npu_model.sim.memory_map import MemoryMap
from npu_model.sim.support import require_supported

MAX_EXECUTED = 200_000_000
MAX_EXECUTED_ON_A_CORE = 16_000_000
MAX_MEMORY_BYTES = 2**31

# All bits set is a NaN in every float type, so a read of unwritten memory shows.
_UNWRITTEN = 0xFF
# A step's window may reach past its last lane.
SPARE_BYTES = WORD_BYTES * (WIDE + interpreter.FAULT_WORDS)
_LEAST_MEMORY_BYTES = 2**24
_ROWS_AT_ONCE = 2**19
_ROWS_KEPT = 2**23
_STEPS_AT_ONCE = 2**13
# Up to this many rows, each kind of step is compiled by itself, once for all programs, and the host
# switches between them. Beyond it they share one loop, which is compiled for the program.
_ROWS_SWITCHED_ON_HOST = 100_000
# From this many elements written, the faster forms of step repay their compiling.
_ELEMENTS_FOR_FAST_STEPS = 2_000_000

Batch = npt.NDArray[np.int32]


def execute(
    program: Program, inputs: Mapping[str, Any], *, arithmetic: Arithmetic = EXACT
) -> dict[str, Array]:
    """Runs a program, instruction by instruction, on byte-addressed memories.

    Each core runs in program order, so a missing flag does not show here: `check` finds those.
    Cores take turns at their cross-core flags. The repeats of a call run in order. Outputs start
    as zeros and all other memory as NaN. It works under jit and vmap, and has no derivative.

    An access outside its memory is an error. Under jit or vmap one whose address is data, as in a
    gather, cannot raise: every bit of every output is set instead, which makes floats NaN. A
    write of up to 512 bytes past a tensor in GM gives a `RuntimeWarning`.

    Args:
        program: What to run.
        inputs: An array for each of its inputs and a number for each argument, by name. Floats of
            a wider type are rounded.
        arithmetic: How to round; `program.chip.arithmetic` is the chip's own.

    Returns:
        The outputs, by name.

    Raises:
        ValueError: If an input does not fit, or the program would hang, leaves its memory or is
            too large.

    Example:
        >>> from npu_model.tile import Builder
        >>> b = Builder("310P3")
        >>> x, y = b.input("x", 8, "float32"), b.output("y", 8, "float32")
        >>> b.set_value(y, 1, b.get_value(x, 7) * 2.0)
        >>> execute(b.finish(), {"x": np.arange(8.0)})["y"][:3].tolist()
        [0.0, 14.0, 0.0]
    """
    require_supported(as_program(program), program.chip)
    recording = program.recording
    recording.require_size(recording.whole, MAX_EXECUTED, "execute", whole=True)
    recording.require_size(recording.whole, MAX_EXECUTED_ON_A_CORE, "execute")
    kinds = recording.prepared.setdefault("kinds", {})
    return run_steps(recording, inputs, _steps(recording, kinds), kinds, arithmetic)


def run_steps(
    recording: Recording,
    inputs: Mapping[str, Any],
    parts: Iterable[Steps],
    kinds: Mapping[Kind, int],
    arithmetic: Arithmetic,
) -> dict[str, Array]:
    """Runs `parts` in turn. `kinds` holds each part's kinds of step by the time that it comes."""
    if isinstance(arithmetic, Arithmetic) and arithmetic.names_sites:
        raise ValueError(
            "a program has no rounding sites, so execute cannot follow change_sites; pass a chip's "
            "arithmetic, or run the kernel's reference"
        )
    if not isinstance(arithmetic, Arithmetic) or arithmetic.dtype != FLOAT32:
        raise ValueError(f"arithmetic must work in float32, as the chip does; got {arithmetic!r}")
    layout = MemoryMap(recording)
    if layout.total_bytes + SPARE_BYTES > MAX_MEMORY_BYTES:
        raise ValueError(
            f"{recording.name} is too large to execute: it needs {layout.total_bytes:,} bytes of "
            f"modelled memory and the limit is {MAX_MEMORY_BYTES:,}; use a smaller problem"
        )
    with jax.enable_x64(False):
        memory = _initial_memory(recording, layout, inputs, arithmetic)
        rows, traced = recording.size(recording.whole), isinstance(memory, jax.core.Tracer)
        run = _run_together if traced or rows > _ROWS_SWITCHED_ON_HOST else _run_in_turn
        with progress_bar("Executing", rows) as advance:
            for batch, count, share in _batches(parts):
                memory = run(memory, batch, count, tuple(kinds), arithmetic)
                if not isinstance(memory, jax.core.Tracer):
                    # Waiting keeps the progress bar true, and batches from piling up.
                    memory.block_until_ready()
                advance(share)
        if any(kind.guarded is not None for kind in kinds):
            memory = _unless_faulted(memory, recording)
        outputs = (buffer for buffer in layout.shared if buffer.is_returned)
        return {buffer.name: _read_out(memory, layout, buffer) for buffer in outputs}


def _unless_faulted(memory: Array, recording: Recording) -> Array:
    """Raises the fault that the interpreter noted, or under a trace spoils all memory for it."""
    if isinstance(memory, jax.core.Tracer):
        faulted = memory[-interpreter.FAULT_WORDS] != interpreter.NO_FAULT
        return jnp.where(faulted, interpreter.NO_FAULT, memory)
    number, at = np.asarray(memory)[-interpreter.FAULT_WORDS :].view(np.int32).tolist()
    if number < 0:
        return memory
    op = recording.ops[number]
    raise ValueError(f"{op.call} at {op.line} cannot be executed: {fault_of(op, at)}")


def fault_of(op: Op, at: int) -> str:
    """What is wrong with a guarded operand's access of this address."""
    slot = guarded_slot(op) or 0
    buffer, size = op.operands[slot].buffer, op.operands[slot].dtype.itemsize
    if op.writes(slot):
        return f"its results do not fit in {buffer.name}, which has {buffer.size_bytes} bytes"
    if at % size:
        return f"an offset leads to byte {at} of {buffer.memory}, in the middle of an element"
    return f"an offset leads outside {buffer.memory}, or is more than the call takes"


def _run_together(
    memory: Array, batch: Batch, count: int, kinds: tuple[Kind, ...], arithmetic: Arithmetic
) -> Array:
    limits = np.int32(0), np.int32(count)
    return interpreter.run(memory, batch, *limits, kinds=kinds, arithmetic=arithmetic)


def _run_in_turn(
    memory: Array, batch: Batch, count: int, kinds: tuple[Kind, ...], arithmetic: Arithmetic
) -> Array:
    kind, table = Step.of(batch[:count].T).kind, jax.device_put(batch)
    edges = np.flatnonzero(np.diff(kind, prepend=-1, append=-1)).astype(np.int32)
    for start, stop in itertools.pairwise(edges):
        own = (kinds[kind[start]],)
        memory = interpreter.run(memory, table, start, stop, kinds=own, arithmetic=arithmetic)
    return memory


def _steps(recording: Recording, kinds: dict[Kind, int]) -> Iterator[Steps]:
    if "steps" in recording.prepared:
        yield from recording.prepared["steps"]
        return
    kept: list[Steps] | None = [] if recording.size(recording.whole) <= _ROWS_KEPT else None
    many = recording.size(recording.whole) > _ROWS_SWITCHED_ON_HOST
    fast = many or totals_of(recording).elements.sum() >= _ELEMENTS_FOR_FAST_STEPS
    for groups in recording.batches(recording.whole, _ROWS_AT_ONCE):
        table = expanded(recording, groups, Expansion())
        links = link(table)
        require_progress(table, links)
        order = np.arange(len(table)) if links.order is None else links.order
        steps = Steps(table, order, kinds, fast=fast)
        yield steps
        if kept is not None:
            kept.append(steps)
    if kept is not None:
        recording.prepared["steps"] = kept


def _batches(parts: Iterable[Steps]) -> Iterator[tuple[Batch, int, float]]:
    """Tables of steps, all of one shape, with how many each holds and the rows it stands for."""
    for steps in parts:
        for overrun in steps.overruns:
            warnings.warn(overrun, RuntimeWarning, stacklevel=4)
        for first in range(0, len(steps), _STEPS_AT_ONCE):
            part = steps.packed(first, first + _STEPS_AT_ONCE)
            batch = np.pad(part, ((0, _STEPS_AT_ONCE - len(part)), (0, 0)))
            yield batch, len(part), steps.rows * len(part) / len(steps)


def _initial_memory(
    recording: Recording, layout: MemoryMap, inputs: Mapping[str, Any], arithmetic: Arithmetic
) -> Array:
    _check_names(recording, inputs)
    size_bytes = 1 << (layout.total_bytes + SPARE_BYTES - 1).bit_length()
    memory = np.full(max(size_bytes, _LEAST_MEMORY_BYTES), _UNWRITTEN, np.uint8)
    contents: list[tuple[int, Any]] = []
    for buffer, at in layout.shared.items():
        if buffer.is_given:
            contents.append((at, _checked(buffer, inputs[buffer.name], arithmetic)))
        elif buffer.is_returned:
            memory[at : at + buffer.size_bytes] = 0
    for at in layout.group_start(np.array(list(recording.streams), np.int64)).tolist():
        contents.append((at, recording.registers))
        for name, (register, default) in recording.arguments.items():
            number = Buffer(name, REGISTERS, FLOAT32.itemsize)
            value = _checked(number, inputs.get(name, default), arithmetic)
            contents.append((at + register, value))
    # Concrete values go in on the host, so that a new shape compiles nothing.
    for at, array in contents:
        if isinstance(array, np.ndarray):
            memory[at : at + array.nbytes] = array.ravel().view(np.uint8)
    words: Array = jax.device_put(memory.view(np.uint32))
    for at, array in contents:
        if not isinstance(array, np.ndarray):
            new = interpreter.words_of(_without_derivative(array).ravel())
            words = lax.dynamic_update_slice(words, new, [at // WORD_BYTES])
    return words


def _check_names(recording: Recording, inputs: Mapping[str, Any]) -> None:
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must map names to arrays; got a {type(inputs).__name__}")
    needed = [buffer.name for buffer in recording.buffers if buffer.is_given]
    needed += [name for name, (_, default) in recording.arguments.items() if default is None]
    if missing := [name for name in needed if inputs.get(name) is None]:
        raise ValueError(
            f"inputs must hold {', '.join(missing)}; got {', '.join(inputs) or 'none'}"
        )
    for name, fixed in recording.fixed_inputs.items():
        spellings = list(fixed) if isinstance(fixed, frozenset) else [fixed]
        if name in inputs and not any(_same(inputs[name], each) for each in spellings):
            built = f"without {name}" if fixed is None else f"for {name} = {spellings[0]}"
            raise ValueError(f"{recording.name} was built {built}; build it again for these inputs")


def _same(given: Any, fixed: Any) -> bool:
    if given is None or fixed is None:
        return given is fixed
    return isinstance(given, jax.core.Tracer) or bool(np.array_equal(given, fixed))


def _checked(buffer: Buffer, value: Any, arithmetic: Arithmetic) -> Any:
    """An input in its buffer's type: a NumPy array, unless it is being traced."""
    array = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    if array.shape != buffer.shape:
        raise ValueError(f"{buffer.name} must have shape {buffer.shape}; got {array.shape}")
    if array.dtype == buffer.dtype:
        return array
    is_integer = jnp.issubdtype(array.dtype, jnp.integer)
    # Between the two 16-bit types a cast would lose range or digits without a word.
    is_float = jnp.issubdtype(array.dtype, jnp.floating) and (
        max(array.dtype.itemsize, buffer.dtype.itemsize) >= FLOAT32.itemsize
    )
    if not (is_float or (is_integer and not array.ndim) if buffer.dtype in FLOATS else is_integer):
        raise TypeError(f"{buffer.name} must be {buffer.dtype} or wider; got {array.dtype}")
    if isinstance(array, np.ndarray) and buffer.dtype not in FLOATS:
        if wrong := array[array.astype(buffer.dtype) != array][:1].tolist():
            raise ValueError(f"{buffer.name} must fit {buffer.dtype}; got the value {wrong[0]}")
    elif buffer.dtype in FLOATS and buffer.dtype != FLOAT32:
        return _checked(buffer, arithmetic.narrow(array, buffer.dtype), arithmetic)
    return array.astype(buffer.dtype)


def _read_out(memory: Array, layout: MemoryMap, buffer: Buffer) -> Array:
    start = layout.shared[buffer] // WORD_BYTES
    part, size = slice(start, start - (-buffer.size_bytes // WORD_BYTES)), math.prod(buffer.shape)
    with jax.enable_x64(True):
        if isinstance(memory, jax.core.Tracer):
            return interpreter.elements_of(memory[part], buffer.dtype)[:size].reshape(buffer.shape)
        on_host = np.asarray(memory)[part].view(buffer.dtype)[:size].reshape(buffer.shape)
        result: Array = jax.device_put(on_host.copy())
    return result


@jax.custom_jvp
def _without_derivative(x: Array) -> Array:
    return x


@_without_derivative.defjvp
def _refuse_derivative(*_: Any) -> tuple[Array, Array]:
    # Bit casts would give a silent zero.
    raise TypeError("execute has no derivative; differentiate the kernel's reference instead")
