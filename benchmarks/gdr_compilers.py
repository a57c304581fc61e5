"""Compiles the gated delta rule for TPUs and an H100 with no device, and prints static figures.

They are the compilers' counts and estimates, not times. It exits with 1 if any of this library's
paths does not compile. It needs Linux's `unshare`, and

    pip install "jax[tpu]"                                          # for v5e, v6e and v7
    pip install jax-cuda13-plugin jax-cuda13-pjrt nvidia-cuda-nvcc  # for h100

MaxText and tokamax are compiled too where they are installed. Only one process on a machine can
load libtpu at a time.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import compiler_output
from timing import print_table

TPUS = ("v5e", "v6e", "v7")
TARGETS = (*TPUS, "h100")
OURS = {"xla": TARGETS, "pallas_tpu": TPUS, "pallas_gpu": ("h100",)}
PEERS = {"maxtext": TARGETS, "tokamax": ("v6e", "v7")}
KERNELS = ("pallas_tpu", "pallas_gpu", "tokamax")
CALLS = {
    "plain": "no options",
    "packed": "segment_ids and the L2 norm",
    "sequences": "cu_seqlens with a state for each of 8 sequences",
}
# libtpu otherwise asks a cloud metadata server which machine it is on.
NO_DEVICE = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_LOG_DIR": "disabled",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
# A network namespace with nothing in it. Only root can make one without a user namespace.
NO_NETWORK = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]


def compile_without_network(job, folder):
    """Runs `gdr_programs.compile_job` in a process of its own. This one never imports JAX."""
    variables = os.environ | NO_DEVICE
    # Dumps are slow for a program of many ops, so only those with kernels make them.
    if job["path"] in KERNELS and job["target"] == "h100":
        variables |= {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_TO": str(folder)}
        variables["XLA_FLAGS"] = f"--xla_dump_to={folder} --xla_dump_emitter_re=.*"
    elif job["path"] in KERNELS:
        variables["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true"
    here = Path(__file__).resolve().parent
    start = f"import sys; sys.path[:0] = {[str(here), str(here.parent)]!r}; import gdr_programs"
    code = f"{start}; gdr_programs.compile_job(**{job!r}, folder={str(folder)!r})"
    command = [*NO_NETWORK, sys.executable, "-c", code]
    child = subprocess.run(command, env=variables, capture_output=True, text=True)
    if not (folder / "program.json").exists():
        raise RuntimeError(child.stderr[-2000:] or f"the compiler ended with {child.returncode}")
    return json.loads((folder / "program.json").read_text())


def tpu_figures(work, folder):
    listings = [
        (compiler_output.kernel_listing(folder, x), runs)
        for x, runs in work
        if x.target == "tpu_custom_call"
    ]
    in_kernels = sum(runs * compiler_output.bundles_run(listing) for listing, runs in listings)
    around = sum(runs * x.cycles for x, runs in work)
    return {
        "M cycles": f"{(around + in_kernels) / 1e6:.1f}",
        "of them in kernels": f"{in_kernels / 1e6:.1f}",
    }


def gpu_figures(work, folder):
    (nvidia, *_) = importlib.util.find_spec("nvidia").submodule_search_locations
    ptxas, files = next(Path(nvidia).glob("*/bin/ptxas")), list(folder.rglob("*.ptx"))
    instructions = map(compiler_output.tensor_core_instructions, files)
    spills = (compiler_output.spilled_bytes(ptx, ptxas) for ptx in files)
    return {
        "launches and copies": sum(runs for x, runs in work if not x.opcode.endswith("-done")),
        "tensor-core instructions": sum(instructions) if files else "-",
        "spills, bytes": sum(spills) if files else "-",
    }


def measure(job):
    """One program's figures, by column."""
    with tempfile.TemporaryDirectory() as name:
        program = compile_without_network(job, Path(name))
        work = list(compiler_output.executed(compiler_output.parse_hlo(program["hlo"])))
        has_kernel = any(x.target.startswith(("tpu_custom_call", "mosaic_gpu")) for x, _ in work)
        if job["path"] in KERNELS and not has_kernel:
            raise RuntimeError("the compiled program holds no kernel")
        figures = (tpu_figures if job["target"] in TPUS else gpu_figures)(work, Path(name))
    traffic = sum(runs * compiler_output.traffic_bytes(x) for x, runs in work)
    return figures | {
        "traffic, MiB": f"{traffic / 2**20:,.0f}",
        "temporaries, MiB": f"{program['temporary_bytes'] / 2**20:,.0f}",
    }


def report(target, paths, options):
    """Prints one target's table, and returns the paths that failed."""
    found, failed = {}, []
    for path in paths:
        job = {"target": target, "path": path, "call": options.call}
        job |= {"shape": options.shape, "dtype": options.dtype}
        print(f"compiling {path} for {target}", file=sys.stderr, flush=True)
        try:
            passes = (False,) if options.forward_only else (False, True)
            found[path] = [measure(job | {"backward": backward}) for backward in passes]
        except (RuntimeError, ValueError) as error:
            print(f"{path} failed for {target}: {error}\n")
            failed.append(path)
    if found:
        columns = list(next(iter(found.values()))[0])
        rows = [
            [path, *(" / ".join(str(figures[column]) for figures in both) for column in columns)]
            for path, both in found.items()
        ]
        print_table([target, *columns], rows)
        print(flush=True)
    return failed


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    calls = "\n".join(f"{name}: {meaning}" for name, meaning in CALLS.items())
    parser.add_argument("--target", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--path", nargs="+", choices=[*OURS, *PEERS], help="default: all installed")
    parser.add_argument("--call", choices=CALLS, default="plain", help=calls)
    parser.add_argument(
        "--shape", nargs=5, type=int, default=[1, 8192, 16, 32, 128],
        metavar=("B", "T", "H", "Hv", "D"),
    )  # fmt: skip
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--forward-only", action="store_true", help="skip forward + backward")
    options = parser.parse_args()
    peers = [name for name in PEERS if options.call == "plain" and importlib.util.find_spec(name)]
    if absent := set(options.path or ()) - {*OURS, *peers}:
        parser.error(f"a peer must be installed, and takes only --call plain; got {sorted(absent)}")
    options.path = options.path or [*OURS, *peers]
    return options


def main():
    options = parse_options()
    if subprocess.run([*NO_NETWORK, "true"]).returncode:
        raise SystemExit("nothing was compiled: the compilers run only without a network")
    passes = "forward" if options.forward_only else "forward / forward + backward"
    print("B = {}, T = {}, {} key and {} value heads of {},".format(*options.shape), end=" ")
    print(f"{options.dtype}, {CALLS[options.call]}. Compiler estimates, {passes}.\n", flush=True)
    failed = set()
    for target in options.target:
        paths = [path for path in options.path if target in (OURS | PEERS)[path]]
        failed.update(report(target, paths, options))
    return int(bool(failed & OURS.keys()))


if __name__ == "__main__":
    sys.exit(main())
