"""The calls that end in a ReLU or a cast, and the gather of blocks, against NumPy."""

import numpy as np
import pytest

from tests.npu_model.isa.in_ub import A2, assert_same_bits, run, values


def saturated(x, dtype):
    return np.clip(np.rint(x), np.iinfo(dtype).min, np.iinfo(dtype).max)


def test_calls_that_keep_their_type():
    a, b, c = (values("float16", 160, seed) for seed in range(3))

    def calls(k, x, y, added, subtracted, fused):
        k.add_relu(added, x, y, 160)
        k.sub_relu(subtracted, x, y, 160)
        k.mul_add_relu(fused, x, y, 160)

    *_, added, subtracted, fused = run(A2, calls, a, b, c, c, c)
    assert_same_bits(added, np.maximum(a + b, 0))
    assert_same_bits(subtracted, np.maximum(a - b, 0))
    assert_same_bits(fused, np.maximum(a * c + b, 0))


def test_calls_that_narrow():
    a, b = (values("float16", 160, seed) * np.float16(20) for seed in range(2))
    i, j = (values("int16", 160, seed).astype("int32") for seed in range(2))

    def calls(k, x, y, p, q, added, subtracted, product, scaled):
        k.add_relu_cast(added, x, y, 160)
        k.sub_relu_cast(subtracted, x, y, 160)
        k.mul_cast(product, x, y, 160)
        k.set_deq_scale(0.125)
        k.add_deq_relu(scaled, p, q, 160)

    results = (np.zeros(160, dtype) for dtype in ("int8", "int8", "uint8", "float16"))
    *_, added, subtracted, product, scaled = run(A2, calls, a, b, i, j, *results)
    assert_same_bits(added, saturated(np.maximum(a + b, 0), "int8"))
    assert_same_bits(subtracted, saturated(np.maximum(a - b, 0), "int8"))
    with np.errstate(over="ignore"):
        assert_same_bits(product, saturated(a * b, "uint8"))
    assert_same_bits(scaled, np.maximum((i + j) / 8, 0))


def test_gatherb_moves_whole_blocks():
    a, picks = values("uint16", 400), np.random.default_rng(0).integers(0, 24, 16)

    def calls(k, dst, x, offsets):
        k.gatherb(dst, x[16], offsets, 2)

    found, *_ = run(A2, calls, np.zeros(256, "uint16"), a, (32 * picks).astype("uint32"))
    assert_same_bits(found, a.reshape(-1, 16)[1 + picks].ravel())
    with pytest.raises(ValueError, match="gatherb"):
        run(A2, calls, np.zeros(256, "uint16"), a, (32 * picks + 2).astype("uint32"))
