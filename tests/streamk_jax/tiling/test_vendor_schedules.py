"""Schedules against runs of the vendor's own code."""

import dataclasses
import itertools
import re

import pytest

from streamk_jax import Tiling, schedule
from streamk_jax.program.cores import items_before_signal
from streamk_jax.tiling.schedulers import chunks_of, mmads_of
from tests.streamk_jax.recorded import recorded, tiling_of


def kernel_runs(*verdicts):
    return [case for case in recorded("schedules")["blaze"] if case["verdict"] in verdicts]


def scheduled(params, tiling):
    return schedule(params["m"], params["n"], params["k"], tiling=tiling, batch=params.get("batch"))


def cube_steps(plan, core, has_bias):
    for turn, item in enumerate(plan.by_core[core], 1):
        (chunk,) = chunks_of(item, plan.tiling)
        lengths = [step.length for step in mmads_of(chunk, core, plan.tiling)]
        yield [
            *(item.row_start, item.rows, item.col_start, item.cols, item.k_start),
            [[length, len(list(run))] for length, run in itertools.groupby(lengths)],
            has_bias and item.k_index == 0,
            item.slot * plan.slot_floats if item.is_sk else -1,
            item.pitch,
            turn == items_before_signal(plan.by_core[core]),
        ]


def vector_steps(plan):
    for vector_core, partials, first_row, rows in plan.reductions():
        tile = partials[0]
        offset = tile.slot * plan.slot_floats + first_row * tile.pitch
        row_start = tile.row_start + first_row
        yield [vector_core, offset, len(partials), row_start, tile.col_start, rows, tile.cols]


def test_sound_runs_match_in_items_running_order_and_reduction():
    cases = kernel_runs("sound")
    assert len(cases) == 74
    for case in cases:
        params = case["params"]
        plan = scheduled(params, tiling_of(params))
        assert [list(item[:7]) for item in plan.items] == case["items"], params
        cores = range(params["cores"])
        assert [list(cube_steps(plan, c, params["bias"])) for c in cores] == case["aic"], params
        assert list(vector_steps(plan)) == case["aiv"], params


def test_unsound_runs_become_data_parallel_or_name_the_smallest_legal_slice():
    cases = kernel_runs("wrong", "lucky")
    assert len(cases) == 21
    for params in (case["params"] for case in cases):
        tiling = tiling_of(params)
        whole = scheduled(params, dataclasses.replace(tiling, scheduler="data_parallel"))
        if len(whole.items) % tiling.cores == 0:
            assert scheduled(params, tiling).items == whole.items
            continue
        with pytest.raises(ValueError, match="single_core_k must be at least") as error:
            scheduled(params, tiling)
        least = int(re.search(r"at least (\d+)", str(error.value))[1])
        assert scheduled(params, dataclasses.replace(tiling, single_core_k=least)).split_tiles
        with pytest.raises(ValueError, match=f"at least {least};"):
            scheduled(params, dataclasses.replace(tiling, single_core_k=least - 1))


def test_batched_items_match():
    for case in recorded("schedules")["batched"]:
        plan = scheduled(case["params"], tiling_of(case["params"] | {"base_k": 16, "k_l1": 16}))
        assert [list(item[:8]) for item in plan.items] == case["items"]
        assert [item.slot for item in plan.items] == list(range(len(plan.items)))


def test_catlass_pieces_match_with_their_cores_and_slots():
    for case in recorded("schedules")["catlass"]:
        cores, (rows, cols, panel) = case["params"]["cores"], case["params"]["tile"]
        plan = scheduled(
            case["params"], Tiling(cores, rows, cols, 64, 1, panel, scheduler="catlass")
        )
        expected = [
            (*piece, t % cores, 2 * (t % cores) + second if piece[0] else -1)
            for t, pieces in enumerate(case["items"])
            for second, piece in enumerate(pieces)
        ]
        assert expected == [
            (i.is_sk, i.mi, i.ni, i.k_start, i.rows, i.cols, i.k_len, i.core, i.slot)
            for i in plan.items
        ]
