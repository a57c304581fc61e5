"""Rules of the copies and the cube that join several fields, or that a loop index can break."""

import numpy as np
import pytest

from npu_model import check
from npu_model.tile import Builder
from tests.npu_model.isa.transfers import kinds

ERRORS = TypeError, ValueError
SQUARE = {"m": 16, "n": 16, "dst_pitch": 256}
MATRIX = {"rows": 16, "columns": 32}
ROWS = {"count": 16, "pitches": (16, 16)}


def ends(chip, path, types):
    """A builder, a destination and a source."""
    b, dtypes = Builder(chip), types.split()
    tensors = [
        b.workspace(name, 2**16, dtype)
        if memory == "GM"
        else b.buffer(name, 4096, dtype, memory=memory)
        for name, memory, dtype in zip(
            ("dst", "src"), path.split(), (dtypes[0], dtypes[-1]), strict=True
        )
    ]
    return b, *tensors


@pytest.mark.parametrize(
    ("chip", "call", "path", "types", "legal", "change", "message"),
    [
        ("950PR", "data_copy_nd2nz", "L1 UB", "int8", MATRIX, {"matrices": 2}, "matrices from UB"),
        ("950PR", "data_copy_nd2nz", "L1 UB", "int8", MATRIX, {"rows": 0}, "rows must be from 1"),
        ("950PR", "data_copy_pad", "L1 GM", "int16", ROWS, {"rows": 0}, "rows must be from 1"),
        ("950PR", "data_copy_pad", "L1 GM", "int16", ROWS, {"count": 0, "compact": True}, "from 1"),
        (
            "910B3",
            "load_data_with_transpose",
            "L0B L1",
            "int8",
            {"repeats": 3, "dst_frac_gap": 2},
            {"repeats": 4},
            "overlap",
        ),
        (
            "310P3",
            "load_matrix",
            "L0B L1",
            "int8",
            {"side": 32, "k": 32, "src_rows": 32},
            {"transpose": True},
            "no load that transposes",
        ),
        (
            "310P3",
            "broadcast_vec_to_mm",
            "L0C UB",
            "float32",
            {"m": 16, "n": 4080},
            {"n": 4081},
            "1 to 4080",
        ),
        ("950PR", "fixpipe", "UB L0C", "float32", {**SQUARE, "n": 8}, {"n": 9}, "length of a row"),
        ("950PR", "fixpipe", "L1 L0C", "float16 float32", SQUARE, {"n": 8}, "length of a row"),
        (
            "910B3",
            "fixpipe",
            "GM L0C",
            "float32",
            {**SQUARE, "layout": "NZ"},
            {"dst_pitch": 260},
            "multiple of 32",
        ),
        *(
            (
                "910B3",
                "fixpipe",
                "GM L0C",
                "float16 int32",
                {**SQUARE, name: good},
                {name: bad},
                "normal",
            )
            for name, good, bad in (
                ("deq_scalar", 0x7F7F_E000 | 1 << 46, 0x7F80_0000),
                ("deq_scalar", 0x0080_0000, 0x007F_E000),
                ("scale", np.float32(2), np.float32("inf")),
            )
        ),
    ],
)
def test_a_call_on_both_sides_of_a_rule(chip, call, path, types, legal, change, message):
    b, dst, src = ends(chip, path, types)
    getattr(b, call)(dst, src, **legal)
    with pytest.raises(ERRORS, match=message):
        getattr(b, call)(dst, src, **{**legal, **change})


@pytest.mark.parametrize(
    ("chip", "path", "advice"),
    [
        ("910B3", "L0A L1", "load_data"),
        ("910B3", "L0B GM", "load_data"),
        ("910B3", "GM L0C", "fixpipe"),
        ("950PR", "L1 L0C", "fixpipe"),
        ("310P3", "L0C UB", "broadcast_vec_to_mm"),
    ],
)
def test_data_copy_leaves_the_cubes_paths_to_their_own_calls(chip, path, advice):
    b, dst, src = ends(chip, path, "float32")
    with pytest.raises(ValueError, match=f"use {advice}"):
        b.data_copy(dst, src, 256)


