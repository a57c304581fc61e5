"""Each instruction against NumPy, and the interpreter's memory model."""

import jax
import ml_dtypes
import numpy as np
import pytest

from npu_model import EXACT, FLOAT64, execute
from npu_model.sim.execute import interpreter, steps
from npu_model.tile import Builder
from tests.npu_model.sim.programs import all_cores_meet, double_buffered, hand_over

RNG = np.random.default_rng(0)
SIZE = 2560


def on_ub(write, x, *, chip="950PR"):
    """Runs `write(b, ub)` on a copy of `x` in UB, and returns what UB then holds."""
    b = Builder(chip)
    ub = b.buffer("ub", x.size, x.dtype)
    b.data_copy(ub, b.input("x", x.shape, x.dtype), x.size)
    write(b, ub)
    b.data_copy(b.output("y", x.shape, x.dtype), ub, x.size)
    return np.asarray(execute(b.finish(), {"x": x})["y"])


def test_masks_repeats_and_strides():
    x = RNG.standard_normal((3, 8, 128)).astype(np.float32)

    def write(b, ub):
        strides = {"block_strides": (2, 1, 0), "repeat_strides": (16, 16, 1)}
        b.mul(ub, ub[1024], ub[2048], 20, repeats=5, **strides)

    expected, lanes = x.copy(), np.arange(20)
    factors = x[2].ravel()[:40].reshape(5, 8)[:, lanes % 8]
    expected[0][:5, lanes // 8 * 16 + lanes % 8] = x[1, :5, :20] * factors
    np.testing.assert_array_equal(on_ub(write, x), expected)


def test_repeats_run_in_order_so_a_zero_stride_accumulates():
    x = RNG.standard_normal((6, 64)).astype(np.float32)
    y = on_ub(lambda b, ub: b.add(ub, ub[64], ub, 64, repeats=5, repeat_strides=(0, 8, 0)), x)
    np.testing.assert_array_equal(y[0], np.cumsum(x, axis=0)[-1])


def test_a_widening_cast_in_place_spares_only_its_first_repeat():
    x = RNG.uniform(1, 2, 2048).astype(np.float16)
    y = on_ub(lambda b, ub: b.cast(ub.reinterpret_cast("float32"), ub, 1024), x)
    right = y.view(np.float32) == x[:1024]
    assert right[:64].all()
    assert right[64:].mean() < 0.01


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("count", [5, 2049, 2500])
def test_casts_there_and_back(dtype, count):
    x = RNG.standard_normal((3, SIZE)).astype(np.float32)

    def write(b, ub):
        b.cast(ub[SIZE].reinterpret_cast(dtype), ub, count)
        b.cast(ub[2 * SIZE], ub[SIZE].reinterpret_cast(dtype), count)

    expected = x.copy()
    expected[1].view(dtype)[:count] = x[0, :count].astype(dtype)
    expected[2, :count] = x[0, :count].astype(dtype)
    np.testing.assert_array_equal(on_ub(write, x).view(np.uint32), expected.view(np.uint32))


def test_reductions_are_trees_rounded_at_every_level():
    x = np.zeros((2, 128), np.float16)
    x[1, :5] = 2048, 1, 1, 1, 9999

    def write(b, ub):
        b.whole_reduce_sum(ub, ub[128], 4)
        b.whole_reduce_max(ub[1], ub[128], 4)

    assert on_ub(write, x)[0, :3].tolist() == [2050, 2048, 0]


def test_gather_brcb_and_transpose_keep_the_bits():
    x = RNG.integers(0, 2**16, (4, 16, 16)).astype(np.uint16).view(np.float16)

    def write(b, ub):
        offsets = b.buffer("offsets", 16, "int32")
        b.create_vec_index(offsets, 0, 16)
        b.muls(offsets, offsets, 32, 16)
        b.gather(ub[256], ub, offsets, 6, 16)
        b.brcb(ub[512], ub, 2)
        b.trans_data_to_5hd(ub[768], ub, 1, row_strides=(1, 1), repeat_strides=(0, 0))

    y, source = on_ub(write, x).view(np.uint16), x[0].view(np.uint16)
    np.testing.assert_array_equal(y[1, 0], source[:, 3])
    np.testing.assert_array_equal(y[2], np.repeat(source[0, :, None], 16, axis=1))
    np.testing.assert_array_equal(y[3], source.T)


def test_nd2nz_lays_fractals_out_by_columns():
    b, x = Builder("310P3"), RNG.standard_normal((32, 48)).astype(np.float16)
    l1, ub = b.buffer("l1", x.size, "float16", memory="L1"), b.buffer("ub", x.size, "float16")
    b.data_copy_nd2nz(l1, b.input("x", x.shape, "float16"), 32, 48)
    b.data_copy(ub, l1, x.size)
    b.data_copy(b.output("y", (3, 32, 16), "float16"), ub, x.size)
    y = execute(b.finish(), {"x": x})["y"]
    np.testing.assert_array_equal(y, x.reshape(32, 3, 16).transpose(1, 0, 2))


def test_unwritten_memory_is_nan_and_outputs_start_as_zeros():
    b = Builder("310P3")
    b.data_copy(b.output("y", 16, "float32"), b.buffer("ub", 8, "float32"), 8)
    y = execute(b.finish(), {})["y"]
    assert np.isnan(y[:8]).all()
    assert not y[8:].any()


@pytest.mark.parametrize(("chip", "mode"), [("910B3", 2), ("950PR", 2), ("950PR", 4)])
def test_cores_take_turns_at_their_flags(chip, mode):
    a, w = (RNG.integers(-4, 5, shape).astype(np.float16) for shape in ((5, 16, 16), (16, 16)))
    y = execute(hand_over(5, chip=chip, mode=mode), {"a": a, "w": w})["y"]
    np.testing.assert_array_equal(y, 2 * (a @ w))


def test_all_cores_can_meet():
    assert execute(all_cores_meet(5), {})["y"][:, 0].tolist() == [1, 2, 3, 4, 0]


def test_one_compilation_serves_every_program_of_a_size_class():
    x = np.arange(1024, dtype=np.float32)
    execute(double_buffered(4)[0], {"x": x})
    compiled = interpreter._on_one_thread._cache_size()
    execute(double_buffered(2, size=512)[0], {"x": x})
    execute(all_cores_meet(3), {})
    assert interpreter._on_one_thread._cache_size() == compiled


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "k"), [("float16", 120), ("float32", 60)])
def test_large_tiles_give_the_bits_of_small_ones(dtype, k, monkeypatch):
    m, n, size = 112, 240, np.dtype(dtype).itemsize
    inputs = {name: RNG.standard_normal(2**16 // size).astype(dtype) for name in "ab"}

    def product():
        b = Builder("910B3")
        factors = [b.buffer(f"l0{x}", 2**16 // size, dtype, memory=f"L0{x.upper()}") for x in "ab"]
        for name, factor in zip("ab", factors, strict=True):
            b.load_data(factor, b.input(name, 2**16 // size, dtype), 128)
        c = b.buffer("c", m * n, "float32", memory="L0C")
        for init in (True, False):
            b.mmad(c, *factors, m, n, k, init=init)
        b.fixpipe(b.output("y", (m, n), "float32"), c, m, n, dst_pitch=n)
        program = b.finish()
        y = np.asarray(execute(program, inputs, arithmetic=program.chip.arithmetic)["y"])
        kinds = program.recording.prepared["kinds"]
        return y, {kind.width for kind in kinds if kind.form == steps.TILE}

    small, small_widths = product()
    monkeypatch.setattr(steps, "_FRACTAL_PRODUCTS_FOR_LARGE_TILES", 1)
    large, large_widths = product()
    assert (small_widths, large_widths) == ({steps.SMALL_TILE}, {steps.LARGE_TILE})
    assert np.isfinite(small).all()
    np.testing.assert_array_equal(large, small)


def test_it_works_under_jit_and_vmap_and_refuses_grad():
    program, x = double_buffered(2)[0], RNG.standard_normal((2, 512)).astype(np.float32)

    def run(x):
        return execute(program, {"x": x})["y"]

    np.testing.assert_array_equal(jax.jit(jax.vmap(run))(x), 2 * x + 1)
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda x: run(x).sum())(x[0])


def test_the_x64_flag_changes_nothing():
    x = RNG.standard_normal(512).astype(np.float32)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(execute(double_buffered(2)[0], {"x": x})["y"], 2 * x + 1)


@pytest.mark.parametrize(
    ("inputs", "arithmetic", "message"),
    [
        ({}, EXACT, "inputs must hold x"),
        ({"x": np.zeros(3, np.float32)}, EXACT, r"x must have shape \(512,\); got \(3,\)"),
        ({"x": np.zeros(512, np.int32)}, EXACT, "x must be float32 or wider; got int32"),
        ({"x": np.zeros(512, np.float32)}, FLOAT64, "must work in float32"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(inputs, arithmetic, message):
    with pytest.raises((ValueError, TypeError), match=message):
        execute(double_buffered(2)[0], inputs, arithmetic=arithmetic)


def test_programs_that_are_too_large_or_would_hang_are_refused():
    with pytest.raises(ValueError, match=r"too large to execute.*limit is 200,000,000"):
        execute(double_buffered(10**9, recorded=True)[0], {})
    with pytest.raises(ValueError, match="bytes of modelled memory and the limit is"):
        execute(double_buffered(10**5, size=8192, recorded=True)[0], {})
    with pytest.raises(ValueError, match="would hang"):
        execute(double_buffered(2, drop=[(4, "set")])[0], {"x": np.zeros(512)})
    with pytest.raises(ValueError, match="lies outside the memory"):
        on_ub(lambda b, ub: b.exp(ub[2**20], ub, 8), np.zeros(8, np.float32))
