"""HiF8, the MX formats and scaled integers, against their definitions and other libraries."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from npu_model import Rounding, change_sites, round_to_format
from tests.npu_model.numerics.bits import assert_same_bits

RNG = np.random.default_rng(0)
X = np.float32(RNG.standard_normal((6, 80)) * 10.0 ** RNG.integers(-6, 6, (6, 1)))
X[0, :32] = 0
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


def hifloat8_values():
    """From the layout: a dot field gives 0 to 4 exponent bits, and leaves 3, 3, 3, 2 or 1 more."""
    values = [0.0, *(2.0**e for e in range(-22, -15))]
    for exponent in range(-15, 16):
        bits = (3, 3, 3, 2, 1)[abs(exponent).bit_length()]
        values += [2.0**exponent * (1 + m / 2**bits) for m in range(2**bits)]
    return np.array(values)  # The last code is infinity.


def test_hifloat8_takes_the_nearest_value_and_a_tie_away_from_zero():
    grid = hifloat8_values()
    assert len(grid) == 128
    middles = np.float32((grid[1:] + grid[:-1]) / 2)
    x = np.concatenate([np.float32(grid), middles, np.nextafter(middles, np.float32(0))])
    expected = np.float32(np.concatenate([grid, grid[1:], grid[:-1]]))
    expected[expected > 2**15] = np.inf
    assert_same_bits(
        round_to_format(np.stack([x, -x]), "hifloat8"), np.stack([expected, 0 - expected])
    )
    assert float(round_to_format(1.0625, "hifloat8", mode="ties_even")) == 1


def in_blocks(function, x, length):
    return np.concatenate(
        [function(x[:, at : at + length]) for at in range(0, x.shape[1], length)], 1
    )


@pytest.mark.parametrize("rule", ["ocp", "round_up"])
@pytest.mark.parametrize(
    ("format", "element"), [("mxfp8_e4m3", "float8_e4m3fn"), ("mxfp4_e2m1", "float4_e2m1fn")]
)
def test_an_mx_block_shares_a_power_of_two(format, element, rule):
    largest = float(ml_dtypes.finfo(element).max)

    def block(x):
        peak = np.maximum(abs(np.float64(x)).max(1, keepdims=True), 1e-300)
        ocp = np.floor(np.log2(peak)) - np.floor(np.log2(largest))
        scale = 2 ** np.maximum(ocp if rule == "ocp" else np.ceil(np.log2(peak / largest)), -127)
        return np.float32(np.float64(np.clip(x / scale, -largest, largest).astype(element)) * scale)

    options = {} if rule == "ocp" else {"scale": rule}
    assert_same_bits(round_to_format(X, format, **options), in_blocks(block, X, 32))


@pytest.mark.parametrize(
    ("format", "block", "largest"),
    [("int8", None, 127), ("int8", "row", 127), ("int4", 48, 7), ("float8_e4m3fn", (4, 32), 448)],
)
def test_an_fp32_scale_takes_the_peak_to_the_largest_value(format, block, largest):
    def part(x):
        scale = abs(x).max() * (np.float32(1) / np.float32(largest)) or np.float32(1)
        elements = (
            np.rint(x / scale) + 0 if "int" in format else np.float32((x / scale).astype(format))
        )
        return elements * scale

    rows, columns = {None: X.shape, "row": (1, 80), 48: (1, 48)}.get(block, block)
    expected = np.vstack([in_blocks(part, X[at : at + rows], columns) for at in range(0, 6, rows)])
    assert_same_bits(round_to_format(X, format, block=block), expected)


def test_axis_fixed_scales_and_values_that_have_no_scale():
    along_rows = jax.jit(lambda x: round_to_format(x, "mxfp8_e4m3", axis=0))(X.T)
    assert_same_bits(along_rows.T, round_to_format(X, "mxfp8_e4m3"))
    fixed = round_to_format(np.float32([-99, -0.75, 0.25, 99]), "int8", scale=0.5)
    assert fixed.tolist() == [-64, -1, 0, 63.5]
    spoilt = round_to_format(np.float32([np.inf, 1, 2, 3, np.nan, 1]), "mxfp4_e2m1", block=2)
    np.testing.assert_array_equal(spoilt, [np.nan, np.nan, 2, 3, np.nan, np.nan])
    assert round_to_format(X[:0], "int8").shape == (0, 80)


def test_a_function_is_a_format():
    def quarters(x):
        return jnp.round(4 * x) / 4

    changed = change_sites({"round": quarters})
    assert float(round_to_format(1.3, quarters)) == changed.round_to(1.3, "float16") == 1.25
    assert jax.grad(lambda x: round_to_format(x, quarters))(1.3) == 1
    assert str(Rounding(quarters)) == "quarters"
    with pytest.raises(ValueError, match="must keep the shape"):
        round_to_format(X, jnp.sum)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("int8", {"block": 0}, "block must be at least 1"),
        ("int8", {"block": "column"}, "must be one of row, tensor"),
        ("int8", {"scale": "max"}, "must be one of absmax, ocp, round_up"),
        ("int8", {"scale": -1.0}, "must be a positive float32"),
        ("int8", {"scale": 1.0, "block": 4}, "takes no blocks"),
        ("int8", {"axis": 0}, "needs a block"),
        ("int8", {"block": 4, "axis": 2}, r"axis must be an axis of an array of shape \(6, 80\)"),
        ("int8", {"block": (2, 2, 2)}, "has more axes"),
        ("exact", {"block": 4}, "only a format that float32 holds"),
        (jnp.floor, {"mode": "up"}, "a function does all the rounding"),
    ],
)
def test_bad_choices_are_named(format, options, message):
    with pytest.raises(ValueError, match=message):
        round_to_format(X, format, **options)


def test_a_running_sum_takes_no_scale():
    with pytest.raises(ValueError, match="'mmad' rounds in several steps"):
        change_sites({"mmad": "int8"}).matmul_add(0, X, X.T)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["hifloat8", "float4_e1m2"])
def test_against_en_dtypes(format):
    dtype = getattr(pytest.importorskip("en_dtypes"), format)
    every_bfloat16 = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    x = np.concatenate([EVERY_HALF, every_bfloat16])
    x = x[~np.isnan(x)]
    with np.errstate(over="ignore"):
        x = np.concatenate([x, *(np.nextafter(x, np.float32(end)) for end in (-np.inf, np.inf))])
    rounded = round_to_format(x, format)
    np.testing.assert_array_equal(rounded, x.astype(dtype).astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize(
    "format", ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4_e2m1"]
)
def test_against_gfloat(format):
    gfloat = pytest.importorskip("gfloat")
    described = getattr(pytest.importorskip("gfloat.formats"), f"format_info_{format}")
    rng = np.random.default_rng(1)
    x = np.float32(rng.standard_t(3, (200, 32)) * 2.0 ** rng.integers(-135, 120, (200, 1)))
    x[:50] = x[:50].astype(ml_dtypes.bfloat16)  # which makes ties
    expected = [
        gfloat.quantize_block(described, row, gfloat.compute_scale_amax) for row in np.float64(x)
    ]
    assert_same_bits(round_to_format(x, format), np.float32(expected))
