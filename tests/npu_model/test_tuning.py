import dataclasses
import io
import itertools
import json
import math
import random
import re
import shlex
import time

import numpy as np
import pytest

import gdr_jax
import softmax_jax
import streamk_jax
from examples import rmsnorm
from npu_model import estimate, get_chip, progress, replay, tune
from npu_model.cli import main
from npu_model.tuning import search, tuner
from npu_model.tuning.search import Forecast, screened, with_inputs_in_l2
from streamk_jax import KERNEL, Problem, Tiling

CHIP = get_chip("950PR", cube_cores=2)
PROBLEM = Problem(256, 384, 1024, "float16")
OWN = [
    Tiling(2, rows, cols, 64, 1024, 128, scheduler=scheduler)
    for (rows, cols), scheduler in itertools.product(
        [(32, 64), (128, 64), (128, 128), (256, 128)], ["data_parallel", "catlass"]
    )
]
TOO_DEEP = Tiling(2, 256, 256, 256, 1024, 256)


def simulated_us(kernel, problem, chip, tiling):
    return estimate(kernel.build_program(problem, chip=chip, tiling=tiling)).time_us


@pytest.fixture(scope="module")
def truth():
    return {tiling: simulated_us(KERNEL, PROBLEM, CHIP, tiling) for tiling in OWN}


@pytest.fixture
def screening(monkeypatch):
    monkeypatch.setattr(tuner, "SMALL_SPACE", 0)


def test_a_small_space_is_ranked_as_by_exhaustive_simulation(truth):
    found = tune(KERNEL, PROBLEM, chip=CHIP, top=3, tilings=[TOO_DEEP, *OWN, OWN[0]])
    assert isinstance(found, list)
    assert [(c.tiling, c.time_us) for c in found] == sorted(truth.items(), key=lambda x: x[1])[:3]
    assert (found.ranked, found.simulated) == (8, 8)
    assert found[0].buffer_use == found[0].estimate.buffer_use
    ((choice, reason),) = found.misfits
    assert choice == vars(TOO_DEEP)
    assert "131072 bytes of L0A" in reason
    text = str(found)
    assert f"{found[0].time_us:,.1f}" in text
    assert reason in " ".join(text.split())
    assert json.loads(json.dumps(found.to_dict()))["candidates"][0]["simulated"]


@pytest.mark.usefixtures("screening")
def test_screening_skips_tilings_and_keeps_the_winner(truth):
    found = tune(KERNEL, PROBLEM, chip=CHIP, top=1, tilings=[*OWN, TOO_DEEP], effort=math.inf)
    assert found[0].time_us == min(truth.values())
    assert found.simulated < found.ranked == 8
    assert [choice for choice, _ in found.misfits] == [vars(TOO_DEEP)]
    assert f"simulated {found.simulated} of them" in str(found)


@pytest.mark.usefixtures("screening")
def test_with_little_effort_the_winner_is_simulated_and_the_rest_forecast(truth):
    found = tune(KERNEL, PROBLEM, chip=CHIP, top=100, tilings=OWN, effort=0.01)
    assert [c.time_us for c in found] == sorted(c.time_us for c in found)
    assert found[0].estimate.time_us == truth[found[0].tiling]
    assert (len(found), found[-1].estimate) == (8, None)
    assert any(c.limiting_pipe is None for c in found), "screening has a budget too"
    assert any(line.endswith("  ~") for line in str(found).splitlines())


@pytest.mark.usefixtures("screening")
def test_no_forecast_wins_over_a_simulated_time(truth, monkeypatch):
    monkeypatch.setattr(search, "SIMULATION_WORK", 1)
    slowest_first = sorted(OWN, key=truth.get, reverse=True)
    kernel = dataclasses.replace(KERNEL, tilings=lambda problem, chip: slowest_first)
    found = tune(kernel, PROBLEM, chip=CHIP)
    assert (found.simulated, found[0].time_us) == (1, max(truth.values()))


