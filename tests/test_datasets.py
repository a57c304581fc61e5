import pytest

from tests import datasets


def test_a_default_test_cannot_read_the_full_data_set(tmp_path, monkeypatch):
    (tmp_path / "large.npz").touch()
    monkeypatch.setattr(datasets, "FULL_DATA", tmp_path)
    with pytest.raises(pytest.fail.Exception, match="only a slow test"):
        datasets.data_path("large.npz")


@pytest.mark.slow
def test_a_slow_test_reads_it_or_is_skipped(tmp_path, monkeypatch):
    (tmp_path / "large.npz").touch()
    monkeypatch.setattr(datasets, "FULL_DATA", tmp_path)
    assert datasets.data_path("large.npz") == tmp_path / "large.npz"
    with pytest.raises(pytest.skip.Exception, match="is in the full data set"):
        datasets.data_path("absent.npz")


def test_the_data_stays_under_4_mb():
    assert sum(path.stat().st_size for path in datasets.DATA.rglob("*") if path.is_file()) < 4e6
