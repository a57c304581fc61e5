"""Counts the work in what XLA's TPU and GPU compilers emit: HLO text, VLIW bundles and PTX."""

import math
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

NO_WORK = {"bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
NO_WORK_TARGETS = ("AllocateBuffer", "ConcatBitcast", "NopReturn")
# A pipelined grid takes one more turn of its loop to fill and one to drain.
PIPELINE_TURNS = 2


def array_bytes(shape: str, *, on_chip_too: bool = False) -> int:
    """The unpadded size of an HLO array or tuple. A layout with S(n) is in the chip's memory."""
    total = 0
    for array in re.finditer(r"[a-z]+(?P<bits>\d*)\[(?P<sizes>[\d,]*)\](?P<layout>{.*?})?", shape):
        if on_chip_too or "S(" not in (array["layout"] or ""):
            elements = math.prod(map(int, re.findall(r"\d+", array["sizes"])))
            total += elements * int(array["bits"] or 8) // 8
    return total


@dataclass(eq=False)
class Instruction:
    name: str
    shape: str
    opcode: str
    operands: list["Instruction"]
    text: str
    callees: dict[str, list["Instruction"]]  # by attribute: calls, body, condition or to_apply

    def find(self, pattern: str) -> str | None:
        found = re.search(pattern, self.text)
        return found and found[1]

    @property
    def target(self) -> str:
        return self.find(r'custom_call_target="(.*?)"') or ""

    @property
    def cycles(self) -> int:
        """XLA's own estimate, which it gives only for a TPU, and not for custom calls."""
        return int(self.find(r'"estimated_cycles":"(\d+)') or 0)


def parse_hlo(text: str) -> list[Instruction]:
    """The entry computation. XLA prints each computation and value before its users."""
    computations: dict[str, list[Instruction]] = {}
    for entry, title, body in re.findall(r"^(ENTRY )?%(\S+) \(.*{\n((?s:.*?))^}", text, re.M):
        values: dict[str, Instruction] = {}
        for line in re.finditer(
            r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\).*", body, re.M
        ):
            name, shape, opcode, arguments = line.groups()
            operands = [values[operand] for operand in re.findall(r"%([\w.-]+)", arguments)]
            called = re.findall(r"\b(calls|body|condition|to_apply)=%([\w.-]+)", line[0])
            callees = {role: computations[callee] for role, callee in called}
            values[name] = Instruction(name, shape, opcode, operands, line[0], callees)
        computations["" if entry else title] = list(values.values())
    return computations[""]


def _trip_count(loop: Instruction) -> int:
    if stated := loop.find(r'"known_trip_count":{"n":"(\d+)'):
        return int(stated)
    # The TPU compiler does not state it, but a scan counts up from 0 to its condition's constant.
    bounds = [n for x in loop.callees["condition"] if (n := x.find(r" constant\((\d+)\)"))]
    if len(bounds) != 1:
        raise ValueError(f"cannot tell how often {loop.name} runs")
    return int(bounds[0])


def executed(computation: list[Instruction], runs: int = 1) -> Iterator[tuple[Instruction, int]]:
    """Each instruction that does work, and how often it runs."""
    for instruction in computation:
        if instruction.opcode == "while":
            yield from executed(instruction.callees["body"], runs * _trip_count(instruction))
        elif instruction.opcode == "call":
            yield from executed(instruction.callees["to_apply"], runs)
        elif instruction.opcode not in NO_WORK and not instruction.target.startswith(
            NO_WORK_TARGETS
        ):
            yield instruction, runs


def _operand_bytes_read(fusion: Instruction, index: int) -> float:
    inside = fusion.callees["calls"]
    parameter = next(x for x in inside if x.find(r" parameter\((\d+)\)") == str(index))
    return _sliced_bytes(parameter, inside)


def _sliced_bytes(value: Instruction, computation: list[Instruction]) -> float:
    """The bytes that slices take from a value, or infinity if anything else needs it."""

    def taken_by(user: Instruction) -> float:
        index = user.operands.index(value)
        match user.opcode, index:
            case "slice" | "dynamic-slice", 0:
                return array_bytes(user.shape)
            case "dynamic-update-slice", 0:
                return 0
            case "bitcast", _:
                return _sliced_bytes(user, computation)
            case "fusion", _:
                return _operand_bytes_read(user, index)
        return math.inf

    users = [x for x in computation if value in x.operands]
    return sum(map(taken_by, users)) if users else math.inf


def traffic_bytes(instruction: Instruction) -> float:
    """Main memory read and written by one run. Slices and updates in place count their part."""
    opcode, result = instruction.opcode, instruction.shape
    if opcode.endswith(("-start", "call-update")):
        return 0
    if opcode.endswith("-done"):
        opcode, instruction = opcode.removesuffix("-done"), instruction.operands[0]
    sizes, written = [array_bytes(x.shape) for x in instruction.operands], array_bytes(result)
    if opcode in ("slice", "dynamic-slice", "gather"):
        return written + min(sizes[0], array_bytes(result, on_chip_too=True))
    if opcode == "dynamic-update-slice":
        return sizes[1] + min(written, array_bytes(instruction.operands[1].shape, on_chip_too=True))
    if opcode != "fusion":
        return sum(sizes) + written
    untouched = sum(
        array_bytes(x.shape) - array_bytes(x.operands[1].shape)
        for x in instruction.callees["calls"]
        if x.opcode == "dynamic-update-slice"
    )
    read = sum(min(size, _operand_bytes_read(instruction, n)) for n, size in enumerate(sizes))
    return read + max(0, written - untouched)


def bundles_run(listing: str) -> int:
    """The VLIW bundles of a TPU kernel, each times the turns of the loops around it.

    It counts both sides of a branch, and no stall or wait for memory.
    """
    bundles, turns = [0], [1]  # of each loop that is open, outermost first

    def close_loops(depth: int) -> None:
        while len(bundles) > depth + 1:
            inside, count = bundles.pop(), turns.pop()
            if not count:
                raise ValueError("cannot tell how often a loop of a kernel runs")
            bundles[-1] += inside * (count - PIPELINE_TURNS if len(bundles) == 1 else count)

    pieces = re.split(r"^ *(?:0x[0-9a-f]+|0) +(\w*): *([> ]*){", listing, flags=re.M)
    for label, nesting, bundle in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        # An empty bundle is printed without its depth.
        depth = len(bundles) - 1 if bundle.startswith("}") else nesting.count(">")
        if not label:  # The delay slots after a loop's last branch may be marked as inside it.
            depth = min(depth, len(bundles) - 1)
        close_loops(depth)
        while len(bundles) <= depth:
            bundles.append(0)
            turns.append(0)
        bundles[-1] += 1
        if bound := re.search(r", (\d+) /\* loop exit test", bundle):
            turns[-1] = int(bound[1])
    close_loops(0)
    return bundles[0]


def kernel_listing(dumps: Path, kernel: Instruction) -> str:
    """The final code of a `tpu_custom_call`, from the folder that libtpu dumped to."""
    paths = dumps.rglob(f"*-{kernel.name}-*final_bundles.txt")
    (path,) = (path for path in paths if "schedule-analysis" not in path.name)
    return path.read_text()


def tensor_core_instructions(ptx: Path) -> int:
    return len(re.findall(r"wgmma\.mma_async|mma\.sync", ptx.read_text()))


def spilled_bytes(ptx: Path, ptxas: Path) -> int:
    """What each thread stores for want of registers on an H100, over the file's kernels."""
    command = [ptxas, "--verbose", "--gpu-name=sm_90a", "--output-file", os.devnull, ptx]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))
