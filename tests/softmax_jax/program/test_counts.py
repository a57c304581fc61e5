"""The programs against what the vendor's kernels ran, counted instruction by instruction."""

import json

import pytest

from softmax_jax import Problem, build_program
from tests.datasets import read_text
from tests.softmax_jax.recorded import TYPES, chip_of

ARA_RECOMPUTE = 20000
CASES = json.loads(read_text("softmax/op_counts.json"))


def counted(case):
    chip = chip_of(case)
    program = build_program(Problem(case["shape"], case["axis"], *TYPES[case["dtype"]]), chip=chip)
    return {**program.lowered_counts(), "ub_bytes": program.buffer_use["UB"]}


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case["key"] == ARA_RECOMPUTE])
def test_ara_recompute_runs_the_vendors_instructions_and_copies(case):
    assert counted(case) == {name: count for name, count in case["counts"].items() if count}


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case["key"] != ARA_RECOMPUTE])
def test_the_siblings_have_the_vendors_copies_buffers_and_costly_instructions(case):
    names = [name for name in case["counts"] if name.startswith("dma")]
    names += ["ub_bytes", "sub", "exp", "div"]
    found = counted(case)
    assert {name: found[name] for name in names} == {name: case["counts"][name] for name in names}
