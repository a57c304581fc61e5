import json

import jax
import pytest

from npu_model.numerics import guarded, self_check


def test_this_backend_keeps_the_bits():
    result = self_check()
    assert result.ok
    assert "keeps the bits" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["differences"] == []


@pytest.fixture
def without_the_division_guard(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(guarded, "guarded_divide", jax.lax.div)
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("without_the_division_guard")
@pytest.mark.slow
def test_a_compiler_that_sees_through_a_guard_is_reported():
    result = self_check()
    assert not result.ok
    assert not result.to_dict()["ok"]
    assert "a / b / column / 3 (jit)" in str(result)
    assert all("/" in difference.probe for difference in result.differences)
