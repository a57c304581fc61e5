"""The cube's loads, Mmad and Fixpipe against NumPy."""

import numpy as np
import pytest

from npu_model import check, estimate, execute
from npu_model.tile import Builder
from tests.npu_model.isa.transfers import (
    CHIPS,
    Rig,
    fractals,
    kinds,
    random,
    same_bits,
    use_fast_steps,
    whole,
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def times(a, b):
    return (a.astype(float) @ b.astype(float)).astype(
        "int32" if a.dtype.kind in "iu" else "float32"
    )


def rows_out(b, c, m, n):
    """Stores a result as y, runs the program, and returns y as an m x n matrix."""
    b.pipe_barrier("ALL")
    if b.chip.family != "310P":
        b.fixpipe(b.output("y", (m, n), c.dtype), c, m, n, dst_pitch=n)
        return b.run()
    down, across = -(-m // 16), -(-n // 16)
    b.data_copy(u := b.buffer("u", down * across * 256, c.dtype), c, block_len=down * across)
    b.out(u, down * across * 256)
    return from_strips(b.run(), 16 * down)[:m, :n]


def from_strips(values, height, width=16):
    return values.reshape(-1, height, width).transpose(1, 0, 2).reshape(height, -1)


@pytest.mark.parametrize(
    ("chip", "left", "right"),
    [
        *((chip, "int8", "int8") for chip in CHIPS),
        slow("310P3", "uint8", "int8"),
        slow("310P3", "uint8", "uint8"),
        *(slow("950PR", each, each) for each in ("float16", "bfloat16", "float32")),
    ],
)
def test_mmad_starts_a_sum_and_adds_to_it(chip, left, right):
    b, a, w = Rig(chip), whole(left, 30, 70), whole(right, 70, 40, seed=1)
    c, factors = b.sums(30, 40, times(a, w).dtype), b.factors(a, w)
    b.mmad(c, *factors, 30, 40, 70)
    b.pipe_barrier("M")
    b.mmad(c, *factors, 30, 40, 70, init=False)
    b.pipe_barrier("M")
    b.mmad(c, *factors, 30, 40, 0)
    same_bits(rows_out(b, c, 30, 40), 2 * times(a, w))


def test_an_integer_sum_starts_from_its_bias_and_saturates():
    b, a, w = Rig("910B3"), whole("int8", 16, 32), whole("int8", 32, 16, seed=1)
    bias = np.array([2**31 - 9, -(2**31) + 9, *range(14)], "int32")
    c = b.sums(16, 16, "int32")
    b.mmad(c, *b.factors(a, w), 16, 16, 32, bias=b.holding(bias, "BT"))
    expected = np.clip(times(a, w) + bias.astype(int), -(2**31), 2**31 - 1)
    same_bits(rows_out(b, c, 16, 16), expected.astype("int32"))


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "dtype"), [("910B3", "float16"), ("950PR", "bfloat16")])
def test_the_bias_table_widens_16_bit_floats(chip, dtype):
    b, a, w, bias = Rig(chip), whole(dtype, 16, 16), whole(dtype, 16, 32), whole(dtype, 32)
    table, c = b.buffer("table", 32, "float32", memory="BT"), b.sums(16, 32, "float32")
    b.data_copy(table, b.holding(bias, "L1"), block_len=2)
    b.mmad(c, *b.factors(a, w), 16, 32, 16, bias=table)
    np.testing.assert_array_equal(rows_out(b, c, 16, 32), times(a, w) + bias.astype("float32"))


