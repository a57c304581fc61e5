import csv
import random

import openpyxl
import pytest

from npu_model.timings.measurement import Measurement
from npu_model.timings.table import read_table

MATMUL = {
    "Op Name": "aclnnMatmul_MatMulV2",
    "OP Type": "MatMulV2",
    "Task Type": "AI_CORE",
    "Task Start Time(us)": "1700000000.123\t",
    "Task Duration(us)": "12.5",
    "Block Dim": "20",
    "HF32 Eligible": "NO",
    "Input Shapes": '"128,64;64,32"',
    "Input Data Types": "FLOAT16;FLOAT16",
    "Input Formats": "ND;ND",
    "Output Shapes": '"128,32"',
    "Output Data Types": "FLOAT",
    "Output Formats": "ND",
    "aicore_time(us)": "10",
    "aic_mac_time(us)": "4",
    "aic_mac_ratio": "0.41",
    "aic_mte2_time(us)": "7",
    "aic_fixpipe_time(us)": "N/A",
    "aiv_vec_time(us)": "0",
    "aiv_mte2_time(us)": "0",
}


@pytest.fixture
def read(tmp_path):
    def read(changes, base=MATMUL):
        cells, path = base | changes, tmp_path / "op_summary.csv"
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([cells, cells.values()])
        (row,) = read_table(path)
        return row

    return read


def shapes(inputs, out, formats="ND;ND"):
    return {"Input Shapes": f'"{inputs}"', "Output Shapes": f'"{out}"', "Input Formats": formats}


def test_a_delta_rule(read):
    inputs = "200,2,64;200,2,64;200,4,32;200,4;2,4,32,64;2;200,4"
    row = read({"OP Type": "ChunkGatedDeltaRule"} | shapes(inputs, "200,4,32;2,4,32,64"))
    assert (row.op, row.flaw) == ("gdr", "")
    assert row.shape == {"seqs": 2, "t": 100, "hk": 2, "hv": 4, "dk": 64, "dv": 32}
    assert "must have a query [T, Hk, Dk]" in read({"OP Type": "ChunkGatedDeltaRule"}).flaw


def test_a_matmul(read):
    assert read({}) == Measurement(
        id="aclnnMatmul_MatMulV2",
        source="op_summary",
        cores=20,
        op="matmul",
        kernel="MatMulV2",
        dtype="f16",
        out_dtype="f32",
        shape={"m": 128, "k": 64, "n": 32},
        params={"b_layout": "kn"},
        time_us=12.5,
        pipes_us={"M": 4, "MTE2": 7},
        l2="in_model",
    )


@pytest.mark.parametrize(
    ("cells", "sizes", "params"),
    [
        (shapes("8,64;32,64", "8,32"), (8, 64, 32), {"b_layout": "nk"}),
        (shapes("8,64;64,64", "8,64"), (8, 64, 64), {}),
        (shapes("64,8;64,32", "8,32"), (8, 64, 32), {"a_layout": "km", "b_layout": "kn"}),
        (shapes("8,60;64,60", "8,64"), (8, 60, 64), {"b_layout": "nk"}),
        (shapes("8,64;64,32;32;", "8,32"), (8, 64, 32), {"b_layout": "kn", "bias": 1}),
        (shapes("8,64;64,32;;", ""), (8, 64, 32), {"b_layout": "kn"}),
        (shapes("8,60;2,4,16,16", "8,30", "ND;FRACTAL_NZ"), (8, 60, 30), {"b_layout": "nz"}),
        (shapes("8,60;4,2,16,16", "8,30", "ND;FRACTAL_NZ"), (8, 60, 30), {"b_layout": "nz"}),
        (shapes("2,3,8,64;2,3,64,32", "2,3,8,32"), (6, 8, 64, 32), {"b_layout": "kn"}),
        (shapes("3,8,64;32,64", "3,8,32"), (24, 64, 32), {"b_layout": "nk"}),
    ],
)
def test_a_matmuls_layouts_are_inferred(read, cells, sizes, params):
    row = read(cells | {"OP Type": "BatchMatMulV2"})
    assert row.shape == dict(zip("bmkn"[-len(sizes) :], sizes, strict=True))
    assert (row.params, row.flaw) == (params, "")


@pytest.mark.parametrize(
    ("types", "eligible", "dtype"),
    [("FLOAT", "YES", "hf32"), ("FLOAT", "NO", "f32"), ("DT_BF16", "YES", "bf16")],
)
def test_hf32_is_for_float32_only(read, types, eligible, dtype):
    assert read({"Input Data Types": types, "HF32 Eligible": eligible}).dtype == dtype


@pytest.mark.parametrize(
    ("kernel", "cells", "op", "shape"),
    [
        ("SoftmaxV2", shapes("8,512", "8,512"), "softmax", {"x": [8, 512]}),
        ("Add", shapes("8,4;4", "8,4"), "add", {"inputs": [[8, 4], [4]], "out": [8, 4]}),
        ("Mul", shapes(";8,4", "8,4"), "mul", {"inputs": [[8, 4]], "out": [8, 4]}),
        ("Mul", shapes("8,1;4", ""), "mul", {"inputs": [[8, 1], [4]], "out": [8, 4]}),
        ("CAST", shapes("7", "7"), "cast", {"inputs": [[7]], "out": [7]}),
        ("Relu", shapes("7", "7"), "relu", {"inputs": [[7]], "out": [7]}),
    ],
)
def test_vector_operators_take_the_vector_cores_pipes(read, kernel, cells, op, shape):
    row = read(cells | {"OP Type": kernel, "aiv_vec_time(us)": "3"})
    assert (row.op, row.shape, row.pipes_us, row.flaw) == (op, shape, {"V": 3, "MTE2": 0}, "")


