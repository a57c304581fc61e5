"""Runs a command line, and turns however it ends into an exit code and at most one line.

`main` can be called from Python. `run` is the entry point, and also changes settings of the whole
process, which a library call must leave alone.
"""

import contextlib
import gc
import io
import logging
import os
import re
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path

from npu_model.cli import output
from npu_model.files import discard_drafts

FAILED, INTERRUPTED, PIPE_CLOSED = 2, 130, 141
TRACEBACK = "--traceback"
OUT_OF_MEMORY = "out of memory; use a smaller problem, or allow the command more memory"

# XLA, LLVM, OpenBLAS and the loader each have their own words for it, under any type of error.
_NO_MEMORY = re.compile(
    r"RESOURCE_EXHAUSTED|out of memory|bad_alloc|cannot allocate|memory allocation|MemoryError"
    r"|failed to map segment|cannot map zero-fill|can't start new thread|pthread_create",
    re.IGNORECASE,
)
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
_ERASE_LINE_AND_SHOW_CURSOR = b"\r\x1b[2K\x1b[?25h"
_OBJECTS_BETWEEN_COLLECTIONS = 500_000


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, by default that of `sys.argv`, and returns its exit code."""
    listed = list(sys.argv[1:] if arguments is None else arguments)
    try:
        # Here, so that Ctrl-C while Typer loads is as quiet as a later one.
        from npu_model.cli.app import dispatch

        return dispatch([each for each in listed if each != TRACEBACK] or ["--help"])
    except BrokenPipeError:
        return PIPE_CLOSED
    except (KeyboardInterrupt, Exception) as error:
        if TRACEBACK in listed:
            raise
        if isinstance(error, KeyboardInterrupt):
            return INTERRUPTED
        output.tell(f"error: {_message(error)}")
        return FAILED


def run() -> int:
    """What `npu-model` calls."""
    _prepare_streams()
    if TRACEBACK not in sys.argv:
        _exit_on_signals()
    _use_compile_cache()
    output.announces_compiles.set(True)
    warnings.showwarning = lambda message, *_, **__: output.tell(f"warning: {message}")
    # It warns at length if it cannot keep its list of fonts, and then draws all the same.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    # The process is short, so frequent garbage collection, and one at exit, would only cost time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    code = main()
    gc.freeze()
    _drop_unwritten()
    return code


def _message(error: BaseException) -> str:
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return OUT_OF_MEMORY
    # Typer exports no base class for its usage errors.
    if hasattr(error, "format_message"):
        command = getattr(getattr(error, "ctx", None), "command_path", "npu-model")
        return f"{error.format_message()} (see {command} --help)"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | TypeError | OSError):
        return str(error)
    return f"{type(error).__name__}{_origin(error)}: {error} ({TRACEBACK} shows more)"


def _origin(error: BaseException) -> str:
    """Where an unexpected error was raised, which may be in the user's own kernel."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or isinstance(error, SyntaxError):
        return ""
    return f" at {os.path.basename(last.tb_frame.f_code.co_filename)}:{last.tb_lineno}"


def _exit_on_signals() -> None:
    """Makes Ctrl-C and its like remove any half-written file and end the process at once.

    Python runs a signal handler only when the main thread comes back from native code, which is
    not until XLA has finished compiling. So a second thread waits for the signals too.
    """
    # A signal that the caller ignores, as nohup does, stays ignored.
    stops = [
        each
        for each in signal.Signals
        if each.name in _STOP_SIGNALS and signal.getsignal(each) != signal.SIG_IGN
    ]
    receiver, sender = socket.socketpair()
    exiting = threading.RLock()

    def stop(number: int, _frame: object = None) -> None:
        # Whichever thread comes second waits here, so the main one writes nothing more.
        exiting.acquire()
        discard_drafts()
        if os.isatty(2):
            with contextlib.suppress(OSError):
                os.write(2, _ERASE_LINE_AND_SHOW_CURSOR)  # A progress bar may be showing.
        os._exit(128 + number)

    def wait() -> None:
        while (number := receiver.recv(1)[0]) not in stops:
            pass
        stop(number)

    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())
    for each in stops:
        signal.signal(each, stop)
    threading.Thread(target=wait, daemon=True).start()


def _use_compile_cache() -> None:
    """Keeps compiled programs between runs. JAX reads these variables when it is imported."""
    # RuntimeError is raised if the user has no home.
    with contextlib.suppress(OSError, RuntimeError):
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "npu-model")
            folder.mkdir(parents=True, exist_ok=True)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # JAX compiles afresh when an entry cannot be read or written, but warns for each one.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _prepare_streams() -> None:
    """A stream may be closed, or have an encoding that lacks the letters of a user's name."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _drop_unwritten() -> None:
    """Python would flush a failed stream again as it exits, and complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
