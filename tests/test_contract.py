"""The ties between the three forms of every kernel: definition, reference and program."""

import pytest

from npu_model import FLOAT64, check, replay
from npu_model.cli.job import KERNELS, load_kernel
from npu_model.compare.metrics import nrmse
from npu_model.kernel import named_outputs

CASES = [
    pytest.param(kernel, case, id=f"{name}-{case}", marks=[pytest.mark.slow] * (number > 0))
    for name in KERNELS
    for kernel in [load_kernel(name)]
    for number, case in enumerate(kernel.cases)
]


@pytest.mark.parametrize(("kernel", "case"), CASES)
def test_the_reference_in_float64_is_the_definition(kernel, case):
    inputs = kernel.cases[case]()
    truth = named_outputs(kernel, kernel.definition(**inputs))
    for name, x in named_outputs(kernel, kernel.reference(**inputs, arithmetic=FLOAT64)).items():
        assert nrmse(x, truth[name]) < 1e-12


@pytest.mark.parametrize(("kernel", "case"), CASES)
def test_the_program_is_the_reference_and_has_no_error(kernel, case):
    result = replay(kernel, kernel.cases[case](), chip=kernel.chip, execute=True)
    assert not any(result.differing.values())
    assert check(result.estimate.program).errors == []
