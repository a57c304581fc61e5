import itertools
import json

import numpy as np
import pytest

from npu_model import Arithmetic, dumps
from npu_model.cli import main
from npu_model.golden import identify
from npu_model.golden.probe import experiments

MODELLED = {
    "exp": ("exact", "ulp_up", "ulp_down"),
    "div": ("exact", "ulp_up", "ulp_down", "reciprocal"),
    "mmad": ("step16", "serial", "tree16"),
    "fused_multiply_add": (False, True),
    "narrowing": ("ieee", "saturate"),
    "subnormals": ("flush", "keep", "keep_add_mul"),
    "hf32_bits": (10, 11),
    "hf32_rounding": ("ties_away", "ties_even", "towards_zero"),
}


def chip(ar, inputs):
    """What each experiment's instruction says, on a chip with this arithmetic."""
    a, b, d = inputs["subnormals"].values()
    return {
        "mmad": ar.matmul_add(0, **inputs["mmad"]),
        "exp": ar.exponential(**inputs["exp"]),
        "div": ar.divide(**inputs["div"]),
        "fusion": ar.multiply_add(**inputs["fusion"]),
        "saturation": ar.narrow(**inputs["saturation"], dtype="float16"),
        "subnormals": np.concatenate([ar.mul(a, b), ar.divide(a, d)]),
        "hf32": ar.matmul_add(0, **inputs["hf32"], operands="hf32"),
    }


def drawn(seed):
    rng = np.random.default_rng(seed)
    return {field: choices[rng.integers(len(choices))] for field, choices in MODELLED.items()}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_mix_of_choices_is_identified(seed):
    inputs = {name: test.inputs for name, test in experiments().items()}
    assert identify(chip(Arithmetic(**drawn(seed)), inputs)).fields == drawn(seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", experiments())
def test_each_choice_has_results_of_its_own(name):
    test = experiments()[name]
    for fields in test.candidates:
        assert identify({name: test.model(Arithmetic(**fields), **test.inputs)}).fields == fields


def test_every_modelled_choice_is_a_candidate():
    candidates = (fields.items() for test in experiments().values() for fields in test.candidates)
    wanted = {(field, choice) for field, choices in MODELLED.items() for choice in choices}
    assert wanted <= set(itertools.chain(*candidates))


def test_results_that_no_model_gives_are_not_forced_into_one():
    y = np.float32(np.exp(np.float64(experiments()["exp"].inputs["x"])))
    y.view(np.int32)[::4] += 2
    found = identify({"exp": y})
    assert (found.fields, found.unmodelled) == ({}, ["exp"])
    assert "64 of 256 values differ from this, the nearest, by up to 2 ulps" in str(found)
    with pytest.raises(ValueError, match="must be 256 values of float32; got 255"):
        identify({"exp": y[1:]})


def test_the_commands_learn_a_chips_arithmetic(tmp_path, capsys):
    folder, fields = tmp_path / "probe", drawn(100)
    assert main(["golden", "--probe", "--out", str(folder)]) == 0
    assert main(["diagnose", "--probe", str(folder)]) == 2
    assert "no results yet" in capsys.readouterr().err
    inputs = {
        name: {
            n: dumps.load(folder / name / "input" / f"{n}.bin", **f) for n, f in e["inputs"].items()
        }
        for name, e in json.loads((folder / "manifest.json").read_text())["cases"].items()
    }
    for name, y in chip(Arithmetic(**fields), inputs).items():
        np.asarray(y).tofile(folder / name / "output" / "y.bin")
    assert main(["diagnose", "--probe", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["arithmetic"] == fields