@pytest.mark.usefixtures("screening")
def test_the_ranking_does_not_depend_on_the_clock(monkeypatch):
    def ranking():
        return tune(KERNEL, PROBLEM, chip=CHIP, tilings=OWN, effort=0.02).to_dict()

    quick, hours = ranking(), itertools.count(step=3600)
    for clock in ("process_time", "monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, hours.__next__)
    assert ranking() == quick
    assert 1 < quick["simulated"] < 8


def test_a_forecast_learns_what_each_field_costs():
    sides, names = (32, 64, 128), ("data_parallel", "catlass")
    listed = [Tiling(2, side, 64, 64, 64, 64, scheduler=name) for side in sides for name in names]
    priors = np.repeat([4.0, 2.0, 1.0], 2)
    true = priors * np.tile([1, 2], 3)
    guesses, uncertainty = Forecast(listed).of(dict(enumerate(true[:4])), priors)
    np.testing.assert_allclose(guesses, true, rtol=0.03)
    assert uncertainty[4:].min() > 3 * uncertainty[:4].max()


@pytest.mark.usefixtures("screening")
def test_exhaustive_simulates_everything():
    assert tune(KERNEL, PROBLEM, chip=CHIP, top=1, tilings=OWN[:3], exhaustive=True).simulated == 3


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 18))]
)
def test_no_tiling_beats_its_floor(seed):
    rng = random.Random(seed)
    chip = get_chip(["950PR", "910B3", "310P3"][seed % 3], cube_cores=rng.choice([2, 3, 5]))
    sizes = [rng.choice([8, 200, 512, 1000]) for _ in "mn"] + [rng.choice([64, 1000, 8192])]
    kind = rng.choice([Problem, streamk_jax.FusedProblem])
    problem = kind(*sizes, "float16", *(rng.random() < 0.5 for _ in range(4)))
    for tiling in rng.sample(list(KERNEL.tilings(problem, chip)), 4):
        sample = KERNEL.sample(problem, chip, tiling)
        program = KERNEL.build_program(sample.problem, chip=chip, tiling=sample.tiling)
        floor_us = screened(sample, estimate(with_inputs_in_l2(program))).floor_us
        share = floor_us / simulated_us(KERNEL, problem, chip, tiling)
        # The sample has no sum over slices of K, so only an unsplit tiling's floor is near.
        assert 0.1 * (tiling.scheduler == "data_parallel") < share <= 1, (problem, tiling)


@pytest.mark.parametrize("transposed", [False, True], ids=["rows of b", "rows of a"])
def test_a_sample_pays_for_the_unaligned_rows_of_the_whole_operand(transposed):
    chip, tiling = get_chip("910B2", cube_cores=1), Tiling(1, 128, 128, 64, 1024, 256)

    def sampled_and_simulated_us(length):
        sizes = (length, 128) if transposed else (128, length)
        problem = Problem(*sizes, 1024, "float16", trans_a=transposed)
        sample = KERNEL.sample(problem, chip, tiling)
        tile = KERNEL.build_program(sample.problem, chip=chip, tiling=sample.tiling)
        whole = KERNEL.build_program(problem, chip=chip, tiling=tiling)
        serial_us = screened(sample, estimate(with_inputs_in_l2(tile))).serial_us
        return np.array([serial_us, estimate(with_inputs_in_l2(whole)).time_us])

    sampled, simulated = sampled_and_simulated_us(508) / sampled_and_simulated_us(512)
    assert simulated > 1.3
    assert sampled == pytest.approx(simulated, rel=0.15)


@pytest.mark.parametrize("chip", ["950PR", "910B1", "310P3"])
@pytest.mark.parametrize("size", [4096, 8192])
def test_a_large_matmul_has_500_legal_tilings_over_all_schedulers(size, chip):
    problem, chip = Problem(size, size, size, "float16"), get_chip(chip)
    listed = list(KERNEL.tilings(problem, chip))
    assert len(set(listed)) == len(listed) >= 500
    assert {tiling.scheduler for tiling in listed[5:]} == set(streamk_jax.SCHEDULERS)
    for tiling in listed:
        streamk_jax.tiling.tiles.check_tiling(problem, tiling, chip)


def test_softmax_says_why_other_templates_do_not_fit():
    problem, chip = softmax_jax.Problem((1, 4096, 16), 1, "float32"), get_chip("950PR")
    found = tune(softmax_jax.KERNEL, problem, chip=chip, top=100)
    reasons = {choice["template"]: reason for choice, reason in found.misfits}
    assert {c.tiling.template for c in found} == {"ara_recompute", "ara_online"}
    assert "bytes of UB" in reasons["ara_full_load"]
    assert "needs the last axis" in reasons["ar_full_load"]
    assert found.default.tiling == softmax_jax.default_tiling(problem, chip)
    assert found.default in found


@pytest.mark.parametrize("job", ["matmul --size m=32,n=16,k=16", "softmax --size shape=1,512,16"])
def test_the_winner_can_be_pasted_into_estimate(job, capsys):
    assert main(shlex.split(f"tune {job} --top 1")) == 0
    text = capsys.readouterr().out
    option = re.search("To use it: (.*)", text)[1]
    assert main(shlex.split(f"estimate {job} {option} --json")) == 0
    assert f"Best: {json.loads(capsys.readouterr().out)['time_us']:,.1f} us" in text


