"""The oracle that the other tests rely on is itself held to finite differences."""

import numpy as np
import pytest

from tests.gdr_jax import oracle
from tests.gdr_jax.fast.cases import DIFFERENTIABLE, arguments, random_case


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {"use_qk_l2norm_in_kernel": True}),
        ({}, {"segment_ids": np.array([[0, 1, 0, 1, 2, 2], [3, 3, 4, 3, 0, 0]])}),
        ({"rows": 1, "states": 3}, {"cu_seqlens": [0, 2, 2, 5]}),
    ],
)
def test_oracle_gradients_equal_finite_differences(sizes, options):
    case = {name: np.float64(x) for name, x in random_case(length=6, **sizes).items()}
    gradients = oracle.gated_delta_rule(**case, **options)

    def loss(name, step):
        result = oracle.gated_delta_rule(**arguments(case) | {name: case[name] + step}, **options)
        return (result["o"] * case["d_out"]).sum() + (result["final_state"] * case["d_state"]).sum()

    for name in DIFFERENTIABLE:
        step = 1e-6 * np.random.default_rng(1).normal(size=case[name].shape)
        slope = (loss(name, step) - loss(name, -step)) / 2
        assert (gradients[name] * step).sum() == pytest.approx(slope, rel=1e-6), name
