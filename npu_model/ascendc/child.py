"""The process that runs the author's program, and the messages that pass to and from it."""

import contextlib
import enum
import os
import select
import signal
import struct
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from npu_model.ascendc.errors import KernelError
from npu_model.ir.arrays import Ints

MAX_CALLS = 6_000_000
TIME_LIMIT_S = 30
MALLOC_FILLS = {"zero": 0x00, "nan": 0xFF}  # the byte that aclrtMalloc's memory starts with
# A program that is waiting takes no processor time. It gets this many times the limit by the clock.
_PATIENCE = 10
_POLL_MS = 100
_HEAD = struct.Struct("3q")
_FILE_BITS, _MOST_ALLOCATIONS = 31, 4096  # as in memory.cpp
WINDOW = -1  # as an allocation: the part of the shared file for what is fetched from a core

Output = int | IO[Any] | None


class Message(enum.IntEnum):
    """In the order of `Message` in internal.h."""

    SITE = 0
    BUFFER = enum.auto()
    ALLOCATION = enum.auto()
    FORM = enum.auto()
    CALLS = enum.auto()
    VALUES = enum.auto()
    LAUNCH = enum.auto()
    END = enum.auto()
    FETCH = enum.auto()
    RESULTS = enum.auto()
    FINDING = enum.auto()
    APPROXIMATE = enum.auto()
    RAW_READ = enum.auto()
    COPIED_BACK = enum.auto()
    CONSTANT = enum.auto()
    REQUEST = enum.auto()
    BAD_ARGUMENT = enum.auto()
    REFUSAL = enum.auto()
    FAILURE = enum.auto()


class Command(NamedTuple):
    program: Path
    arguments: Sequence[str]
    folder: str | os.PathLike[str] | None
    output: Output
    chip_name: str
    time_limit_s: int
    malloc_fill: str


class Child:
    def __init__(
        self, process: subprocess.Popen[bytes], requests: int, replies: int, memory: int, limit: int
    ) -> None:
        self._process, self._requests, self._replies = process, requests, replies
        self._memory, self._wait_s = memory, _PATIENCE * limit
        self._unread = bytearray()
        self._poller = select.poll()
        self._poller.register(requests)

    def messages(self) -> Iterator[tuple[int, Ints, bytes]]:
        """Each one's kind, numbers and text, until the program ends."""
        while head := self._read(_HEAD.size):
            kind, count, size = _HEAD.unpack(head)
            body = self._read(8 * count + size)
            if len(body) < 8 * count + size:
                return
            yield kind, np.frombuffer(body, np.int64, count), bytes(body[8 * count :])

    def reply(self, numbers: Sequence[int] = ()) -> None:
        packed = struct.pack(f"{len(numbers) + 1}q", len(numbers), *numbers)
        # If the program has just ended, its exit code says why.
        with contextlib.suppress(BrokenPipeError):
            while packed:
                packed = packed[os.write(self._replies, packed) :]

    def read_memory(self, allocation: int, into: npt.NDArray[np.uint8]) -> None:
        os.preadv(self._memory, [into.data], (allocation + 1) << _FILE_BITS)

    def write_memory(self, allocation: int, start: int, contents: npt.NDArray[np.uint8]) -> None:
        at, rest = ((allocation + 1) << _FILE_BITS) + start, contents.data
        while rest:
            done = os.pwrite(self._memory, rest, at)
            at, rest = at + done, rest[done:]

    def exit_code(self) -> int:
        try:
            code = self._process.wait(self._wait_s)
        except subprocess.TimeoutExpired:
            raise self._too_late() from None
        if code < 0:
            raise KernelError(f"the program was ended by {signal.Signals(-code).name}")
        return code

    def _read(self, size: int) -> bytearray:
        """Nothing, if the program ends before it has sent so much."""
        deadline = time.monotonic() + self._wait_s
        while len(self._unread) < size:
            # The pipe stays open after the program's end if a process that it started lives on.
            while not self._poller.poll(_POLL_MS):
                if self._process.poll() is not None and not self._poller.poll(0):
                    return bytearray()
                if time.monotonic() > deadline:
                    raise self._too_late()
            if not (more := os.read(self._requests, 2**16)):
                return bytearray()
            self._unread += more
        wanted = self._unread[:size]
        del self._unread[:size]
        return wanted

    def _too_late(self) -> KernelError:
        return KernelError(f"the program has been waiting for {self._wait_s} s, and was stopped")


@contextlib.contextmanager
def started(command: Command) -> Iterator[Child]:
    """The program and any that it starts end with the block. The program also ends if we do."""
    with contextlib.ExitStack() as stack:
        memory = os.memfd_create("npu-model")
        stack.callback(os.close, memory)
        os.ftruncate(memory, (_MOST_ALLOCATIONS + 1) << _FILE_BITS)
        (requests, its_requests), (its_replies, replies) = os.pipe(), os.pipe()
        stack.callback(os.close, requests)
        stack.callback(os.close, replies)
        shared = its_requests, its_replies, memory
        fill = MALLOC_FILLS[command.malloc_fill]
        settings = (*shared, command.time_limit_s, MAX_CALLS, fill, command.chip_name)
        try:
            process = subprocess.Popen(
                [command.program, *command.arguments],
                stdin=subprocess.DEVNULL,
                stdout=command.output,
                cwd=command.folder,
                env=os.environ | {"NPU_MODEL_CHANNEL": " ".join(map(str, settings))},
                pass_fds=shared,
                start_new_session=True,
            )
        finally:
            os.close(its_requests)
            os.close(its_replies)
        stack.callback(_end, process)
        yield Child(process, requests, replies, memory, command.time_limit_s)


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
