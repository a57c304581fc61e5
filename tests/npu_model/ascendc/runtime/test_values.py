import dataclasses

import jax
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from npu_model import ascendc, estimate, execute
from npu_model.ascendc import session
from tests.npu_model.ascendc.runtime.sources import ROWS, floats, kernel, line


def scaled(blocks, tiles, chip="910B3"):
    x = np.resize(ROWS, (blocks, tiles, 64))
    arguments = {"x": x, "y": floats(*x.shape), "tiles": tiles, "factor": 0.5}
    launch = kernel("scale", chip).launch(arguments, block_dim=blocks)
    assert_array_equal(launch.outputs["y"], x * (0.5 + np.arange(tiles, dtype="f4"))[:, None])
    assert launch.hazards == []
    return x, launch


def test_a_launch_gives_values_and_a_program_that_gives_them_again():
    x, launch = scaled(blocks=3, tiles=20)
    assert list(launch.outputs) == ["y"]
    assert launch.program.counts()["muls"] == 60
    assert set(launch.program.stages) == {"CopyIn", "Compute", "CopyOut"}
    assert launch.estimate.time_us == estimate(launch.program).time_us
    assert launch.estimate.buffer_use["UB"][0] == 1024
    assert_array_equal(execute(launch.program, {"x": x})["y"], launch.outputs["y"])


def test_more_blocks_than_cores_run_in_turn():
    _, launch = scaled(blocks=43, tiles=1)
    assert len(launch.estimate.core_time_us) == 20


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "tiles"), [("310P3", 3), ("950PR", 3), ("910B3", 9000)])
def test_other_chips_and_long_launches(chip, tiles):
    scaled(blocks=2, tiles=tiles, chip=chip)


def test_values_do_not_depend_on_x64():
    with jax.enable_x64(True):
        scaled(blocks=1, tiles=2)


def test_read_values_give_branches_bounds_and_addresses():
    picks = np.array([5, 0, 63, -1], np.int32)
    arguments = {"x": ROWS, "picks": picks, "y": floats(3, 64), "factor": 0.5}
    launch = kernel("shrink").launch(arguments)
    halvings = np.array([9, 1, 12])  # of 321, 1 and 4033
    assert_array_equal(launch.outputs["y"], ROWS[picks[:3]] / 2.0 ** halvings[:, None])
    assert (launch.program.counts()["muls"], launch.hazards) == (halvings.sum(), [])


def test_steps_that_are_reused_follow_their_addresses():
    x = np.random.default_rng(0).uniform(0.5, 1.5, (50, 8)).astype(np.float32)
    expected = x.copy()
    for n in range(1, 50):
        expected[n] = expected[n - 1] * x[n, 0]
    launch = kernel("chain").launch({"x": x, "y": floats(50, 8), "rows": 50})
    assert_array_equal(launch.outputs["y"], expected)


def test_reading_what_no_call_has_changed_needs_no_round_trip(monkeypatch):
    monkeypatch.setattr(session, "MAX_ROUND_TRIPS", 0)
    arguments = {"x": ROWS, "picks": np.array([-1], np.int32), "y": floats(0), "factor": 0.5}
    assert kernel("shrink").launch(arguments).program.counts() == {"get_value": 1}


@pytest.mark.parametrize("how", [0, 1, 4], ids=["SyncAll", "cross-core flags", "IBSet"])
def test_cores_meet(how):
    arguments = {"x": ROWS[:5], "y": floats(5, 64), "workspace": floats(8, 64), "how": how}
    launch = kernel("rotate").launch(arguments, block_dim=5)
    assert_array_equal(launch.outputs["y"], 2 * np.roll(ROWS[:5], -1, axis=0))
    assert launch.hazards == []


@pytest.mark.parametrize(("entry", "kind"), [("mixed", "mix_1_2"), ("paired", "mix_1_1")])
def test_cube_and_vector_cores_work_together(entry, kind):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 16, 16)).astype(np.float16)
    arguments = {"a": a, "b": b, "c": floats(2, 16, 16), "signals": True}
    launch = kernel(entry).launch(arguments, block_dim=2)
    assert_array_equal(launch.outputs["c"], [2 * a @ b.T] * 2)
    assert (launch.kind, launch.hazards) == (kind, [])
    assert launch.estimate.pipe_load["M"] > 0


@pytest.mark.slow
def test_on_the_950_too_a_wait_need_not_name_its_mode():
    arguments = {"x": ROWS[:2], "y": floats(2, 64), "workspace": floats(2, 64), "how": 6}
    assert kernel("rotate", "950PR").launch(arguments, block_dim=2).hazards == []


def test_blocks_take_turns_and_have_variables_of_their_own():
    launch = kernel("in_order").launch({"total": np.zeros(1, np.int32)}, block_dim=3)
    assert (launch.outputs["total"][0], launch.hazards) == (10_11_12, [])


