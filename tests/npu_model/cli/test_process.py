"""The command as a process: signals, pipes, memory, the home folder, and the compile cache."""

import json
import os
import signal
import sys
import textwrap
import time

import numpy as np
import pytest

from tests.npu_model.cli.processes import outcome, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's devices and limits")

# In place of a command: half a file and half a folder, and then the given work.
IN_MID_WRITE = """
import ctypes, signal
from npu_model import files
from npu_model.cli import process

def main():
    with files.atomic_writer("old") as file, files.atomic_folder("new") as folder:
        file.write(b"half"), file.flush(), (folder / "half").touch()
{}

process.main = main
"""
ENDLESS_NATIVE_CALL = """
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("busy", flush=True)
ctypes.CDLL(None).pause()
"""
ENDLESS_JITTED_CALL = """
import jax
loop = jax.jit(lambda x: jax.lax.while_loop(lambda x: x >= 0, jax.numpy.sqrt, x))
loop(-1.0).block_until_ready()
print("busy", flush=True)
loop(1.0).block_until_ready()
"""
ENDLESS_WRITING = """
import itertools
print("busy", flush=True)
for number in itertools.count():
    (folder / str(number) / "input").mkdir(parents=True)
"""
NO_HOME = dict.fromkeys(["XDG_CACHE_HOME", "XDG_CONFIG_HOME", "JAX_COMPILATION_CACHE_DIR"]) | {
    # Not even root can write under this.
    "HOME": "/dev/null/home",
    "MPLCONFIGDIR": None,
}


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def memory_cap(gib):
    """Thread pools take address space for each core, so the cores are capped too."""
    return (
        "import os, resource; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])\n"
        f"resource.setrlimit(resource.RLIMIT_AS, ({gib} * 2**30,) * 2)"
    )


def start_busy(work, folder, stop, disposition="SIG_DFL"):
    # A test run in the background inherits ignored signals, so the disposition is always set.
    before = f"import signal; signal.signal({stop.value}, signal.{disposition})"
    process = start(before=before + IN_MID_WRITE.format(textwrap.indent(work, " " * 8)), cwd=folder)
    assert process.stdout.readline() == "busy\n"
    time.sleep(0.1)  # So that it has entered the call.
    return process


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "work"),
    [
        (signal.SIGINT, ENDLESS_JITTED_CALL),
        (signal.SIGINT, ENDLESS_WRITING),
        (signal.SIGINT, ENDLESS_NATIVE_CALL),
        (signal.SIGTERM, ENDLESS_NATIVE_CALL),
        (signal.SIGHUP, ENDLESS_NATIVE_CALL),
    ],
    ids=["jitted", "writing", "native", "terminate", "hang up"],
)
def test_a_signal_ends_any_work_and_leaves_nothing_behind(tmp_path, stop, work):
    (tmp_path / "old").write_text("whole")
    process = start_busy(work, tmp_path, stop)
    assert len(os.listdir(tmp_path)) == 3
    process.send_signal(stop)
    assert outcome(process) == (128 + stop, "", [])
    assert contents(tmp_path) == {"old": "whole"}


def test_a_signal_that_the_caller_ignores_stays_ignored(tmp_path):
    process = start_busy(ENDLESS_NATIVE_CALL, tmp_path, signal.SIGHUP, "SIG_IGN")
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGTERM)
    assert outcome(process) == (128 + signal.SIGTERM, "", [])


@pytest.mark.parametrize("command", ["chips", "chips --json", "replay --help"])
def test_a_closed_pipe_is_silent(command):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(*command.split(), stdout=writer)
    os.close(writer)
    assert outcome(process) == (141, None, [])


def test_standard_output_on_a_full_disk():
    with open("/dev/full", "w") as full:
        code, _, lines = outcome(start("chips", stdout=full))
    assert code == 2
    assert lines == ["npu-model: error: cannot write standard output: No space left on device"]


@pytest.mark.parametrize(
    "command", ["chips", pytest.param("estimate matmul --plot p.png", marks=pytest.mark.slow)]
)
def test_a_read_only_home(tmp_path, command):
    code, out, lines = outcome(start(*command.split(), environment=NO_HOME, cwd=tmp_path))
    assert (code, "950PR" in out, lines) == (0, True, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "estimate gdr --size tokens=20480,heads=16",
        "check gdr --size tokens=20480,heads=16",
        "tune softmax --size shape=40,8192,128,axis=1",
        "replay softmax --size shape=40,8192,128,axis=1",
        "golden matmul --size m=10240,k=1024,n=1024 --out cases",
    ],
)
def test_ten_times_the_usual_size_fits_under_a_memory_cap(tmp_path, command):
    assert outcome(start(*command.split(), before=memory_cap(4), cwd=tmp_path))[::2] == (0, [])


@pytest.mark.slow
def test_under_a_memory_cap_a_large_dump_is_refused(tmp_path):
    ones = np.ones((8000, 8), np.float16)
    np.savez(tmp_path / "in.npz", a=ones, b=ones.T)
    with (tmp_path / "c.bin").open("wb") as file:
        file.truncate(2 * 8000**2)
    command = "diagnose matmul --inputs in.npz --observed c.bin"
    code, out, (line,) = outcome(start(*command.split(), before=memory_cap(4), cwd=tmp_path))
    assert (code, out) == (2, "")
    assert "needs about 10.7 GiB of memory, and this process may use 4.0 GiB" in line


@pytest.mark.slow
def test_running_out_of_memory_ends_with_one_line():
    larger = "replay softmax --size shape=8192,16384,axis=1"
    code, out, (line,) = outcome(start(*larger.split(), before=memory_cap(2)))
    assert (code, out, "out of memory" in line) == (2, "", True)


@pytest.mark.parametrize(
    "kernel", ["matmul-leaky-relu", pytest.param("gdr", marks=pytest.mark.slow)]
)
def test_the_report_is_that_of_main_and_nothing_warns(run_json, kernel):
    code, out, lines = outcome(start("replay", kernel, "--json"))
    assert (code, lines) == (0, [])
    assert json.loads(out) == run_json(f"replay {kernel}")


@pytest.mark.slow
def test_a_slow_compile_is_announced_once_and_a_bad_cache_changes_nothing(tmp_path):
    command = ["estimate", "softmax", "--size", "shape=4,8,axis=1"]
    own = {"JAX_COMPILATION_CACHE_DIR": None, "XDG_CACHE_HOME": str(tmp_path)}
    hurry = "from npu_model.cli import output; output.QUIET_SECONDS = 0"
    out, error = start(*command, before=hurry, environment=own).communicate()
    assert (error.count("\n"), "compiling for these sizes" in error) == (1, True)
    entries = list((tmp_path / "npu-model").iterdir())
    for entry in entries:
        entry.write_bytes(b"half")
    assert outcome(start(*command, environment=own)) == (0, out, [])
    assert entries
    unwritable = {"JAX_COMPILATION_CACHE_DIR": "/dev/null/cache"}
    assert outcome(start(*command, environment=unwritable)) == (0, out, [])
