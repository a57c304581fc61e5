"""The copies against NumPy, and each of their fields on both sides of its limit."""

import numpy as np
import pytest

from npu_model import check, execute
from npu_model.tile import Builder
from tests.npu_model.isa.transfers import CHIPS, Rig, kinds, random, same_bits, use_fast_steps


def cases(quick, others):
    return [*quick, *(pytest.param(each, marks=pytest.mark.slow) for each in others.split())]


TYPES = cases(["int8", "float32"], "uint8 int16 uint16 float16 bfloat16 int32 uint32 int64 uint64")


@pytest.fixture(params=cases(["plain"], "fast"))
def steps(request, monkeypatch):
    if request.param == "fast":
        use_fast_steps(monkeypatch)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("chip", CHIPS)
def test_bursts_skip_their_gaps(chip, dtype, steps):
    block = 32 // np.dtype(dtype).itemsize
    b, x, old = Rig(chip), random(dtype, 3, 3, block), random(dtype, 3, 4, block, seed=1)
    b.data_copy(
        u := b.holding(old), b.given(x), block_count=3, block_len=2, src_stride=1, dst_stride=2
    )
    b.out(u, old.size)
    if (chip, dtype) == ("310P3", "bfloat16"):
        assert kinds(b) == {"unsupported"}
    else:
        same_bits(b.run(), np.concatenate([x[:, :2], old[:, 2:]], axis=1))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("left", "right"), [(0, 0), (2, 0), (0, 3), (1, 4)])
