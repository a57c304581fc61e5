import pytest

from tests.datasets import in_slow_test


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    in_slow_test.set(item.get_closest_marker("slow") is not None)
