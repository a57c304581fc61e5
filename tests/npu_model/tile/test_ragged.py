import numpy as np
import pytest

from npu_model import check, execute
from npu_model.tile import Builder
from npu_model.tile.ragged import RaggedOutput


def interleaved_copy(chip, rows, columns, dtype, *, shared=True, written=None):
    """Three cores copy every third row each."""
    b = Builder(chip)
    x = b.input("x", (rows, columns), dtype)
    y = RaggedOutput(b, b.output("y", (rows, columns), dtype), columns, shared=shared)
    line = b.buffer("line", columns + 16, dtype)
    for core in range(3):
        with b.vector_core(core):
            for (row,) in b.each((row,) for row in range(core, rows, 3)):
                b.copy_rows(line, x[row * columns], columns, pitches=(0, 0))
                b.flag("MTE2", "MTE3")
                b.copy_rows(y.tensor[row * y.pitch], line, y.stored_width(columns), pitches=(0, 0))
                b.flag("MTE3", "MTE2")
    y.finish(3, written)
    return b.finish()


@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [(70, 1, "float16"), (41, 15, "float16"), (7, 17, "float16"), (4, 20001, "float32")],
)
def test_rows_arrive_whole_and_no_core_spoils_another(rows, columns, dtype):
    x = np.arange(rows * columns).reshape(rows, columns).astype(dtype)
    program = interleaved_copy("310P3", rows, columns, dtype)
    np.testing.assert_array_equal(execute(program, {"x": x})["y"], x)
    assert check(program) == []


def test_without_the_second_pass_the_cores_share_lines():
    errors = check(interleaved_copy("310P3", 7, 17, "float16", shared=False)).errors
    assert {error.kind for error in errors} == {"shared-cache-line"}


def test_a_scalar_tail_is_flushed_before_the_next_copy():
    calls = [x.call for x in interleaved_copy("310P3", 4, 17, "float16", shared=False).listing()]
    own = [call for call in calls if call.startswith(("data_", "set_value"))]
    load, store = ["data_copy", "set_value"], ["data_copy", "set_value"]
    assert own == [*load, *store, "data_cache_clean_and_invalid"] * 4


def test_rows_that_are_not_listed_stay_as_they_were():
    program = interleaved_copy("310P3", 9, 17, "float16", written=[range(2), range(5, 9)])
    y = execute(program, {"x": np.ones((9, 17), np.float16)})["y"]
    assert y.sum(axis=1).tolist() == [17, 17, 0, 0, 0, 17, 17, 17, 17]


@pytest.mark.parametrize(("chip", "columns"), [("310P3", 32), ("910B3", 17), ("950PR", 17)])
def test_there_is_no_second_pass_where_copies_can_end_a_row(chip, columns):
    program = interleaved_copy(chip, 6, columns, "float16")
    assert "unpad" not in {call.stage for call in program.listing()}
    assert check(program) == []
