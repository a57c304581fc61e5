"""What was released keeps working: its stored files, names, options, constants and JSON keys."""

import ast
import json
import re
import shutil
import tomllib

import numpy as np
import pytest
from flax import nnx

from gdr_jax.nnx import GatedDeltaNet, export_layer
from npu_model import estimate, get_chip
from npu_model.cli.job import load_kernel
from npu_model.golden import diagnose_folder, identify_folder
from tests import released
from tests.datasets import data_path, load_arrays, read_text
from tests.public_api import listed

FOLDER = data_path("released")


def test_chip_file_1_opens_with_every_value_and_source():
    saved, chip = tomllib.loads(read_text("released/chip.toml")), get_chip(FOLDER / "chip.toml")
    loaded = json.loads(json.dumps(chip.to_dict()))["constants"]
    assert (saved["format_version"], chip.name, chip.calibrated) == (1, "910B3", True)
    entries = saved["constants"] | saved["inherited"]
    assert {name: loaded.get(name) for name in entries} == entries


@pytest.mark.parametrize("kernel", released.GOLDEN)
def test_golden_folder_1_opens_with_its_tiling_and_is_still_bit_equal(kernel):
    folder = FOLDER / "golden" / kernel
    ((name, entry),) = json.loads((folder / "manifest.json").read_text())["cases"].items()
    found = diagnose_folder(load_kernel(kernel), folder)
    assert (list(found.cases), found.not_run, found.verdict) == ([name], (), "bit-equal")
    assert set(found.worst.findings) == set(entry["outputs"])
    assert entry["tiling"].items() <= found.worst.to_dict()["tiling"].items()


def test_probe_folder_1_opens_with_every_experiment():
    found = identify_folder(FOLDER / "probe")
    assert (found.fields, found.unmodelled) == (released.PROBED, [])


def comparable(trace):
    """A trace without its times and its line numbers, and then those times."""
    events = json.loads(re.sub(r"\.py:\d+", ".py", trace))
    times = [event.pop(key, 0) for event in events["traceEvents"] for key in ("ts", "dur")]
    return events, times


def test_trace_1_of_the_same_program_has_the_same_content(tmp_path):
    program = released.small_program(get_chip(FOLDER / "chip.toml"))
    estimate(program).save_trace(tmp_path / "trace.json")
    events, times = comparable((tmp_path / "trace.json").read_text())
    old_events, old_times = comparable(read_text("released/trace.json"))
    assert events == old_events
    assert times == pytest.approx(old_times, abs=2e-6)  # They are written with six decimals.


def saved_layer(group):
    arrays = load_arrays("released/layer.npz")
    return {name.partition("/")[2]: x for name, x in arrays.items() if name.startswith(f"{group}/")}


def test_the_layers_parameters_keep_their_names_shapes_and_meaning():
    graph, state = nnx.split(
        nnx.eval_shape(lambda: GatedDeltaNet(released.LAYER, rngs=nnx.Rngs(0)))
    )
    parameters, call = saved_layer("parameters"), saved_layer("call")
    shapes = {name: (x.shape, x.dtype) for name, x in nnx.to_pure_dict(state).items()}
    assert shapes == {name: (x.shape, x.dtype) for name, x in parameters.items()}
    nnx.replace_by_pure_dict(state, parameters)
    layer = nnx.merge(graph, state)
    # Some hundred float32 roundings of values near 1.
    np.testing.assert_allclose(
        nnx.jit(GatedDeltaNet.__call__)(layer, call["x"]), call["y"], atol=1e-5
    )
    for family in ("qwen3_5", "qwen3_next"):
        exported = {name: np.asarray(x) for name, x in export_layer(layer, family=family).items()}
        np.testing.assert_equal(exported, saved_layer(family))


def parameters_of(signature):
    """The names that may be given by position, and the default of each name (None if required)."""
    args = ast.parse(f"def f({signature}: ...".replace("<factory>", "...")).body[0].args
    positional = [each.arg for each in args.posonlyargs + args.args]
    defaults = [*[None] * (len(positional) - len(args.defaults)), *args.defaults, *args.kw_defaults]
    names = [*positional, *(each.arg for each in args.kwonlyargs)]
    found = {name: x and ast.unparse(x) for name, x in zip(names, defaults, strict=True)}
    starred = {"*": args.vararg, "**": args.kwarg}
    return positional, found | {stars: "" for stars, each in starred.items() if each}


def only_gains_options(old, new):
    """Whether every call that suits the signature `old` means the same under `new`."""
    (old_order, before), (new_order, now) = parameters_of(old), parameters_of(new)
    return (
        new_order[: len(old_order)] == old_order
        and all(name in now and default in (None, now[name]) for name, default in before.items())
        and all(default is not None for name, default in now.items() if name not in before)
    )


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ("a, b=1, d=0, *, c=2, e=3, **more)", True),
        ("a=0, b=1, c=2, **more)", True),
        ("a, d=0, b=1, *, c=2, **more)", False),
        ("a, b=5, *, c=2, **more)", False),
        ("a, b=1, *, c=2, e, **more)", False),
        ("a, b=1, **more)", False),
        ("a, b=1, *, c=2)", False),
    ],
)
def test_what_counts_as_gaining_options(new, allowed):
    assert only_gains_options("a, b=1, *, c=2, **more)", new) == allowed


def test_released_names_and_flags_remain_and_only_gain_options():
    def signatures(lines):
        return {name: signature for name, _, signature in (line.partition("(") for line in lines)}

    old, now = signatures(read_text("released/public_api.txt").splitlines()), signatures(listed())
    assert [name for name in old if name not in now] == []
    changed = [n for n in old if old[n] and not (now[n] and only_gains_options(old[n], now[n]))]
    assert changed == []


def test_released_chip_constants_remain():
    for chip, names in json.loads(read_text("released/chip_constants.json")).items():
        assert set(names) - {constant.name for constant in get_chip(chip).constants} == set(), chip


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(each, id=each, marks=[pytest.mark.slow] * (each in released.LONG_COMMANDS))
        for each in released.COMMANDS
    ],
)
def test_json_keeps_its_keys(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "released"))
    printed = released.run_json(command)
    keys = json.loads(read_text("released/json_keys.json"))[command]
    assert (printed["format_version"], set(keys) - released.key_paths(printed)) == (1, set())