def test_an_authors_own_pool_places_its_slots():
    outputs = kernel("own_pool").launch({"addresses": ascendc.empty(2, "uint32")}).outputs
    assert outputs["addresses"].tolist() == [96, 32]


def test_a_source_that_tests_its_core_with_the_preprocessor(tmp_path):
    (tmp_path / "k.cpp").write_text(
        "__global__ KIND void k(__gm__ int* y) {\n"
        "#ifdef __DAV_C220_CUBE__\n*y = 1;\n#elif defined(__DAV_C220_VEC__)\n*y = 2;\n#endif\n}\n"
    )

    def written(kind):
        source = ascendc.load(tmp_path / "k.cpp", define={"KIND": kind})
        return source.launch({"y": ascendc.empty(1, "int32")}).outputs["y"][0]

    assert (written("__cube__"), written("__vector__")) == (1, 2)
    with pytest.raises(ascendc.NotModelledError, match="__DAV_"):
        written("__mix__(1, 2)")


def test_raw_pointers_read_and_write_both_memories():
    launch = kernel("raw").launch({"x": ROWS[0], "y": floats(64), "counts": ascendc.empty(3, "i4")})
    first = 2 * 3 * (64 + 63)
    assert_array_equal(launch.outputs["y"], [first, first, *(6 * ROWS[0, 2:])])
    assert_array_equal(launch.outputs["counts"], [-1, -first, 256])
    assert launch.hazards.errors == []
    assert line("reads what the copy wrote") in launch.notes[0]


def test_pools_share_memory_and_a_reset_pipe_starts_again():
    arguments = {"x": ROWS[:3], "y": floats(3, 64), "addresses": ascendc.empty(3, "uint32")}
    launch = kernel("pools").launch(arguments)
    assert_array_equal(launch.outputs["y"], ROWS[:3])
    assert launch.outputs["addresses"].tolist() == [64, 64, 0]
    assert launch.hazards.errors == []


def test_the_16_bit_floats_round_as_numpys_do():
    finite = np.arange(0, 0x7C00, 37, dtype=np.uint16)
    low, high = (bits.view(np.float16).astype(np.float32) for bits in (finite, finite + 1))
    ties = (low + high) / 2
    edges = np.float32([65519.9, 65520, 2**-25, 2**-25 * 1.01, 1e-40, 3.4e38, np.inf, -0.0])
    x = np.concatenate([low, ties, -np.nextafter(ties, 0), np.nextafter(ties, 1e9), edges])
    types = {"halves": np.float16, "brains": ml_dtypes.bfloat16, "widened": np.float32}
    arguments = {name: np.zeros(len(x), dtype) for name, dtype in types.items()}
    outputs = kernel("rounds").launch({"x": x, **arguments, "count": len(x)}).outputs
    with np.errstate(over="ignore"):
        halves = x.astype(np.float16)
        expected = {"halves": halves * halves, "brains": x, "widened": halves}
        for name, dtype in types.items():
            assert outputs[name].tobytes() == expected[name].astype(dtype).tobytes(), name


def test_printf_and_dump_tensor_print(capfd):
    kernel("prints").launch({"x": ROWS[0]})
    assert capfd.readouterr().out.splitlines() == [
        f"block 0 of one: 8.00, {2**40}%",
        "DumpTensor: desc=7, addr=0x40, data_type=float32, position=UB, dump_size=8",
        "[[2.000000,4.000000,6.000000,8.000000],",
        "[10.000000,12.000000,14.000000,16.000000]]",
        "DumpTensor: desc=8, addr=0x0, data_type=float32, position=GM, dump_size=3",
        "[1.000000, 2.000000, 3.000000]",
    ]


def test_dicts_fill_structs_by_value_and_behind_a_pointer():
    source = kernel("fields<10>")
    given = {"small": 1, "inner": {"scale": 0.5, "sizes": [0, 6]}}
    arguments = {"by_value": given, "behind": {"small": 2}, "y": floats(2)}
    assert source.launch(arguments).outputs["y"].tolist() == [40, 20]
    with pytest.raises(ValueError, match=r"behind\.small must be .* from 0 to 255; got 256"):
        source.launch(arguments | {"behind": {"small": 256}})
    with pytest.raises(ascendc.CompileError, match="no member named 'large'"):
        source.launch(arguments | {"behind": {"large": 1}})


def test_one_array_for_two_parameters_is_updated_in_place():
    x = ROWS[:1]
    outputs = kernel("scale").launch({"x": x, "y": x, "tiles": 1, "factor": 3}).outputs
    assert_array_equal(outputs["x"], 3 * ROWS[:1])


def test_kind_overrides_the_source():
    source = dataclasses.replace(kernel("mixed"), kind="mix_1_1")
    a = np.eye(16, dtype=np.float16)
    assert source.launch({"a": a, "b": a, "c": floats(256), "signals": True}).kind == "mix_1_1"
