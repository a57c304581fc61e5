import jax
import pytest

OPTION = "jax_disable_most_optimizations"


@pytest.fixture(autouse=True)
def _quick_compilation(request):
    """Small layers take far longer to compile than to run. Without LLVM's passes it is half."""
    before = jax.config.read(OPTION)
    jax.config.update(OPTION, not getattr(request.module, "FULLY_OPTIMISED", False))
    yield
    jax.config.update(OPTION, before)
