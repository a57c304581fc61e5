"""Deletes each flag of a double-buffered program, and compares the checker with what can happen.

The legal orders come from a small model of the pipes that shares nothing with the checker.
"""

import collections
import itertools

import numpy as np
import pytest

from npu_model import EXACT, check
from npu_model.ir.expansion import Expansion
from npu_model.ir.table import expanded
from npu_model.sim.execute.executor import run_steps
from npu_model.sim.execute.steps import Steps
from tests.npu_model.sim.programs import TILE, double_buffered

TILES = 4
X = np.arange(TILES * TILE, dtype=np.float32)
FLAGS = double_buffered(TILES)[1]


def order_when(table, priority):
    """The order in which rows run if a pipe moves only when all before it in `priority` cannot."""
    queues = {pipe: collections.deque() for pipe in priority}
    for row in range(len(table)):
        if table.op_at(row).listed:
            queues[table.op_at(row).pipe].append(row)
    raised, order = collections.Counter(), []

    def can_run(row):
        return table.op_at(row).call != "wait_flag" or raised[table.op_at(row).signal]

    while ready := [queue for queue in queues.values() if queue and can_run(queue[0])]:
        op = table.op_at(row := ready[0].popleft())
        raised[op.signal] += 1 if op.call == "set_flag" else -1
        order.append(row)
    assert not any(queues.values())
    return np.array(order)


def can_go_wrong(program):
    table = expanded(program.recording, [0], Expansion())
    for priority in itertools.permutations(["MTE2", "V", "MTE3"]):
        kinds = {}
        steps = Steps(table, order_when(table, priority), kinds, fast=False)
        y = run_steps(program.recording, {"x": X}, [steps], kinds, EXACT)["y"]
        if not np.array_equal(y, 2 * X + 1):
            return True
    return False


def test_the_whole_program_is_right_in_every_order():
    program = double_buffered(TILES)[0]
    assert not can_go_wrong(program)
    assert check(program) == []


def test_exactly_the_deletions_that_can_change_the_result_are_reported():
    harmful = 0
    for flag in range(FLAGS):
        program = double_buffered(TILES, drop=[(flag, "set"), (flag, "wait")])[0]
        wrong, races = can_go_wrong(program), [h for h in check(program) if "-after-" in h.kind]
        assert bool(races) == wrong, f"flag {flag}"
        harmful += wrong
    # The four opening flags and the four closing ones guard nothing.
    assert harmful == FLAGS - 8


@pytest.mark.parametrize("half", ["set", "wait"])
def test_deleting_half_of_any_flag_is_reported(half):
    for flag in range(FLAGS):
        found = check(double_buffered(TILES, drop=[(flag, half)])[0])
        assert "unmatched-flag" in {hazard.kind for hazard in found.errors}, f"flag {flag}"
