"""Runs every command that has a size at its usual size and at ten times that, under a memory cap.

    python benchmarks/command_memory.py [--cap GIB] [--only TEXT]

The cap is on address space, as with `ulimit -v`, so this needs Linux. A command passes if it gives
its answer, or refuses with one line. The script exits with 1 if any does neither.
"""

import argparse
import csv
import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from ascendc_speed import add
from command_speed import IMPORT, TABLE
from timing import print_table, processor_name

RMS_NORM = """
import jax

def rms_norm(x):
    wide = x.astype("float32")
    return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)
"""
# A bug that no known fault explains is the worst case for diagnose, which then tries them all.
GDR_DUMP = """
import sys
import numpy as np
import gdr_jax
from gdr_jax.diagnosis.cases import random_inputs

inputs = random_inputs(gdr_jax.Problem((int(sys.argv[1]),), 16, 16, 128, 128))
out, state = (x.astype(np.float16) for x in gdr_jax.KERNEL.definition(**inputs))
out[1000, 5] = out[999, 5]
np.savez("dump.npz", **inputs, out=out, final_state=state)
"""


def sizes(kernel, times):
    return {
        "gdr": f"tokens={2048 * times},heads=16",
        "softmax": f"shape={4 * times},8192,128,axis=1",
        "matmul": f"m={1024 * times},k=1024,n=1024",
        "matmul-leaky-relu": f"m={1024 * times},k=1024,n=1024",
    }[kernel]


def on_a_kernel(command, kernel, *options):
    return lambda folder, times: [command, kernel, "--size", sizes(kernel, times), *options]


def diagnose_gdr(folder, times):
    subprocess.run([sys.executable, "-c", GDR_DUMP, str(2048 * times)], cwd=folder, check=True)
    return ["diagnose", "gdr", "dump.npz"]


def save_rms_norm(folder, times):
    x = np.random.default_rng(0).standard_normal((256 * times, 4096), np.float32).astype(np.float16)
    wide = x.astype(np.float32)
    right = wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)
    out = right.astype(np.float16)
    out[100, -16:] = 0
    np.savez(folder / "dump.npz", x=x, out=out)
    np.save(folder / "right.npy", right)


def diagnose_a_function(folder, times):
    save_rms_norm(folder, times)
    (folder / "mine.py").write_text(RMS_NORM)
    return ["diagnose", "mine.py:rms_norm", "dump.npz"]


def compare(folder, times):
    save_rms_norm(folder, 4 * times)
    return ["compare", "dump.npz:out", "right.npy", "--all-standards"]


def on_a_profile(command):
    """The published rows for the 910B1. Each further copy has other sizes, so none is reused."""

    def copy(row, number):
        grown = re.sub(r"(?<=:)\d+", lambda x: str(int(x[0]) + 16 * number), row["shape"], count=1)
        return row | {"id": f"{row['id']}-{number}", "shape": grown}

    def arguments(folder, times):
        with TABLE.open(encoding="utf-8", newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["chip"] == "910B1"]
        with (folder / "table.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(copy(row, number) for number in range(times) for row in rows)
        return [command, "table.csv", "--chip", "910B1"]

    return arguments


KERNELS = ("gdr", "softmax", "matmul", "matmul-leaky-relu")
CASES = {
    "run": lambda folder, times: add(folder, 40, 312 * times)[2:],
    **{f"{c} {k}": on_a_kernel(c, k) for c in ("estimate", "check", "tune") for k in KERNELS},
    **{f"replay {k}": on_a_kernel("replay", k) for k in KERNELS},
    "replay gdr --execute": on_a_kernel("replay", "gdr", "--execute"),
    **{f"golden {k}": on_a_kernel("golden", k, "--out", "cases") for k in KERNELS},
    "diagnose gdr": diagnose_gdr,
    "diagnose, a function": diagnose_a_function,
    "compare": compare,
    "predict": on_a_profile("predict"),
    "calibrate": on_a_profile("calibrate"),
}


def measure(arguments, folder, cap):
    """The peak resident memory in GiB, the CPU seconds, and how the process ended."""

    def limit():
        # Thread pools take address space for each core, so the cores are capped too.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        resource.setrlimit(resource.RLIMIT_AS, (int(cap * 2**30),) * 2)

    options = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], preexec_fn=limit, **options) as process:
        lines = [line for line in process.stderr if ": compiling " not in line]
        _, status, usage = os.wait4(process.pid, 0)
    code = os.waitstatus_to_exitcode(status)
    if code in (0, 1) and not lines:
        ending = "answers"
    elif code == 2 and len(lines) == 1:
        ending = "runs out of memory" if "out of memory" in lines[0] else "refuses"
    else:
        ending = f"fails with {code}"
    print(*lines[-3:], sep="", end="", file=sys.stderr)
    return usage.ru_maxrss / 2**20, usage.ru_utime + usage.ru_stime, ending


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=float, default=4, help="in GiB")
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    options = parser.parse_args()
    unit, rows, endings = measure(IMPORT, None, options.cap)[0], [], set()
    for name in (name for name in CASES if options.only in name):
        row = [name]
        for times in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                arguments = ["-m", "npu_model", *CASES[name](Path(folder), times)]
                peak, seconds, ending = measure(arguments, folder, options.cap)
            row += [f"{peak:.2f}", f"{peak / unit:.1f}", f"{seconds:.0f}", ending]
            endings.add(ending)
        print(*row, sep="  ", file=sys.stderr)
        rows.append(row)
    print(f"{processor_name()}; a cap of {options.cap:g} GiB; import jax takes {unit:.2f} GiB\n")
    columns = ("GiB", "over import jax", "CPU s", "ending")
    print_table(("command", *columns, *(f"10x: {each}" for each in columns)), rows)
    return int(not endings <= {"answers", "refuses"})


if __name__ == "__main__":
    sys.exit(main())
