"""Times `--help`, `replay gdr` with an empty and a filled compile cache, and `predict`.

    python benchmarks/command_speed.py

Each is also given as a ratio to `python -c "import jax"` in the same run, which carries over to
other machines better than the seconds do.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import print_table, processor_name

ROUNDS = 3
IMPORT, HELP = ["-c", "import jax"], ["-m", "npu_model", "--help"]
REPLAY = ["-m", "npu_model", "replay", "gdr"]
TABLE = Path(__file__).parent.parent / "tests/data/timings/published.csv"
PREDICT = ["-m", "npu_model", "predict", str(TABLE)]


def seconds(arguments: list[str], environment: dict[str, str]) -> tuple[float, float]:
    """Wall time and CPU time."""
    before, begun = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
    wall, after = time.perf_counter() - begun, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    turns = {'python -c "import jax"': IMPORT, "--help": HELP, "replay gdr, warm": REPLAY}
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode, so the checkout gets some too.
        ignored = ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
        environment = {name: value for name, value in os.environ.items() if name not in ignored}
        environment["XDG_CACHE_HOME"] = folder
        cold = seconds(REPLAY, environment)
        rounds = [[seconds(each, environment) for each in turns.values()] for _ in range(ROUNDS)]
        predicting = seconds(PREDICT, environment)
    best = dict(zip(turns, map(min, zip(*rounds, strict=True)), strict=True))
    best["replay gdr, cold"] = cold
    best["predict, the published table"] = predicting
    unit = next(iter(best.values()))[0]
    print(
        f"{processor_name()}, {os.cpu_count()} cores; best of {ROUNDS}, or one for the last two\n"
    )
    print_table(
        ("command", "wall s", "CPU s", "wall / import jax"),
        [(n, f"{wall:.2f}", f"{cpu:.2f}", f"{wall / unit:.2f}") for n, (wall, cpu) in best.items()],
    )


if __name__ == "__main__":
    main()