def test_a_unified_cores_pipes_have_no_prefix_and_may_be_ratios(read):
    base = {name: cell for name, cell in MATMUL.items() if not name.startswith(("aic_", "aiv_"))}
    row = read({"mac_ratio": "0.5", "vec_exe_time(us)": "2", "mte3_ratio": "N/A"}, base)
    assert row.pipes_us == {"M": 5, "V": 2}


def test_kernel_details_names_its_columns_otherwise(read):
    names = {"Op Name": "Name", "OP Type": "Type", "Task Duration(us)": "Duration(us)"}
    assert read({}, {names.get(name, name): cell for name, cell in MATMUL.items()}) == read({})


@pytest.mark.parametrize(
    ("cells", "flaw"),
    [
        ({"OP Type": "AddRmsNorm"}, "operator AddRmsNorm is not modelled"),
        ({"OP Type": "N/A"}, "OP Type is empty"),
        ({"Task Type": "AI_CPU"}, "it ran as AI_CPU"),
        ({"Input Shapes": "N/A"}, "profile again at level 1"),
        ({"OP Type": "N/A", "Input Shapes": "N/A"}, "profile again at level 1"),
        ({"Input Data Types": "INT8;INT8"}, "type INT8 is not modelled"),
        (shapes("-1,64;64,32", "-1,32"), "Input Shapes must list sizes above 0"),
        (shapes("8,64;32,16", "8,16"), "no product of [8, 64] and [32, 16]"),
        (shapes("8,64", "8,16"), "two input shapes"),
        (shapes("64;64", "1"), "two axes or more"),
    ],
)
def test_a_row_that_cannot_be_modelled_keeps_its_time_and_says_why(read, cells, flaw):
    row = read(cells)
    assert flaw in row.flaw
    assert row.time_us == 12.5


def test_any_cells_give_a_flaw_or_a_whole_shape(read):
    rng, whole = random.Random(0), 0
    pieces = ["16", "64", ",", ",", ";", "0", "-", "N/A", '"', "FRACTAL_NZ", "1e9", "FLOAT"]
    for _ in range(500):
        names = rng.sample(sorted(MATMUL), 2)
        row = read({name: "".join(rng.choices(pieces, k=rng.randrange(8))) for name in names})
        assert row.flaw or min(row.shape[size] for size in "mkn") > 0
        whole += not row.flaw
    assert 50 < whole < 450


def test_a_in_fractals_keeps_its_format(read):
    row = read(shapes("4,8,16,16;64,32", "128,32", "FRACTAL_NZ;ND"))
    assert row.params == {"a_layout": "nz", "b_layout": "kn"}


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ({}, [(15, 13.25)]),
        ({"Task Start Time(us)": "1700000000000000.000"}, [(15, 12.625)]),
        ({"Task Start Time(us)": "1700000000000013.000"}, [(8, 12.5), (7, 12.5)]),
        ({"Task Start Time(us)": "1.7E+15"}, [(8, 12.5), (7, 12.5)]),
        ({"Task Type": "AI_CORE"}, [(8, 12.5), (7, 12.5)]),
        ({"Op Name": "another"}, [(8, 12.5), (7, 12.5)]),
    ],
)
def test_an_operators_tasks_on_two_kinds_of_core_are_one_row(tmp_path, second, expected):
    first = MATMUL | {"Block Dim": "8", "Task Start Time(us)": "1700000000000000.125\t"}
    other = {"Block Dim": "7", "Task Start Time(us)": "1700000000000000.875"}
    second = first | other | {"Task Type": "AI_VECTOR_CORE"} | second
    with (path := tmp_path / "op_summary.csv").open("w", newline="") as file:
        csv.writer(file).writerows([first, first.values(), second.values()])
    assert [(row.cores, row.time_us) for row in read_table(path)] == expected


def test_a_profile_without_columns_of_shapes_says_how_to_get_them(read):
    row = read({}, {name: cell for name, cell in MATMUL.items() if "put " not in name})
    assert "--task-time=l1" in row.flaw
    assert row.time_us == 12.5


@pytest.mark.parametrize(("shown", "flaw"), [("#,##0", "Excel has turned Input"), ("General", "")])
def test_a_shape_that_excel_took_for_a_number_is_a_flaw(tmp_path, shown, flaw):
    book = openpyxl.Workbook()
    book.active.append(["OP Type", "Input Shapes", "Input Data Types", "Task Duration(us)"])
    book.active.append(["SoftmaxV2", 8512, "FLOAT16", 1234.5])
    book.active["B2"].number_format = book.active["D2"].number_format = shown
    book.save(path := tmp_path / "profile.xlsx")
    (row,) = read_table(path)
    assert (row.flaw[:22], row.time_us) == (flaw, 1234.5)
    assert row.shape == ({} if flaw else {"x": [8512]})
