"""Which of a program's calls its chip does not have."""

from collections.abc import Iterator

from npu_model.chips import Chip, get_chip
from npu_model.ir.program import Program
from npu_model.ir.recording import Recording
from npu_model.ir.tree import Op
from npu_model.isa.instruction import Signature, signature_text
from npu_model.isa.types import BFLOAT16, CUBE_MEMORIES, CUBE_ONLY_PIPES, CUBE_UNIT

# The chip constant `bf16` says whose bfloat16 instructions a chip has.
_FAMILY_BY_BF16 = {"none": "310P", "casts": "A2", "arithmetic": "950"}


def unsupported(recording: Recording, chip: Chip) -> Iterator[tuple[Op, str]]:
    """Each recorded call that cannot run on `chip`, with the reason."""
    for op in recording.ops:
        if op.timed or op.listed or op.runs:
            for check in (
                _missing_path,
                _missing_sync,
                _missing_pipe,
                _missing_memory,
                _missing_types,
            ):
                if reason := check(op, chip):
                    yield op, reason
                    break


def require_supported(program: Program, chip: Chip) -> None:
    for op, reason in unsupported(program.recording, chip):
        raise ValueError(f"{op.call} at {op.line} cannot run: {reason}")


def _missing_path(op: Op, chip: Chip) -> str | None:
    if op.path is None:
        return None
    pipe = chip.copy_pipe(*op.path)
    if pipe is None or op.instruction.pipe not in (None, pipe):
        return f"the {chip.name} has no such path from {op.path[0]} to {op.path[1]}"
    # Only the 950 joins UB and L1, and there either core may do it.
    either = chip.unified or set(op.path) == {"UB", "L1"}
    if not either and (set(op.path) <= {"GM", "UB"}) == (op.unit == CUBE_UNIT):
        return f"{_core(op)} cannot copy from {op.path[0]} to {op.path[1]}"
    return None


def _missing_sync(op: Op, chip: Chip) -> str | None:
    signal = op.signal
    if signal is None or not (op.timed or op.listed):
        return None
    if signal.crosses_cores:
        modes = chip["cross_core_modes"]
        if signal.mode in modes or signal.kind == "polled":
            return None
        has = f"modes {', '.join(map(str, modes))} only" if modes else "no cross-core flags"
        return f"it uses mode {signal.mode} and the {chip.name} has {has}"
    on_cube, pipes = not chip.unified and op.unit == CUBE_UNIT, {signal.source, signal.target}
    if on_cube and "S" in pipes:
        return f"a cube core of the {chip.name} has no flags with the scalar unit"
    if on_cube and chip.family == "A2" and pipes == {"M", "MTE3"}:
        return f"a cube core of the {chip.name} has no flags between M and MTE3"
    return None


def _missing_pipe(op: Op, chip: Chip) -> str | None:
    if not (op.timed or op.listed):
        return None
    if chip.unified:
        return f"the {chip.name} has no FIX pipe" if op.pipe == "FIX" else None
    lacking = {"V"} if op.unit == CUBE_UNIT else CUBE_ONLY_PIPES
    return f"{_core(op)} has no {op.pipe} pipe" if op.pipe in lacking else None


def _missing_memory(op: Op, chip: Chip) -> str | None:
    """The scalar unit reaches only the memories of its own core."""
    if chip.unified or op.pipe != "S":
        return None
    lacking = {"UB"} if op.unit == CUBE_UNIT else CUBE_MEMORIES
    memories = (operand.buffer.memory for operand in op.operands)
    return next((f"{_core(op)} has no {memory}" for memory in memories if memory in lacking), None)


def _missing_types(op: Op, chip: Chip) -> str | None:
    row = op.instruction
    if row.name in chip["missing_calls"]:
        return f"the {chip.name} has no {row.name}"
    if chip.family not in row.signatures:
        # A user may give a chip one of the calls that it ships without.
        given = row.name in get_chip(chip.name)["missing_calls"]
        return None if given else f"the {chip.name} has no {op.call} in this form"
    if not op.operands:
        return None
    signature = row.signature([operand.dtype for operand in op.operands])
    family = _FAMILY_BY_BF16[chip["bf16"]] if BFLOAT16 in signature else chip.family
    if signature in row.signatures.get(family, ()):
        return _missing_option(op, chip, family, signature)
    if BFLOAT16 in signature and chip["bf16"] == "none":
        return f"the {chip.name} has no bfloat16; use float16"
    taken = ", ".join(map(signature_text, row.signatures[chip.family]))
    return f"the {chip.name}'s {op.call} takes no {signature_text(signature)}; it takes {taken}"


def _missing_option(op: Op, chip: Chip, family: str, signature: Signature) -> str | None:
    options = op.instruction.options_by_type.get((family, "/".join(map(str, signature))), {})
    for name, value in op.attributes:
        if name in options and value not in options[name]:
            return (
                f"the {chip.name}'s {op.call} of {signature_text(signature)} has no {name} "
                f"{value!r}; it has {', '.join(map(repr, options[name]))}"
            )
    return None


def _core(op: Op) -> str:
    return "a cube core" if op.unit == CUBE_UNIT else "a vector core"


def suitable_chip(program: Program, other: Chip | str | None) -> Chip:
    """The chip to time a program on, if the program fits it."""
    chip = program.chip if other is None else get_chip(other)
    if chip.family != program.chip.family:
        raise ValueError(
            f"chip must be of the {program.chip.family} family, whose paths the program uses; "
            f"got the {chip.name}: build the program for it"
        )
    for memory, used in program.buffer_use.items():
        if used > chip.capacity(memory):
            raise ValueError(
                f"{program.name} needs {used} bytes of {memory} and the {chip.name} has "
                f"{chip.capacity(memory)}; use smaller buffers"
            )
    groups = max(chip.cube_cores, -(-chip.vector_cores // (1 if chip.unified else 2)))
    if (needed := max(program.recording.streams, default=-1) + 1) > groups:
        raise ValueError(
            f"{program.name} uses {needed} cores and the {chip.name} has {groups}; "
            "build the program for it"
        )
    return chip
