"""Writes `tests/data/released`, which `test_released.py` holds today's code to.

Run it only with a checkout of the release on the path; the README of that folder says how. So it
uses nothing but the released public API.
"""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from flax import nnx

from gdr_jax.nnx import Config, GatedDeltaNet, export_layer
from npu_model import Arithmetic, dumps, estimate, get_chip
from npu_model.cli import main
from npu_model.tile import Builder

LAYER = Config(8, 1, 2, 4, 6)
# Each kernel's smallest useful folder. Of its cases, only the first is kept.
GOLDEN = {
    "gdr": "--size lengths=5,0,3 --size key_heads=1,value_heads=2,key_dim=16,value_dim=16",
    "softmax": "--size shape=2,40,8",
    "matmul": "--size m=8,n=8,k=32,bias=true --format npy",
    "matmul-leaky-relu": "--size m=8,n=8,k=32",
}
PROBED = {
    "mmad": "serial",
    "exp": "ulp_up",
    "div": "reciprocal",
    "fused_multiply_add": True,
    "narrowing": "saturate",
    "subnormals": "keep",
    "hf32_bits": 11,
    "hf32_rounding": "ties_even",
}
SOFTMAX = "golden/softmax/typical"
LONG_COMMANDS = (
    f"diagnose softmax {SOFTMAX}/input --size shape=2,40,8 --array y={SOFTMAX}/input/x.bin",
    "self-check",
)
COMMANDS = (
    "replay softmax",
    "estimate softmax",
    "estimate softmax --template ara_online,ara_recompute",
    "check matmul-leaky-relu --size m=2000,n=2000 --variant no-signal-back",
    "tune softmax --template ara_online",
    "predict times.csv",
    "calibrate times.csv --chip 910B3",
    "diagnose softmax golden/softmax",
    "diagnose --probe probe",
    "golden --probe --out new",
    f"compare {SOFTMAX}/input/x.bin {SOFTMAX}/golden/y.bin --dtype float16",
    "chips",
    *LONG_COMMANDS,
)
# The keys under these are names of cases, stages, constants and so on, which depend on the input.
KEYED_BY_NAME = {
    *("buffer_use", "bytes_per_path", "cases", "constants", "core_time_us", "experiments"),
    *("inputs", "stage_l2_hit_rate", "stage_us", "variants"),
}
TIMES = """id,chip,op,dtype,shape,time_us,pipes_us
small,910B3,add,f16,"{""inputs"":[[64]],""out"":[64]}",3,"{""V"":0.1}"
large,910B3,add,f16,"{""inputs"":[[6400]],""out"":[6400]}",4,
other,910B3,conv,f16,{},5,
"""


def small_program(chip):
    """The cube multiplies two tiles, and a vector core doubles each product."""
    b = Builder(chip)
    a, y = b.input("a", (2, 16, 16), "float16"), b.output("y", (2, 16, 16), "float32")
    products = b.workspace("products", (2, 16, 16), "float32")
    l1, left, right = (b.buffer(m, 256, "float16", memory=m) for m in ("L1", "L0A", "L0B"))
    total, tile = b.buffer("total", 256, "float32", memory="L0C"), b.buffer("tile", 256, "float32")
    with b.cube_core(0), b.stage("multiply"):
        for step in b.repeat(2):
            b.data_copy_nd2nz(l1, a[256 * step], 16, 16)
            b.flag("MTE2", "MTE1")
            b.load_data(left, l1, 1)
            b.load_data(right, l1, 1, transpose=True)
            b.flag("MTE1", "M")
            b.mmad(total, left, right, 16, 16, 16)
            b.flag("M", "FIX")
            b.fixpipe(products[256 * step], total, 16, 16, dst_pitch=16)
            b.cross_core_set_flag(0, mode=2, pipe="FIX")
            b.pipe_barrier("ALL")
    with b.vector_core(0), b.stage("double"):
        for step in b.repeat(2):
            b.cross_core_wait_flag(0, mode=2, pipe="MTE2")
            b.data_copy(tile, products[256 * step], 256)
            b.flag("MTE2", "V")
            b.muls(tile, tile, 2.0, 256)
            b.flag("V", "MTE3")
            b.data_copy(y[256 * step], tile, 256)
            b.flag("MTE3", "MTE2")
    return b.finish(name="small")


