import pytest

from streamk_jax import Tiling, schedule

PLAN = schedule(48, 16, 32, tiling=Tiling(2, 16, 16, 16, 16, 16))


def test_the_plot_shows_each_cores_tiles_and_k_ranges(tmp_path):
    tiles, cores = PLAN.plot(tmp_path / "plan.png").axes
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert [text.get_text() for text in tiles.texts] == ["0", "1", "0..1"]
    assert [(text.get_text(), *text.get_position()) for text in cores.texts] == [
        ("(2, 0)\n0:16", 8, 0),
        ("(0, 0)", 32, 0),
        ("(2, 0)\n16:32", 8, 1),
        ("(1, 0)", 32, 1),
    ]


@pytest.mark.parametrize(("m", "k"), [(0, 32), (48, 0)])
def test_a_schedule_with_no_work_can_be_drawn(m, k):
    assert len(schedule(m, 16, k, tiling=PLAN.tiling).plot().axes[0].texts) == m // 16


def test_an_unknown_format_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match=r"must end in .png, .svg, .pdf; got .*bmp"):
        PLAN.plot(tmp_path / "plan.bmp")
    assert not list(tmp_path.iterdir())