def test_padding_surrounds_each_row_and_fills_its_block(dtype, left, right, steps):
    size = np.dtype(dtype).itemsize
    b, x, expected = Rig("910B3"), random(dtype, 3, 7), random(dtype, 3, 32, seed=1)
    u, value = b.holding(expected.copy()), 0 if size == 8 else 9
    b.data_copy_pad(u, b.given(x), 5, rows=3, pitches=(32, 7), left=left, right=right, value=value)
    b.out(u, expected.size)
    end = -(-(left + 5 + right) * size // 32) * 32 // size
    expected[:, :end] = value if left or right else x[:, :1]
    expected[:, left : left + 5] = x[:, :5]
    same_bits(b.run(), expected)


@pytest.mark.parametrize("preset", [None, -2.0])
def test_padding_without_a_value_is_the_set_one_or_undefined(preset):
    b, x = Rig("950PR"), random("float32", 5)
    if preset:
        b.set_pad_value(preset)
    b.data_copy_pad(u := b.holding(np.zeros(8, "float32")), b.given(x), 5, pitches=(0, 0), right=1)
    b.out(u, 8)
    assert kinds(b) == (set() if preset else {"unwritten"})
    result = execute(b.finish(), b.values)["y"]
    np.testing.assert_array_equal(result, [*x, *[preset or np.nan] * 3])


def test_the_last_block_is_filled_when_the_count_is_a_loop_index():
    b, x, expected = Rig("910B3"), random("float32", 16), np.zeros((4, 16), "float32")
    u, source, counts = b.holding(expected.copy()), b.given(x), [3, 8, 0, 15]
    for row, count in b.each(enumerate(counts)):
        b.data_copy_pad(u[16 * row], source, count, pitches=(0, 0))
    b.out(u, 64)
    for row, count in enumerate(counts):
        expected[row, : -(-count // 8) * 8] = x[0]
        expected[row, :count] = x[:count]
    same_bits(b.run(), expected)


def test_the_filled_block_races_but_is_not_out_of_bounds():
    for size, expected in ((5, set()), (8, {"read-after-write"})):
        b = Rig("910B3")
        with b.vector_core(0):
            u = b.buffer("u", size, "float32")
            b.data_copy_pad(u, b.given(random("float32", 5)), 5, pitches=(0, 0))
            if size == 8:
                b.muls(b.buffer("v", 8, "float32"), u, 2.0, [0b11100000, 0], repeats=1)
        assert kinds(b) == expected
        assert b.finish().counts()["data_copy_pad"] == 1


def test_a_store_writes_only_its_rows_and_compact_rows_have_no_gaps():
    b, x = Rig("950PR"), random("float32", 3, 7)
    u, y = b.buffer("u", 16, "float32"), b.output("y", (3, 6), "float32")
    b.data_copy_pad(u, b.given(x), 5, rows=3, pitches=(5, 7), compact=True)
    b.flag("MTE2", "MTE3")
    b.data_copy_pad(y, u, 5, rows=3, pitches=(6, 5), compact=True)
    same_bits(b.run(), np.pad(x[:, :5], [(0, 0), (0, 1)]))


@pytest.mark.parametrize("dtype", cases(["int8"], "float16 float32 uint16"))
@pytest.mark.parametrize(("chip", "memory"), [("910B3", "L1"), ("310P3", "UB"), ("950PR", "UB")])
def test_nd_to_nz_with_every_stride(chip, memory, dtype, steps):
    block = 32 // np.dtype(dtype).itemsize
    columns, pitch = block + 3, 2 * block
    b, x, expected = Rig(chip), random(dtype, 2, 4, pitch), random(dtype, 24, block, seed=1)
    b.data_copy_nd2nz(
        *(local := b.holding(expected.copy(), memory), b.given(x), 3, columns),
        src_pitch=pitch,
        dst_c0_stride=11,
        dst_n_stride=2,
        matrices=2,
        src_matrix_stride=4 * pitch,
        dst_matrix_stride=6 * block,
    )
    if memory == "L1":
        with b.cube_core(0):
            b.out(local, expected.size)
    else:
        b.out(local, expected.size)
    for matrix, row in np.ndindex(2, 3):
        strips = np.pad(x[matrix, row, :columns], (0, block - 3)).reshape(2, block)
        expected[[6 * matrix + 2 * row, 6 * matrix + 2 * row + 11]] = strips
    same_bits(b.run(), expected)
    assert b.finish().counts()["data_copy_nd2nz"] == 1


@pytest.mark.parametrize("dtype", cases(["float32"], "float16 int16"))
@pytest.mark.parametrize("chip", CHIPS)
def test_nz_to_nd_with_every_stride(chip, dtype, steps):
    b, x, expected = Rig(chip), random(dtype, 2, 256), np.zeros((4, 160), dtype)
    b.data_copy_nz2nd(
        *(b.output("y", expected.shape, dtype), b.holding(x), 4, 32),
        dst_pitch=160,
        src_n_stride=5,
        matrices=2,
        dst_matrix_stride=48,
    )
    for matrix, strip in np.ndindex(2, 2):
        expected[:, 48 * matrix + 16 * strip :][:, :16] = x[matrix, 80 * strip :][:64].reshape(
            4, 16
        )
    same_bits(b.run(), expected)


def test_loop_mode_repeats_the_copies_of_its_direction_until_it_is_reset():
    b, x, expected = Rig("950PR"), random("float32", 200), np.zeros(160, "float32")
    u, source = b.holding(expected.copy()), b.given(x)
    b.set_loop_mode_para("OUT_TO_UB", sizes=(3, 2), src_strides=(40, 400), dst_strides=(64, 256))
    b.data_copy(u, source, 8)
    b.out(u, 160)
    b.reset_loop_mode_para("OUT_TO_UB")
    b.nd_dma_dci()
    b.data_copy(b.buffer("once", 8, "float32"), source, 8)
    for outer, inner in np.ndindex(2, 3):
        expected[64 * outer + 16 * inner :][:8] = x[100 * outer + 10 * inner :][:8]
    same_bits(b.run(), expected)
    assert b.finish().counts()["data_copy"] == 4


@pytest.mark.parametrize("dtype", cases(["float32"], "int8 int16 float16 bfloat16 int32"))
@pytest.mark.parametrize("how", ["add", "max", "min"])
@pytest.mark.parametrize("call", cases(["data_copy"], "data_copy_pad"))
def test_an_atomic_copy_combines_with_gm_until_the_mode_ends(call, how, dtype, steps):
    b, (old, new) = Rig("910B3"), random(dtype, 2, 64)
    y, first, second = b.output("y", 96, dtype), b.holding(old), b.holding(new)
    b.data_copy(y, first, 64)
    b.pipe_barrier("MTE3")
    getattr(b, f"set_atomic_{how}")(dtype)
    getattr(b, call)(y, second, 64, **({"pitches": (0, 0)} if "pad" in call else {}))
    b.disable_dma_atomic()
    b.data_copy(y[64], second, 32)
    combined = {"add": np.add, "max": np.maximum, "min": np.minimum}[how](old, new)
    same_bits(b.run(), np.concatenate([combined, new[:32]]))


def test_the_atomic_mode_belongs_to_one_core_and_one_type():
    b = Rig("910B3")
    y, u = b.output("y", 16, "float16"), b.buffer("u", 16, "float16")
    with b.vector_core(0):
        b.set_atomic_add("float32")
        with pytest.raises(TypeError, match="set for float32, and 'y' is written as float16"):
            b.data_copy(y, u, 16)
    with b.vector_core(1):
        b.data_copy(y, u, 16)
    with pytest.raises(ValueError, match="another kind of block"):
        b.data_copy(y, u, 16)
    assert not any(call.reads_dst for call in b.finish().listing())
    with pytest.raises(TypeError, match="takes int16, float16, float32; got int32"):
        Builder("310P3").set_atomic_add("int32")


def tensors(chip, dst, src, dtype="float16"):
    b = Builder(chip)

    def one(name, memory):
        if memory == "GM":
            return b.workspace(name, 2**42, dtype)
        return b.buffer(name, 1024, dtype, memory=memory)

    return b, one("dst", dst), one("src", src)


BURSTS, MATRIX = {"block_len": 1}, {"rows": 16, "columns": 16}
MATRICES = {**MATRIX, "matrices": 2, "dst_matrix_stride": 256}
PAD = {"count": 1, "pitches": (16, 16)}


@pytest.mark.parametrize(
    ("call", "path", "others", "field", "legal", "illegal"),
    [
        *(
            ("data_copy", path, BURSTS, field, most, most + 1)
            for path in ("UB GM", "GM UB", "UB UB", "L1 GM", "GM L1")
            for field, most in (
                *(("block_count", 4095), ("block_len", 65535)),
                *(("src_stride", 65535), ("dst_stride", 65535)),
            )
        ),
        ("data_copy", "L1 UB", BURSTS, "block_count", 1, 0),
        ("data_copy_pad", "UB GM", PAD, "rows", 4095, 4096),
        ("data_copy_pad", "UB GM", PAD, "count", 2**20 - 1, 2**20),
        ("data_copy_pad", "UB GM", PAD, "left", 16, 17),
        ("data_copy_pad", "UB GM", PAD, "right", 16, 17),
        ("data_copy_nd2nz", "L1 GM", MATRIX, "rows", 16384, 16385),
        ("data_copy_nd2nz", "L1 GM", MATRIX, "columns", 65535, 65536),
        ("data_copy_nd2nz", "L1 GM", MATRIX, "src_pitch", 65535, 65536),
        ("data_copy_nd2nz", "L1 GM", MATRIX, "src_pitch", 1, 0),
        ("data_copy_nd2nz", "L1 GM", MATRIX, "dst_c0_stride", 16384, 16385),
        ("data_copy_nd2nz", "L1 GM", MATRIX, "dst_n_stride", 16384, 16385),
        ("data_copy_nd2nz", "L1 GM", MATRICES, "matrices", 4095, 4096),
        ("data_copy_nd2nz", "L1 GM", MATRICES, "src_matrix_stride", 65535, 65536),
        ("data_copy_nd2nz", "L1 GM", MATRICES, "dst_matrix_stride", 16384, 16385),
        ("data_copy_nd2nz", "UB GM", MATRICES, "dst_matrix_stride", 65535, 65536),
        ("data_copy_nz2nd", "GM UB", {**MATRIX, "src_n_stride": 1}, "rows", 8192, 8193),
        ("data_copy_nz2nd", "GM UB", MATRIX, "columns", 8192, 8208),
        ("data_copy_nz2nd", "GM UB", MATRIX, "columns", 32, 24),
        ("data_copy_nz2nd", "GM UB", MATRIX, "src_n_stride", 4096, 4097),
        ("data_copy_nz2nd", "GM UB", MATRIX, "dst_pitch", 65535, 65536),
        ("data_copy_nz2nd", "GM UB", MATRICES, "src_matrix_stride", 512, 513),
        ("data_copy_transposed", "UB GM", MATRIX, "dst_pitch", 2**20 - 1, 2**20),
        ("load_data", "L0A L1", {}, "repeats", 255, 256),
        *(
            (call, "L0B L1", {"repeats": 1}, field, 65535, 65536)
            for call in ("load_data", "load_data_with_transpose")
            for field in ("start_index", "src_stride", "dst_gap")
        ),
        ("load_data_with_transpose", "L0B L1", {"repeats": 1}, "dst_frac_gap", 65535, 65536),
    ],
)
def test_each_field_on_both_sides_of_its_limit(call, path, others, field, legal, illegal):
    b, dst, src = tensors("910B3", *path.split())
    getattr(b, call)(dst, src, **{**others, field: legal})
    with pytest.raises(ValueError, match=f"the {field} must be .*; got {illegal}"):
        getattr(b, call)(dst, src, **{**others, field: illegal})


@pytest.mark.parametrize(
    ("chip", "path", "legal", "illegal"),
    [
        ("910B3", "UB GM", (16, 2**31), (16, 2**31 + 1)),
        ("910B3", "UB GM", (16, 1), (16, 0)),
        ("950PR", "UB GM", (16, 0), (0, 16)),
        ("950PR", "UB GM", (16, 2**39), (16, 2**39 + 1)),
        ("950PR", "GM UB", (1, 16 * 65536), (1, 16 * 65537)),
    ],
)
def test_the_gaps_of_a_padded_copy(chip, path, legal, illegal):
    b, dst, src = tensors(chip, *path.split())
    b.data_copy_pad(dst, src, 1, rows=2, pitches=legal)
    with pytest.raises(ValueError, match="gap between rows"):
        b.data_copy_pad(dst, src, 1, rows=2, pitches=illegal)


def test_paths_that_a_form_does_not_have():
    b, dst, src = tensors("910B3", "UB", "UB")
    with pytest.raises(ValueError, match="exactly one end in GM"):
        b.data_copy_pad(dst, src, **PAD)
    b, dst, src = tensors("910B3", "L1", "GM")
    b.data_copy_pad(dst, src, **PAD)
    assert kinds(b) == {"unsupported"}
    b, dst, src = tensors("310P3", "L1", "UB")
    b.data_copy_nd2nz(dst, src, **MATRIX)
    assert kinds(b) == {"unsupported"}


@pytest.mark.parametrize(
    ("chip", "table", "dtype", "legal", "illegal"),
    [
        ("910B3", "BT", "float32", 2, 3),
        ("950PR", "BT", "int32", 65534, 65536),
        ("910B3", "FB", "uint64", 4, 2),
        ("950PR", "FB", "uint64", 2, 1),
    ],
)
def test_the_cubes_tables_are_written_in_larger_units(chip, table, dtype, legal, illegal):
    b, dst, src = tensors(chip, table, "L1", dtype)
    b.data_copy(dst, src, block_len=legal)
    with pytest.raises(ValueError, match="the block_len must be a multiple of"):
        b.data_copy(dst, src, block_len=illegal)


@pytest.mark.parametrize(
    ("field", "legal", "illegal"),
    [("sizes", 2**21 - 1, 2**21), ("src_strides", 32, 16), ("dst_strides", 2**40 - 1, 2**40)],
)
def test_the_limits_of_loop_mode(field, legal, illegal):
    b, fields = Builder("950PR"), dict.fromkeys(("sizes", "src_strides", "dst_strides"), (0, 0))
    b.set_loop_mode_para("UB_TO_OUT", **{**fields, field: (0, legal)})
    with pytest.raises(ValueError, match=f"the {field} must be"):
        b.set_loop_mode_para("UB_TO_OUT", **{**fields, field: (0, illegal)})


def test_a_stride_from_a_loop_index_is_judged_by_check():
    for last, expected in ((65535, set()), (65536, {"unsupported"})):
        b = Builder("950PR")
        x, u = b.input("x", 2**21, "float16"), b.buffer("u", 32, "float16")
        for (gap,) in b.each([(0,), (last,)]):
            b.data_copy(u, x, block_count=2, block_len=1, src_stride=gap)
            b.pipe_barrier("MTE2")
        assert kinds(b) == expected


@pytest.mark.parametrize(
    ("chip", "call"),
    [
        ("310P3", lambda b: b.set_atomic_max("float32")),
        ("910B3", lambda b: b.nd_dma_dci()),
        ("910B3", lambda b: b.reset_loop_mode_para("UB_TO_OUT")),
        ("310P3", lambda b: b.set_hf32_mode(False)),
    ],
)
def test_a_setting_that_the_chip_lacks(chip, call):
    call(b := Builder(chip))
    assert "unsupported" in kinds(b)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("rows", "pitch"), [(5000, 16), (3, 8 * 65540), (3, 0)])
def test_copy_rows_takes_several_calls_where_one_cannot_do(chip, rows, pitch):
    b, x = Rig(chip), random("float32", (rows - 1) * pitch + 8)
    b.copy_rows(
        u := b.buffer("u", rows * 8, "float32"), b.given(x), 8, rows=rows, pitches=(8, pitch)
    )
    b.out(u, rows * 8)
    same_bits(b.run(), x[np.arange(rows)[:, None] * pitch + np.arange(8)])


def test_copy_matrix_takes_a_call_for_each_row_past_the_largest_pitch():
    for pitch, calls in ((65535, 1), (65536, 16)):
        b, x = Rig("910B3"), random("float32", 16, pitch)
        with b.cube_core(0):
            l1 = b.buffer("l1", 256, "float32", memory="L1")
            b.copy_matrix(l1, b.given(x), 16, 16, src_pitch=pitch)
            b.out(l1, 256)
        same_bits(b.run(), np.stack([x[:, :8], x[:, 8:16]]))
        assert b.finish().counts()["data_copy_nd2nz"] == calls
        assert not check(b.finish())


def test_the_950_takes_64_bit_values_from_nz_to_nd():
    b, x = Rig("950PR"), random("int64", 2, 4, 16)
    with b.vector_core(0):
        b.data_copy_nz2nd(b.output("y", (4, 32), "int64"), b.holding(x), 4, 32)
    same_bits(b.run(), x.transpose(1, 0, 2))