def test_the_settings_of_the_data_copy_form():
    b, dst, src = ends("950PR", "GM L0C", "bfloat16 int32")
    b.set_fixpipe_pre_quant_flag(0x3F80_0000)
    b.data_copy_from_l0c(dst.reinterpret_cast("float16"), src, **SQUARE, quant="scalar")
    for to in (dst, b.buffer("u", 256, "float16")):
        with pytest.raises(ValueError, match="use fixpipe"):
            b.data_copy_from_l0c(to, src, **SQUARE, quant="scalar")
    b.set_fixpipe_nz2nd_flag(2, 0, 256)
    with pytest.raises(ValueError, match="src_matrix_stride"):
        Builder("910B3").set_fixpipe_nz2nd_flag(2, 0, 256)


def in_loop_mode(b, dst, src, at):
    b.set_loop_mode_para("OUT_TO_UB", sizes=(1, 1), src_strides=(0, 0), dst_strides=(0, 0))
    b.data_copy(dst, src[at], 8)
    b.reset_loop_mode_para("OUT_TO_UB")


@pytest.mark.parametrize(
    ("path", "write", "legal", "illegal", "kind"),
    [
        ("UB GM", in_loop_mode, 8, 4, "unsupported"),
        (
            "UB GM",
            lambda b, d, s, n: b.data_copy_pad(d, s, 8, rows=2, pitches=(8, 8 - n)),
            8,
            9,
            "unsupported",
        ),
        (
            "GM L0C",
            lambda b, d, s, n: b.fixpipe(d[n], s, **SQUARE, layout="NZ"),
            8,
            4,
            "unsupported",
        ),
        ("GM L0C", lambda b, d, s, n: b.fixpipe(d, s, 16, 16, dst_pitch=32 - n), 16, 17, "overlap"),
        (
            "L0B L1",
            lambda b, d, s, n: b.load_data_with_transpose(
                d.reinterpret_cast("int8"), s.reinterpret_cast("int8"), 1 + n, dst_frac_gap=2
            ),
            2,
            3,
            "unsupported",
        ),
    ],
)
def test_a_rule_that_only_a_later_iteration_breaks(path, write, legal, illegal, kind):
    for step in (legal, illegal):
        b, dst, src = ends("950PR", path, "float32")
        with b.core(0):
            for i in b.repeat(2):
                write(b, dst, src, i * step)
                b.pipe_barrier("ALL")
        assert (kind in kinds(b)) == (step == illegal)


@pytest.mark.parametrize(
    ("strip", "row", "overlaps"),
    [(16, 1, False), (15, 1, True), (16, 2, True), (1, 2, False), (3, 2, False)],
)
def test_strips_may_interleave_but_not_overlap(strip, row, overlaps):
    b, dst, src = ends("910B3", "L1 GM", "float16")
    b.data_copy_nd2nz(dst, src, **MATRIX, dst_c0_stride=strip, dst_n_stride=row)
    assert ("overlap" in kinds(b)) == overlaps


@pytest.mark.parametrize(("free", "fits"), [(1024, True), (992, False)])
def test_nd_to_nz_from_ub_needs_room_for_its_result(free, fits):
    b, dst, src = ends("950PR", "L1 UB", "float16")
    last = b.buffer("last", 16, "float16", at=b.chip.ub_bytes - free - 32)
    with b.vector_core(0):
        b.duplicate(last, 0.0, 16)
        b.data_copy_nd2nz(dst, src, **MATRIX)
    assert ("over-capacity" not in kinds(b)) == fits


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_the_310p_has_no_relu_of_unsigned_sums(dtype):
    b, dst, src = ends("310P3", "UB L0C", dtype)
    b.data_copy_enhanced(dst, src, block_len=1, relu=True)
    assert any("no relu" in h.message for h in check(b.finish())) == (dtype == "uint32")
