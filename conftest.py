"""Shares compiled programs between tests and between runs, and keeps few of them in memory."""

import gc
from pathlib import Path

import jax

jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# Tracing makes many short-lived objects, and the default of 700 collects them far too often.
gc.set_threshold(10_000)

# Every compiled kernel takes a few memory mappings, and a long test adds over a thousand. Linux
# allows a process 65,530, and XLA crashes when they run out.
MOST_MAPPINGS = 40_000
MAPPINGS = Path("/proc/self/maps")


def pytest_runtest_logreport(report):
    may_have_compiled = report.duration > 0.5 and MAPPINGS.exists()
    if may_have_compiled and MAPPINGS.read_bytes().count(b"\n") > MOST_MAPPINGS:
        jax.clear_caches()
        gc.collect()
