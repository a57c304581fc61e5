import pytest


def slow_except(values, *quick):
    """Parameters of which only `quick` run by default, since each costs a compilation."""
    return [pytest.param(x, marks=[] if x in quick else [pytest.mark.slow]) for x in values]