@pytest.mark.parametrize(
    ("kernel", "problem", "chip"),
    [
        (KERNEL, Problem(4096, 4096, 4096, "float16"), "910B3"),
        (gdr_jax.KERNEL, gdr_jax.Problem((64,), 1, 1, 64, 128), "910B3"),
        (gdr_jax.KERNEL, gdr_jax.Problem((64,), 1, 1, 256, 256), "310P3"),
        (softmax_jax.KERNEL, softmax_jax.Problem((64, 512, 4096), 1, "float16"), "950PR"),
    ],
)
def test_what_is_said_not_to_fit_cannot_be_built(kernel, problem, chip):
    chip = get_chip(chip)
    default, misfits = next(kernel.tilings(problem, chip)), list(kernel.misfits(problem, chip))
    assert misfits
    for choice, _ in misfits:
        with pytest.raises(ValueError, match="needs"):
            kernel.build_program(problem, chip=chip, tiling=dataclasses.replace(default, **choice))


def test_gdr_offers_wider_kernels_where_they_save_v_tiles():
    def squares(value_dim):
        listed = gdr_jax.KERNEL.tilings(gdr_jax.Problem((64,), 1, 1, 64, value_dim), "310P3")
        return [tiling.v_step for tiling in listed if tiling.v_step == tiling.align_k]

    assert (squares(64), squares(128)) == ([64], [64, 80, 96, 128])


def test_errors_are_those_of_replay():
    inputs = {"x": np.random.default_rng(0).standard_normal((1, 150, 8), np.float32), "axis": 1}
    kernel = dataclasses.replace(softmax_jax.KERNEL, run_stages=None)
    problem = kernel.problem_of(inputs)
    own = list(kernel.tilings(problem, CHIP))[:2]
    found = tune(kernel, problem, chip=CHIP, tilings=own, inputs=inputs)
    errors = [replay(kernel, inputs, chip=CHIP, tiling=c.tiling).nrmse for c in found]
    assert [c.nrmse for c in found] == errors
    assert errors[0] != errors[1]
    assert f"{errors[0]:.2e}" in str(found)


def test_a_variant_is_what_is_timed():
    kernel, problem = streamk_jax.FUSED_KERNEL, streamk_jax.FusedProblem(64, 64, 64, "float16")
    (found,) = tune(kernel, problem, chip=CHIP, tilings=OWN[:1], variant="unfused")
    assert found.estimate.program.recording.launches == 2


def test_a_kernel_with_no_tilings_has_one_candidate():
    found = tune(rmsnorm.KERNEL, rmsnorm.Problem(4, 128), chip="310P3")
    assert [c.tiling for c in found] == [None]
    assert "default" in str(found)


def test_a_list_of_which_nothing_fits_gives_the_reasons():
    found = tune(KERNEL, PROBLEM, chip=CHIP, tilings=[TOO_DEEP])
    assert not found
    assert "No tiling fits" in str(found)
    assert found.to_dict()["candidates"] == []


@pytest.mark.parametrize("small_space", [0, 128])
def test_progress_shows_on_a_terminal(monkeypatch, small_space):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(tuner, "SMALL_SPACE", small_space)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    tune(KERNEL, PROBLEM, chip=CHIP, tilings=OWN[:2])
    assert "Simulating" in terminal.getvalue()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kernel": "matmul"}, TypeError, "kernel must be a Kernel"),
        ({"problem": (1, 2, 3)}, TypeError, "problem must be a streamk_jax.Problem"),
        ({"top": 0}, ValueError, "top must be at least 1"),
        ({"effort": math.nan}, ValueError, "effort must be above 0"),
        ({"effort": "1"}, TypeError, "effort must be a number"),
        ({"tilings": []}, ValueError, "tilings must list from 1 to 20,000 tilings; got none"),
        ({"tilings": itertools.repeat(OWN[0])}, ValueError, "got more"),
        ({"tilings": OWN[0]}, TypeError, "tilings must be a list"),
        ({"tilings": [{}]}, TypeError, "must be a frozen dataclass"),
        ({"tilings": [5]}, TypeError, "must be a streamk_jax.Tiling"),
        ({"variant": "fused"}, ValueError, "has no variants"),
        ({"inputs": next(iter(KERNEL.cases.values()))()}, ValueError, "those of the problem"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        tune(**{"kernel": KERNEL, "problem": PROBLEM, "chip": CHIP} | changes)
