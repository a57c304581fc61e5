"""Bit comparison, and the six ways of running a function that XLA treats differently."""

import jax
import numpy as np
import pytest

from npu_model.numerics.backend import MODES

every_mode = pytest.mark.parametrize("run", MODES.values(), ids=MODES)


def assert_same_bits(actual, expected):
    """Equal types, shapes and bit patterns, over a pytree. Any NaN equals any other."""

    def compare(path, got, wanted):
        got, wanted, name = np.asarray(got), np.asarray(wanted), jax.tree_util.keystr(path)
        assert (name, got.dtype, got.shape) == (name, wanted.dtype, wanted.shape)
        bits = f"u{got.dtype.itemsize}"
        with np.errstate(invalid="ignore"):
            differs = (got.view(bits) != wanted.view(bits)) & ~(np.isnan(got) & np.isnan(wanted))
        if differs.any():
            first = tuple(map(int, np.argwhere(differs)[0]))
            pytest.fail(
                f"{name}: {differs.sum()} of {differs.size} differ; "
                f"at {first}, {got[first]!r} is not {wanted[first]!r}"
            )

    jax.tree.map_with_path(compare, actual, expected)
