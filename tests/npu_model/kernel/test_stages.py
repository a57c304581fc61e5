import dataclasses

import jax
import numpy as np
import pytest

from npu_model import EXACT
from npu_model.kernel.faults import FaultTable, stage_runner
from npu_model.kernel.stages import Call, Layout


@jax.jit
def square_of_double(x, record):
    double = record("double", 2 * x)
    record("y", record("square", double * double) + 1)
    return record.results


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Toy(Call):
    x: np.ndarray
    stages = ("double", "square", "y")

    def layouts(self):
        return dict.fromkeys(("double", "square"), Layout("N", (1,), also=((),)))

    def compute(self, record):
        return square_of_double(self.x, record)


def make_call(x, *, tiling=None, arithmetic=EXACT):
    return Toy(arithmetic=arithmetic, names=("y",), x=np.float32([x]))


FAULTS = FaultTable(make_call)


@FAULTS.add("double", "it is one too large")
def off_by_one(call):
    return call.run_with(double=call.stage("double") + 1)


@FAULTS.add("double", "x has the wrong sign")
def negated(call):
    return call.replace(x=-call.x).run()


def run(**options):
    return [(name, x.item()) for name, x in stage_runner(FAULTS)(3, **options).items()]


@pytest.mark.parametrize(
    ("options", "double", "square", "y"),
    [
        ({}, 6, 36, 37),
        ({"given": {"double": 5}}, 5, 25, 26),
        ({"given": {"double": 5, "square": 2}, "recomputed": True}, 6, 25, 3),
        ({"fault": "negated"}, -6, 36, 37),
        ({"fault": FAULTS["off_by_one"]}, 7, 49, 50),
        ({"fault": "off_by_one", "recomputed": True}, 7, 49, 50),
        # A dump's own array wins over the fault's, which shows only if it is recomputed.
        ({"fault": "off_by_one", "given": {"double": 5}}, 5, 25, 26),
        ({"fault": "off_by_one", "given": {"double": 5}, "recomputed": True}, 7, 25, 26),
    ],
)
def test_given_stages_and_faults_reach_later_stages(options, double, square, y):
    assert run(**options) == [("double", double), ("square", square), ("y", y)]


def test_stages_come_in_the_order_asked():
    assert run(names=["y", "double"], fault="off_by_one") == [("y", 50), ("double", 7)]
    assert run(names="square") == [("square", 36)]


def test_a_table_lists_its_faults_in_order_with_their_outputs():
    assert list(FAULTS) == ["off_by_one", "negated"]
    fault = FAULTS["off_by_one"]
    assert (fault.name, fault.stage, fault.description) == (
        "off_by_one",
        "double",
        "it is one too large",
    )
    assert {name: x.item() for name, x in fault.outputs({"x": 3}).items()} == {"y": 50}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"names": ["cube"]}, ValueError, "each of names must be one of double, square, y"),
        ({"given": {"y": 1}}, ValueError, "each key of given must be one of double, square"),
        ({"given": {"double": [1, 2]}}, ValueError, r"must be \[N\] = \(1,\); got \(2,\)"),
        ({"given": {"double": "six"}}, TypeError, "must hold real numbers"),
        ({"given": [5]}, TypeError, "given must map stage names to arrays"),
        ({"fault": "typo"}, ValueError, "fault must be one of off_by_one, negated"),
    ],
)
def test_bad_choices_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        run(**options)
