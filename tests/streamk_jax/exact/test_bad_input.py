import numpy as np
import pytest

from streamk_jax import KERNEL, Tiling, matmul, matmul_leaky_relu

GOOD = {"a": np.ones((4, 64), "f2"), "b": np.ones((64, 3), "f2")}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"b": np.ones((6, 3), "f2")}, ValueError, r"got \(4, 64\) and \(6, 3\), whose K are 64"),
        ({"trans_b": True}, ValueError, r"\[\.\.\., N, K\] with one K"),
        ({"a": np.float16(1)}, ValueError, "a must be a matrix"),
        ({"a": np.ones((2, 4, 64), "f2"), "b": np.ones((3, 64, 3), "f2")}, ValueError, "batch"),
        ({"b": np.ones((64, 3), "f4")}, TypeError, "one type; got float16 and float32"),
        ({"a": np.ones((4, 64), "i2")}, TypeError, "a must be an array of float16.*int16"),
        ({"a": [[1.0], [1.0, 2.0]]}, TypeError, "a must be an array; got a list"),
        ({"b": None}, ValueError, "b is required"),
        ({"bias": np.ones(4)}, ValueError, r"bias must be \[N\] = \(3,\); got \(4,\)"),
        ({"out_dtype": "int32"}, TypeError, "out_dtype must be one of"),
        ({"hf32": "yes"}, TypeError, "hf32 must be True or False"),
        ({"tiling": (4, 16, 16)}, TypeError, "tiling must be a streamk_jax.Tiling"),
        ({"tiling": Tiling(2, 16, 16, 16, 16, 16)}, ValueError, "must be at least 32; got 16"),
        ({"arithmetic": "serial"}, TypeError, "arithmetic must be an Arithmetic"),
    ],
)
@pytest.mark.parametrize("function", [matmul, matmul_leaky_relu])
def test_a_bad_argument_is_named(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**GOOD | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"negative_slope": "0.1"}, TypeError, "negative_slope must hold real numbers"),
        ({"negative_slope": np.ones(3)}, ValueError, "a single number"),
        ({"negative_slope": np.nan}, ValueError, "must be finite"),
        ({"cast_first": None}, TypeError, "cast_first must be True or False"),
    ],
)
def test_a_bad_activation_is_named(change, error, message):
    with pytest.raises(error, match=message):
        matmul_leaky_relu(**GOOD | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"names": ["activation"]}, ValueError, "one of partials, sum, cast, c; got 'activation'"),
        ({"given": {"c": np.ones((4, 3))}}, ValueError, "each key of given"),
        ({"given": {"partials": np.ones((4, 3))}}, ValueError, r"= \(1, 4, 3\); got \(4, 3\)"),
        ({"given": np.ones((4, 3))}, TypeError, "given must map stage names"),
        ({"biass": np.ones(3)}, ValueError, "got 'biass'"),
    ],
)
def test_a_bad_request_for_stages_is_named(change, error, message):
    with pytest.raises(error, match=message):
        KERNEL.run_stages(**GOOD | change)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"A": GOOD["a"], "b": GOOD["b"]}, "lack a; they need a and b, and hold A, b"),
        (GOOD | {"trans_a": np.zeros(2)}, "trans_a must be a single value"),
    ],
)
def test_a_bad_file_is_explained(arrays, message):
    with pytest.raises(ValueError, match=message):
        KERNEL.complete_inputs(arrays)