@pytest.mark.parametrize("dtype", ["int8", slow("float16")])
@pytest.mark.parametrize("chip", CHIPS)
def test_at_m_1_the_left_operand_is_a_plain_vector(chip, dtype):
    b, a, w = Rig(chip), whole(dtype, 1, 200), whole(dtype, 200, 32, seed=1)
    vector = b.holding(np.pad(a[0], (0, 512 // a.itemsize - 200)), "L0A")
    c = b.sums(1, 32, times(a, w).dtype)
    b.mmad(c, vector, b.holding(fractals(w.T, "NZ"), "L0B"), 1, 32, 200)
    np.testing.assert_array_equal(rows_out(b, c, 1, 32), times(a, w))


def test_the_950_can_read_fractals_at_m_1_and_no_other_chip_can():
    b, a, w = Rig("950PR"), whole("int8", 1, 100), whole("int8", 100, 16, seed=1)
    b.mmad(c := b.sums(1, 16, "int32"), *b.factors(a, w), 1, 16, 100, disable_gemv=True)
    same_bits(rows_out(b, c, 1, 16), times(a, w))
    with pytest.raises(ValueError, match="has no disable_gemv"):
        (b := Rig("910B3")).mmad(c, *b.factors(a, w), 1, 16, 100, disable_gemv=True)


@pytest.mark.slow
def test_aligning_k_skips_an_odd_rows_last_fractal():
    b, a, w = Rig("910B3"), whole("float32", 32, 48), whole("float32", 36, 16)
    b.mmad(c := b.sums(32, 16, "float32"), *b.factors(a, w), 32, 16, 36, k_direction_align=True)
    np.testing.assert_array_equal(rows_out(b, c, 32, 16), times(a[:, :36], w))


@pytest.mark.slow
@pytest.mark.parametrize(("enabled", "expected"), [(True, 1.0), (False, 1 + 2.0**-15)])
def test_hf32_mode_rounds_the_factors(enabled, expected):
    b, a = Rig("910B3"), np.full((16, 1), 1 + 2.0**-15, "float32")
    b.set_hf32_mode(enabled)
    b.set_mm_layout_transform(True)
    c = b.product(a, np.ones((1, 16), "float32"))
    b.set_hf32_mode(False)
    assert (rows_out(b, c, 16, 16) == expected).all()


@pytest.mark.parametrize("field", "mnk")
def test_mmads_sizes_stop_at_4095(field):
    b, sizes = Rig("910B3"), dict.fromkeys("mnk", 16)
    operands = b.sums(16, 16, "int32"), *b.factors(whole("int8", 16, 16), whole("int8", 16, 16))
    b.mmad(*operands, **{**sizes, field: 4095})
    with pytest.raises(ValueError, match=f"the {field} must be from 0 to 4095"):
        b.mmad(*operands, **{**sizes, field: 4096})


def test_an_int8_mmad_takes_half_the_time_of_a_float16_one():
    def busy(dtype, sums):
        b = Builder("910B3")
        factors = [b.buffer(memory, 128 * 256, dtype, memory=memory) for memory in ("L0A", "L0B")]
        c = b.buffer("c", 128 * 128, sums, memory="L0C")
        for _ in b.repeat(10_000):
            b.mmad(c, *factors, 128, 128, 256)
        return estimate(b.finish()).time_us

    assert busy("int8", "int32") / busy("float16", "float32") == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("chip", "dtype"),
    [("910B3", "int8"), ("950PR", "int8"), slow("910B3", "float16"), slow("910B3", "float32")],
)
def test_transposing_loads_turn_a_row_major_b(chip, dtype):
    side = 32 if dtype == "int8" else 16
    b, a, w = Rig(chip), whole(dtype, 16, side), whole(dtype, side, 3 * side, seed=1)
    squares = [fractals(part, "ZZ") for part in np.split(w, 3, axis=1)]
    l1 = b.holding(np.concatenate([0 * squares[0], *squares]), "L1")
    right, unit = b.buffer("b", w.size, dtype, memory="L0B"), 2 if chip == "950PR" else 1
    gaps = {"dst_gap": 1} if dtype == "int8" else {"dst_frac_gap": 2}
    b.load_data_with_transpose(right, l1, 3, start_index=unit, src_stride=unit, **gaps)
    left, c = b.factors(a, w)[0], b.sums(16, 3 * side, times(a, w).dtype)
    b.mmad(c, left, right, 16, 3 * side, side)
    np.testing.assert_array_equal(rows_out(b, c, 16, 3 * side), times(a, w))
    assert b.finish().counts()["load_data_with_transpose"] == 1


@pytest.mark.parametrize("chip", CHIPS[1:])
def test_load_matrix_turns_8_bit_values(chip):
    b, a, w = Rig(chip), whole("int8", 16, 64), whole("int8", 64, 48, seed=1)
    right, c = b.buffer("b", w.size, "int8", memory="L0B"), b.sums(16, 48, "int32")
    b.load_matrix(right, b.holding(fractals(w, "NZ"), "L1"), 48, 64, src_rows=64, transpose=True)
    b.mmad(c, b.factors(a, w)[0], right, 16, 48, 64)
    same_bits(rows_out(b, c, 16, 48), times(a, w))


@pytest.mark.parametrize("dtype", ["float32", slow("int16"), slow("bfloat16")])
def test_fill_sets_runs_of_blocks(dtype):
    b, expected = Rig("910B3"), random(dtype, 4, 5, 32 // np.dtype(dtype).itemsize)
    with b.cube_core(0):
        b.init_const_value(l1 := b.holding(expected.copy(), "L1"), 7, 4, blocks=3, dst_gap=2)
        b.out(l1, expected.size)
    expected[:, :3] = 7
    same_bits(b.run(), expected)


def test_what_each_chip_can_fill():
    for chip, expected in zip(CHIPS, (set(), set(), {"unsupported"}), strict=True):
        b = Builder(chip)
        b.fill(l0a := b.buffer("a", 512, "float16", memory="L0A"), 0.0, 2)
        assert kinds(b) == expected
    b.fill(l0a, 0.0, 32767)
    with pytest.raises(ValueError, match="repeats must be from 0 to 32767"):
        b.fill(l0a, 0.0, 32768)
    with pytest.raises(ValueError, match="ignores blocks"):
        Builder("310P3").fill(l0a, 0.0, 1, blocks=2)


def parameters(scale, *, offset=0, signed=False, shift=0):
    shifting = (shift - 1) << 32 | 1 << 36 if shift else 0
    rest = shifting | offset % 512 << 37 | signed << 46
    return np.asarray(scale, "float32").view("uint32").astype("uint64") | np.uint64(rest)


def scaled(sums, scale, dtype, *, offset=0, relu=False):
    short = (np.asarray(scale, "float32").view("uint32") >> 13 << 13).view("float32")
    values = np.where(relu & (sums < 0), 0, sums.astype("float32") * short)
    if np.dtype(dtype).kind not in "iu":
        return values.astype(dtype)
    bounds = np.iinfo(dtype)
    return np.clip(np.rint(values).clip(-256, 255) + offset, bounds.min, bounds.max).astype(dtype)


@pytest.mark.parametrize("form", ["tensor", slow("float"), slow("word")])
@pytest.mark.parametrize(
    ("chip", "factors", "dtype", "relu"),
    [
        ("910B3", "int8", "float16", False),
        ("910B3", "int8", "int8", True),
        slow("910B3", "int8", "uint8", False),
        slow("910B3", "float16", "int8", False),
        slow("950PR", "int8", "bfloat16", True),
        slow("950PR", "float16", "float32", False),
    ],
)
def test_fixpipe_scales_by_a_shortened_float(chip, factors, dtype, relu, form):
    b, a, w = Rig(chip), whole(factors, 20, 32), whole(factors, 32, 24, seed=1)
    scale = np.linspace(1, 3, 24) * (0.002 if factors == "int8" else 0.7)
    scale, offset = scale if form == "tensor" else scale[5], 0 if form == "float" else -7
    words = parameters(scale, offset=offset, signed=dtype == "int8")
    if form == "tensor":
        how = {"scale": b.holding(words, "L1")}
    else:
        how = {"scale": float(scale)} if form == "float" else {"deq_scalar": int(words)}
    y = b.output("y", (20, 24), dtype)
    b.fixpipe(y, b.product(a, w), 20, 24, dst_pitch=24, relu=relu, **how)
    expected = scaled(times(a, w), scale, dtype, offset=offset, relu=relu)
    np.testing.assert_array_equal(b.run().astype(float), expected.astype(float))


@pytest.mark.parametrize("chip", ["910B3", slow("950PR")])
def test_only_a2_shifts_its_sums_before_scaling(chip):
    b, a, w = Rig(chip), whole("int8", 16, 32), whole("int8", 32, 16, seed=1)
    word, y = int(parameters(0.125, shift=1)), b.output("y", (16, 16), "float16")
    b.fixpipe(y, b.product(a, w), 16, 16, dst_pitch=16, deq_scalar=word)
    sums = np.clip(times(a, w) >> 1, -32768, 32767) if chip == "910B3" else times(a, w)
    same_bits(b.run(), scaled(sums, 0.125, "float16"))


@pytest.mark.parametrize("fast", [False, slow(True)])
@pytest.mark.parametrize(
    ("dtype", "width"), [slow("int8", 32), slow("float16", 16), ("float32", 16), ("float32", 8)]
)
def test_fixpipe_keeps_strips(dtype, width, fast, monkeypatch):
    if fast:
        use_fast_steps(monkeypatch)
    b, a, w = Rig("910B3"), whole("float16", 20, 16), whole("float16", 16, 48, seed=1)
    pitch, strips = 24 * width, -(-48 // width)
    b.fixpipe(
        *(b.output("y", (strips, pitch), dtype), b.product(a, w), 20, 48),
        dst_pitch=pitch,
        layout="NZ",
        channel_split=width == 8,
        relu=True,
        scale=1.0 if dtype == "int8" else None,
    )
    result, expected = scaled(times(a, w), 1, dtype, relu=True), np.zeros((strips, pitch), dtype)
    for strip in range(strips):
        part = result[:, strip * width :][:, :width]
        expected[strip, : part.size] = part.ravel()
    np.testing.assert_array_equal(b.run(), expected)


@pytest.mark.parametrize("how", ["add", slow("max")])
def test_the_atomic_mode_acts_on_fixpipe(how):
    b, a, w = Rig("910B3"), whole("int8", 32, 32), whole("int8", 32, 16, seed=1)
    y, c = b.output("y", (16, 16), "int32"), b.product(a, w)
    b.fixpipe(y, c, 16, 16, dst_pitch=16, src_rows=32)
    b.pipe_barrier("FIX")
    getattr(b, f"set_atomic_{how}")("int32")
    b.fixpipe(y, c[256], 16, 16, dst_pitch=16, src_rows=32)
    b.set_atomic_none()
    same_bits(b.run(), {"add": np.add, "max": np.maximum}[how](*np.split(times(a, w), 2)))


@pytest.mark.parametrize("quant", ["scalar", "vector"])
def test_the_data_copy_form_reads_its_settings(quant):
    b, a, w = Rig("910B3"), whole("int8", 16, 32), whole("int8", 32, 32, seed=1)
    scale = np.linspace(0.01, 0.02, 16) if quant == "vector" else 0.01
    y, c = b.output("y", (2, 16, 16), "float16"), b.product(a, w)
    with pytest.raises(ValueError, match="needs set_fixpipe_nz2nd_flag first"):
        b.data_copy_from_l0c(y, c, 16, 16, dst_pitch=16, quant=quant, nz2nd=True)
    b.set_fixpipe_nz2nd_flag(2, 1, 256)
    if quant == "vector":
        b.set_fix_pipe_config(b.holding(parameters(scale), "FB"))
    else:
        b.set_fixpipe_pre_quant_flag(int(parameters(scale)))
    b.data_copy_from_l0c(y, c, 16, 16, dst_pitch=16, quant=quant, nz2nd=True)
    same_bits(b.run(), scaled(np.stack(np.split(times(a, w), 2, axis=1)), scale, "float16"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 4096, "dst_pitch": 4096}, "the n must be from 0 to 4095"),
        ({"m": 8193}, "the m must be from 0 to 8192"),
        ({"dst_pitch": 15}, "the rows overlap"),
        ({"layout": "NZ", "n": 8}, "a multiple of 16"),
        ({"layout": "DN"}, "layout must be"),
        ({"unit_flag": 1}, "unit_flag must be"),
        ({"channel_split": True}, "channel_split is for"),
        ({"matrices": 2, "src_matrix_stride": 8208, "dst_matrix_stride": 256}, "to 8192"),
        ({"matrices": 2, "dst_matrix_stride": 65536}, "from 1 to 65535"),
        ({"scale": float("inf")}, "finite"),
    ],
)
def test_what_fixpipe_refuses(options, message):
    b = Rig("910B3")
    y, c = b.output("y", 256, "float32"), b.sums(16, 16, "float32")
    b.fixpipe(y, c, 8192, 4095, dst_pitch=4095)
    with pytest.raises(ValueError, match=message):
        b.fixpipe(y, c, **{"m": 16, "n": 16, "dst_pitch": 16, **options})


@pytest.mark.parametrize("mode", ["DEQ", "VDEQ16", slow("VDEQ"), slow("DEQ16")])
def test_the_310p_dequantises_on_the_way_to_ub(mode):
    b, a, w = Rig("310P3"), whole("int8", 32, 32), whole("int8", 32, 32, seed=1)
    scale = np.linspace(0.01, 0.02, 32).astype("float32" if "16" in mode else "float16")
    value, scale = {
        "DEQ": lambda: (float(scale[0]), scale[0]),
        "VDEQ": lambda: (b.holding(scale[:16]), np.tile(scale[:16], 2)),
        "DEQ16": lambda: (int(parameters(scale[0])), scale[0]),
        "VDEQ16": lambda: (b.holding(parameters(scale)), scale),
    }[mode]()
    u, bursts = b.buffer("u", 1024, "float16"), {"block_count": 2, "block_len": 2}
    b.data_copy_enhanced(u, b.product(a, w), **bursts, deq_scale=mode, deq_value=value, relu=True)
    b.out(u, 1024)
    expected = np.maximum(times(a, w).astype("float32") * scale, 0).astype("float16")
    same_bits(from_strips(b.run(), 32), expected)


@pytest.mark.slow
def test_the_310p_shifts_the_first_row_of_each_fractal_into_int16():
    b, a, w = Rig("310P3"), whole("int8", 16, 32), whole("int8", 32, 32, seed=1)
    u, how = b.holding(np.zeros(48, "int16")), {"block_mode": "vector", "deq_scale": "DEQ16"}
    b.data_copy_enhanced(
        u, b.product(a, w), block_count=2, block_len=1, dst_stride=1, deq_value=2 << 32, **how
    )
    b.out(u, 48)
    first = (times(a, w)[0] >> 3).astype("int16")
    same_bits(b.run(), np.concatenate([first[:16], 0 * first[:16], first[16:]]))


def handed_over(first=2, last=3, out=3, columns=32, tiles=3, clear=False):
    """Tiles of two Mmads and a Fixpipe each, in one buffer, with no flag between the two pipes."""
    b, a, w = Rig("910B3"), whole("int8", 16, 32), whole("int8", 32, 32, seed=1)
    y = b.output("y", (tiles, 16, columns), "int32")
    with b.cube_core(0):
        c, factors = b.sums(16, 32, "int32"), b.factors(a, w)
        for tile in b.repeat(tiles):
            b.mmad(c, *factors, 16, 32, 32, unit_flag=first)
            b.pipe_barrier("M")
            b.mmad(c, *factors, 16, 32, 32, init=False, unit_flag=last)
            b.pipe_barrier("M")
            b.fixpipe(y[tile * 16 * columns], c, 16, columns, dst_pitch=columns, unit_flag=out)
        if clear:
            b.set_fix_pipe_config(clear_unit_flags=True)
    return b, np.stack([2 * times(a, w)[:, :columns]] * tiles)


@pytest.mark.parametrize("options", [{}, {"tiles": 1, "columns": 16, "clear": True}])
def test_unit_flags_order_mmad_and_fixpipe(options):
    b, expected = handed_over(**options)
    same_bits(b.run(), expected)


@pytest.mark.parametrize(
    ("misuse", "kind"),
    [
        ({"first": 0, "last": 0, "out": 0}, "read-after-write"),
        ({"first": 0}, "write-after-read"),
        ({"first": 3}, "unmatched-flag"),
        ({"last": 2}, "unmatched-flag"),
        ({"out": 0}, "read-after-write"),
        ({"out": 2}, "unmatched-flag"),
        ({"columns": 16}, "unmatched-flag"),
        ({"columns": 16, "tiles": 1}, "unmatched-flag"),
    ],
)
def test_a_misused_unit_flag_is_found(misuse, kind):
    assert kind in kinds(handed_over(**misuse)[0])


def test_a_wait_for_a_unit_flag_that_never_comes_is_not_executed():
    b, _ = handed_over(last=2)
    with pytest.raises(ValueError, match="may hang"):
        execute(b.finish(), b.values)


def test_unit_flags_take_time_and_hold_in_long_loops():
    def each_tile(**flags):
        short, long = (handed_over(tiles=n, **flags)[0].finish() for n in (1000, 200_000))
        return (estimate(long).time_us - estimate(short).time_us) / 199_000

    assert each_tile() > 1.2 * each_tile(first=0, last=0, out=0)
    assert not check(handed_over(tiles=2000)[0].finish())