def run_json(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*command.split(), "--json"]) in (0, 1), command
    return json.loads(printed.getvalue())


def key_paths(value, name=""):
    """The path of every key in a JSON value, such as `hazards.*.kind`."""
    if isinstance(value, dict) and name not in KEYED_BY_NAME:
        children = list(value.items())
    elif isinstance(value, dict | list):
        children = [("*", x) for x in (value.values() if isinstance(value, dict) else value)]
    else:
        return set()
    below = {f"{key}.{path}" for key, child in children for path in key_paths(child, key)}
    return below | {key for key, _ in children if key != "*"}


def arrays_of(folder, entries):
    """The arrays of one folder of a case, read as its manifest describes them."""
    forms = {name: (entry["dtype"], entry["shape"]) for name, entry in entries.items()}
    return dumps.load_all(folder, expected=forms)


def write_golden(kernel, folder):
    run_json(f"golden {kernel} {GOLDEN[kernel]} --out {folder}")
    manifest = json.loads((folder / "manifest.json").read_text())
    first, *others = manifest["cases"]
    for name in others:
        shutil.rmtree(folder / name)
        del manifest["cases"][name]
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
    shutil.copytree(folder / first / "golden", folder / first / "output", dirs_exist_ok=True)


def write_probe(folder):
    cases, chip = run_json(f"golden --probe --out {folder}")["cases"], Arithmetic(**PROBED)
    instructions = {
        "mmad": lambda a, b: chip.matmul_add(0, a, b),
        "exp": chip.exponential,
        "div": chip.divide,
        "fusion": chip.multiply_add,
        "saturation": lambda x: chip.narrow(x, "float16"),
        "subnormals": lambda a, b, d: np.concatenate([chip.mul(a, b), chip.divide(a, d)]),
        "hf32": lambda a, b: chip.matmul_add(0, a, b, operands="hf32"),
    }
    for name, entry in cases.items():
        inputs = arrays_of(folder / name / "input", entry["inputs"])
        dumps.save(folder / name / "output" / "y.bin", instructions[name](**inputs))


def write_layer(path):
    layer = GatedDeltaNet(LAYER, rngs=nnx.Rngs(1))
    x = np.random.default_rng(0).standard_normal((1, 5, 8), np.float32)
    groups = {
        "parameters": nnx.to_pure_dict(nnx.state(layer)),
        "qwen3_5": export_layer(layer, family="qwen3_5"),
        "qwen3_next": export_layer(layer, family="qwen3_next"),
        "call": {"x": x, "y": layer(x)},
    }
    np.savez(path, **{f"{group}/{n}": x for group, own in groups.items() for n, x in own.items()})


def write_all(folder):
    (folder / "times.csv").write_text(TIMES)
    run_json(f"calibrate {folder / 'times.csv'} --chip 910B3 --out {folder / 'chip.toml'}")
    estimate(small_program(get_chip(folder / "chip.toml"))).save_trace(folder / "trace.json")
    (folder / "golden").mkdir()
    for kernel in GOLDEN:
        write_golden(kernel, folder / "golden" / kernel)
    write_probe(folder / "probe")
    write_layer(folder / "layer.npz")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copytree(folder, scratch, dirs_exist_ok=True)
        keys = {command: sorted(key_paths(run_json(command))) for command in COMMANDS}
    chips = {chip["name"]: list(chip["constants"]) for chip in run_json("chips")["chips"]}
    for name, value in {"json_keys": keys, "chip_constants": chips}.items():
        (folder / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


if __name__ == "__main__":
    write_all(Path(sys.argv[1]).resolve())
