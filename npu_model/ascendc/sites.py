"""From the return addresses of a call to the author's files, lines and functions."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from npu_model.ascendc.debug_info import places_of
from npu_model.ascendc.toolchain import is_authors

_CALLERS_SHOWN = 3


class Frame(NamedTuple):
    function: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


class Site(NamedTuple):
    """Where a call is made: the AscendC name that the author wrote, and their frames outwards."""

    call: str
    frames: tuple[Frame, ...]

    @property
    def line(self) -> str:
        """Such as "copy.h:12 from kernel.cpp:119, 140"."""
        callers, previous = [], None
        for frame in self.frames[1:][:_CALLERS_SHOWN]:
            callers.append(str(frame.line if frame.file == previous else frame))
            previous = frame.file
        return " from ".join(filter(None, [*map(str, self.frames[:1]), ", ".join(callers)]))

    @property
    def function(self) -> str:
        return next((f.function for f in self.frames if f.function != "operator"), "")

    def located(self, message: str) -> str:
        return f"{self.line}: {message}" if self.frames else message

    def buffer_name(self) -> str:
        """The variable that the author's statement gives memory to."""
        if not self.frames:
            return "a buffer"
        statement = _statement(self.frames[0])
        found = re.search(r"InitBuffer\s*\(\s*(?:this->)?([^,]+),", statement) or re.search(
            r"([\w.]+(?:\[\w*\])?)\s*=[^=]|LocalTensor\s*<.*?>\s*(\w+)\s*[({]", statement
        )
        name = found and next(filter(None, found.groups())).strip()
        return name or f"the buffer of {self.frames[0]}"


def _statement(frame: Frame) -> str:
    """From the end of the statement before a line to the end of the one that is on it."""
    try:
        lines = Path(frame.file).read_text(errors="replace").split("\n")
    except OSError:
        return ""
    near = [line.partition("//")[0] for line in lines[max(frame.line - 4, 0) : frame.line + 3]]
    own = min(frame.line - 1, 3)
    before = re.split("[;{}]", " ".join(near[:own]))[-1]
    return before + " ".join(near[own:]).partition(";")[0]


def _plain_name(function: str) -> str:
    """ "void Kernel<half>::CopyIn(int)" gives "CopyIn"."""
    function = re.sub(r"operator[^\w(]*(?:\(\))?", "operator", function.partition(" [")[0])
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)|\{[^{}]*\}", "", function)) != function:
        function = shorter
    return [*re.findall(r"~?\w+", re.sub(r"\bconst\b", "", function)), ""][-2:][0]


class Sites:
    """The sites of one running program, by number. Addresses are looked up when first needed."""

    def __init__(self, program: Path) -> None:
        self._program = program
        self._chains: list[list[int]] = []
        self._frames: dict[int, list[Frame]] = {}
        self._site = functools.cache(self._resolved)

    def add(self, addresses: Sequence[int]) -> None:
        # A return address belongs to the instruction after the call.
        self._chains.append([address - 1 for address in addresses])

    def __getitem__(self, number: int) -> Site:
        return self._site(number)

    def _resolved(self, number: int) -> Site:
        if not self._frames.keys() >= set(self._chains[number]):
            new = sorted({at for chain in self._chains for at in chain} - self._frames.keys())
            for address, places in zip(new, places_of(self._program, new), strict=True):
                self._frames[address] = [Frame(_plain_name(f), file, n) for f, file, n in places]
        call, own = "", []
        for frame in (each for address in self._chains[number] for each in self._frames[address]):
            if frame.line and is_authors(frame.file):
                own.append(frame)
            elif own and frame.function in ("launch", "run_core"):
                break
            elif not own:
                call = frame.function
        # The lambda that a launch is rewritten to is no caller of the author's.
        while len(own) > 1 and own[-1].function == "operator":
            own.pop()
        return Site(call, tuple(own))
