import jax
import pytest

from tests.datasets import in_slow_test

UNOPTIMISED = "jax_disable_most_optimizations"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    in_slow_test.set(item.get_closest_marker("slow") is not None)


@pytest.fixture(autouse=True)
def _quick_compilation(request):
    """Small programs take far longer to compile than to run. Without LLVM's passes it is half."""
    before = jax.config.read(UNOPTIMISED)
    if request.node.get_closest_marker("unoptimised") and jax.default_backend() == "cpu":
        jax.config.update(UNOPTIMISED, True)
    yield
    jax.config.update(UNOPTIMISED, before)
