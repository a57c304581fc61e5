"""The real kernel's dumps, right and wrong. Each shape costs several compiles."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

from gdr_jax import KERNEL, Problem, default_tiling
from gdr_jax.diagnosis.cases import random_inputs
from gdr_jax.diagnosis.guide import DeltaRuleGuide
from npu_model import EXACT, diagnose
from npu_model.diagnosis.verdicts import Diagnoser
from npu_model.kernel.guide import native
from tests.gdr_jax.goldens import GOLDEN_CASES, load_golden

WITHOUT_FAULTS = dataclasses.replace(KERNEL, faults={})
BUGS = {
    "bug_scratch": ("scratch_overflow", "T", {"token": "1-15"}),
    "bug_cast": ("cast_in_place", "beta", {"token": "36-63"}),
    "bug_row_overrun": ("row_overrun", "out", {"head": "0", "column": "0-7"}),
    "bug_stale_upper": ("stale_upper", "T", {"chunk": "1"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_a_real_bug_is_named_from_its_outputs(name):
    inputs, dump = load_golden(name)
    found = diagnose(KERNEL, inputs, (dump["out"], dump["final_state"]))
    assert (found.verdict, found.fault, found.stage) == ("bug", *BUGS[name][:2])


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_a_real_bugs_intermediates_give_its_stage(name):
    (inputs, dump), (_, stage, extent) = load_golden(name), BUGS[name]
    found = diagnose(WITHOUT_FAULTS, inputs, dump)
    assert found.stage == stage
    assert extent.items() <= found.extent.items()


@pytest.mark.slow
@pytest.mark.parametrize("name", GOLDEN_CASES)
def test_no_golden_is_a_bug(name):
    inputs, dump = load_golden(name)
    diagnoser = Diagnoser(WITHOUT_FAULTS, inputs)
    assert diagnoser.diagnose((dump["out"], dump["final_state"])).verdict == "bit-equal"
    assert diagnoser.diagnose((dump["out_serial"], dump["final_state_serial"])).verdict != "bug"


PACKED = Problem((140, 0, 70), 2, 4, 16, 16)


def test_places_and_pieces_of_packed_sequences():
    tiling = dataclasses.replace(default_tiling(PACKED), cores=3)
    guide = DeltaRuleGuide(random_inputs(PACKED), tiling, EXACT)
    place = guide.locate("out", tuple(np.array([[205], [3], [9]])))
    words = {"sequence": 2, "head": 3, "chunk": 1, "token": 205, "column": 9, "tile": 0, "core": 2}
    assert {word: x.item() for word, x in place.items()} == words
    assert guide.unwritten("final_state").ravel().tolist() == [False, True, False]
    gathered = guide.gather({"chunk2_head1_T": np.ones(144), "G": np.ones((210, 4))})
    assert (gathered["T"].count(), gathered["T"][2, 1, :12, :12].sum()) == (144, 144)
    assert gathered["G"].count(axis=(1, 2)).tolist() == [256, 256, 48, 256, 24]
    with pytest.raises(ValueError, match=r"chunk2_T must be \[C, C\] = \(12, 12\)"):
        guide.gather({"chunk2_T": np.ones((13, 13))})
    with pytest.raises(ValueError, match="the chunk of chunk5_T must be from 0 to 4"):
        guide.gather({"chunk5_T": np.ones((64, 64))})


@pytest.fixture(scope="module")
def packed():
    inputs = random_inputs(PACKED, decay=(0.002, 0.05)) | {"scale": 0.4}
    inputs["key"] *= np.float16(0.9)
    return Diagnoser(KERNEL, inputs, arithmetic=native(EXACT)), inputs


@pytest.mark.slow
@pytest.mark.parametrize("name", list(KERNEL.faults)[4:])
def test_each_slip_is_named(packed, name):
    diagnoser, inputs = packed
    dump = KERNEL.faults[name].outputs(inputs, arithmetic=native(EXACT))
    found = diagnoser.diagnose(dump)
    # Faults that leave only NaN cannot be told apart.
    named = [found.fault, *found.also_fits] if np.isnan(dump["out"]).all() else [found.fault]
    assert found.verdict == "bug"
    assert name in named


@pytest.mark.slow
def test_an_empty_sequences_state_may_hold_anything(packed):
    diagnoser, inputs = packed
    out, state = map(np.array, KERNEL.definition(**inputs))
    state[1] = np.nan
    for dtype in (np.float16, ml_dtypes.bfloat16):
        assert diagnoser.diagnose((out.astype(dtype), state.astype(dtype))).verdict == "rounding"


@pytest.mark.slow
def test_a_wrong_state_is_not_blamed_on_the_next_chunk(packed):
    _, inputs = packed
    options = {"arithmetic": native(EXACT), "names": ["Vn", "S", "final_state", "out"]}
    s = np.array(KERNEL.run_stages(**inputs, **options)["S"])
    s[0, 1, 3] = 0
    dump = KERNEL.run_stages(**inputs, **options, given={"S": s})
    found = diagnose(WITHOUT_FAULTS, inputs, dump, arithmetic=native(EXACT))
    assert found.findings["Vn"].verdict == "bug"
    assert (found.stage, found.place["index"][:3]) == ("S", (0, 1, 3))
