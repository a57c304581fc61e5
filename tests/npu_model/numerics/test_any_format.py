"""`round_to_format` against ml_dtypes, and against each mode's definition."""

import jax
import ml_dtypes
import numpy as np
import pytest

from npu_model import EXACT, Rounding, round_to_format
from npu_model.compare.metrics import differing_values
from npu_model.numerics.formats import TYPE_NAMES

SMALL_TYPES = [name for name in TYPE_NAMES if name not in ("float64", "float32")]


def values_of(name):
    """Every finite value of a type from 0 up, in the order of its bit patterns."""
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    patterns = np.arange(2 ** (ml_dtypes.finfo(dtype).bits - 1), dtype=f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        values = patterns.view(dtype).astype(np.float64)
    return values[np.isfinite(values)]


def probes():
    """All 8- and 16-bit values, the midpoints between them, and the fp32 neighbours of those."""
    parts = [np.float32([np.inf, np.finfo(np.float32).max])]
    for name in SMALL_TYPES:
        values = values_of(name)
        next_up = np.append(values[1:], 2 * values[-1] - values[-2])
        middle = ((values + next_up) / 2).astype(np.float32)
        around = [np.nextafter(middle, np.float32(side)) for side in (0, np.inf)]
        parts += [values.astype(np.float32), middle, *around]
    positive = np.unique(np.concatenate(parts))
    return np.concatenate([positive, -positive])


PROBES = probes()


@pytest.mark.parametrize("name", SMALL_TYPES)
def test_casts_agree_with_ml_dtypes(name):
    with np.errstate(over="ignore", invalid="ignore"):
        expected = PROBES.astype(getattr(ml_dtypes, name, name))
    assert differing_values(round_to_format(PROBES, name), expected) == 0


@pytest.mark.parametrize(("widths", "name"), [("e5m10", "float16"), ((4, 3), "float8_e4m3")])
def test_widths_are_laid_out_as_in_ieee(widths, name):
    assert differing_values(round_to_format(PROBES, widths), round_to_format(PROBES, name)) == 0


def test_hf32_is_the_hardware_cast():
    rounded = round_to_format(PROBES, "hf32", mode="ties_away")
    assert differing_values(rounded, EXACT.round_to_hf32(PROBES)) == 0


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_each_mode_picks_the_neighbour_that_its_name_says(name):
    values = values_of(name)
    x = PROBES[abs(PROBES) <= values[-1]].astype(np.float64)
    index = np.searchsorted(values, abs(x), side="right") - 1
    inner, outer = values[index], values[np.searchsorted(values, abs(x))]
    sizes = {
        "towards_zero": inner,
        "up": np.where(x > 0, outer, inner),
        "down": np.where(x < 0, outer, inner),
        "ties_away": np.where(abs(x) - inner >= outer - abs(x), outer, inner),
        "to_odd": np.where(index % 2, inner, outer),
    }
    for mode, size in sizes.items():
        rounded = round_to_format(x.astype(np.float32), name, mode=mode)
        assert differing_values(rounded, np.copysign(size, x)) == 0, mode


def test_overflow_follows_the_mode():
    x, top = np.float32([1e6, -1e6, np.inf, np.nan]), 65504
    for options, expected in [
        ({"mode": "towards_zero"}, [top, -top, np.inf, np.nan]),
        ({"mode": "up"}, [np.inf, -top, np.inf, np.nan]),
        ({"saturate": True}, [top, -top, top, np.nan]),
    ]:
        np.testing.assert_array_equal(round_to_format(x, "float16", **options), expected)


def test_float64_is_rounded_once():
    just_above_a_tie = np.float64(1 + 2**-11 + 2**-40)
    assert float(round_to_format(just_above_a_tie, "float16")) == 1 + 2**-10
    x = np.random.default_rng(0).standard_normal(1000) * 1e-38
    assert differing_values(round_to_format(x, "float32"), x.astype(np.float32)) == 0


def test_stochastic_rounding_is_unbiased():
    draws, low, step = 200_000, np.array([1, -3, 0, 1]), np.array([2**-7, 2**-6, 2**-133, 2**-7])
    odds = np.array([0.25, 0.9375, 0.5, 2**-10])
    x = np.tile(np.float32(low + odds * step), (draws, 1))
    keys = jax.random.split(jax.random.key(0), draws)
    over_places = round_to_format(x, "bfloat16", mode="stochastic", key=1)
    over_keys = jax.vmap(lambda key: round_to_format(x[0], "bfloat16", mode="stochastic", key=key))(
        keys
    )
    for rounded in (over_places, over_keys):
        steps = (np.asarray(rounded, np.float64) - low) / step
        assert set(np.unique(steps)) == {0, 1}
        assert (abs(steps.mean(axis=0) - odds) < 4 * np.sqrt(odds * (1 - odds) / draws)).all()
        assert abs(np.corrcoef(steps[1:, 0], steps[:-1, 0])[0, 1]) < 4 / draws**0.5


def test_a_key_decides_the_draws_and_held_values_stay():
    x = np.linspace(1, 2, 1000, dtype=np.float32)
    first, again, other = (
        round_to_format(x, "e5m2", mode="stochastic", key=key) for key in (3, jax.random.key(3), 4)
    )
    assert differing_values(first, again) == 0 < differing_values(first, other)
    assert differing_values(round_to_format(first, "e5m2", mode="stochastic", key=5), first) == 0


def test_the_gradient_is_not_rounded():
    gradient = jax.jit(jax.grad(lambda x: 1e-9 * round_to_format(x, "e2m1").sum()))(
        np.float32([0, 1, 2])
    )
    np.testing.assert_array_equal(gradient, np.float32([1e-9] * 3))


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("fp8", {}, "format must be one of .*float8_e4m3fn"),
        (np.int16, {}, "format must be one of"),
        ("e12m3", {}, "exponent bits must be from 2 to 11"),
        ("fp16", {"mode": "nearest"}, "mode must be one of"),
        ("fp16", {"mode": "stochastic"}, "needs a key"),
        ("fp16", {"key": 1}, "no other takes one"),
        ("fp16", {"mode": "stochastic", "key": 0.5}, "key must be one jax.random key"),
    ],
)
def test_bad_choices_are_named(format, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Rounding(format, **options)
    with pytest.raises((ValueError, TypeError), match=message):
        round_to_format(1.0, format, **options)
