"""The convolution load and the cube's int4 forms, against products that NumPy works out."""

import numpy as np
import pytest

from tests.npu_model.isa.test_cube import rows_out
from tests.npu_model.isa.transfers import Rig, fractals, kinds, whole


def im2col(image, window, strides, dilations, padding, value):
    """`image` is [blocks, height, width, channels in a block]."""
    left, right, top, bottom = padding
    padded = np.pad(image, ((0, 0), (top, bottom), (left, right), (0, 0)), constant_values=value)
    reach = [(w - 1) * d + 1 for w, d in zip(window, dilations, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(1, 2))
    views = views[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
    return views.transpose(1, 2, 0, 4, 5, 3).reshape(views.shape[1] * views.shape[2], -1)


CONVOLUTION = {"window": (3, 2), "strides": (1, 2), "dilations": (2, 1), "padding": (1, 0, 2, 1)}
MATRIX = {"window": (1, 1), "strides": (1, 1), "dilations": (1, 1), "padding": (0, 0, 0, 0)}


@pytest.mark.parametrize(
    ("dtype", "form", "place"),
    [
        ("float16", CONVOLUTION, "A"),
        ("float16", MATRIX, "A transposed"),
        ("float32", CONVOLUTION, "B"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in (
                ("int8", CONVOLUTION, "A"),
                ("float32", MATRIX, "A transposed"),
                ("float16", CONVOLUTION, "B"),
            )
        ),
    ],
)
def test_a_part_of_the_unrolled_image_is_a_factor(dtype, form, place):
    b, block = Rig("910B3"), 32 // np.dtype(dtype).itemsize
    image, m, k = whole(dtype, 4, 7, 9, block), 21, 3 * block
    part = im2col(image, **form, value=3)[5 : 5 + m, block : block + k]
    loaded = b.buffer("loaded", 4096, dtype, memory="L0B" if place == "B" else "L0A")
    sizes = {"image": (7, 9), "channels": 4 * block, "m_start": 5, "k_start": block}
    source = b.holding(image, "L1")
    b.load_data_3d(loaded, source, m, k, **sizes, **form, value=3, transpose=place != "A")
    if place == "B":
        left, right = whole(dtype, 16, m, seed=1), part
        factors = b.holding(fractals(left, "ZZ"), "L0A"), loaded
    else:
        left = part if place == "A" else part.T
        right = whole(dtype, left.shape[1], 16, seed=1)
        factors = loaded, b.holding(fractals(right.T, "NZ"), "L0B")
    (rows, depth), columns = left.shape, right.shape[1]
    c = b.sums(rows, columns, "int32" if dtype == "int8" else "float32")
    b.mmad(c, *factors, rows, columns, depth, k_direction_align=place == "A transposed")
    np.testing.assert_array_equal(rows_out(b, c, rows, columns), left.astype(float) @ right)


def test_rows_past_the_image_are_undefined():
    b = Rig("910B3")
    loaded, c = b.buffer("loaded", 256, "float16", memory="L0A"), b.sums(16, 16, "float32")
    source = b.holding(whole("float16", 256), "L1")
    b.load_data_3d(loaded, source, 16, 16, image=(3, 4), channels=16)
    b.mmad(c, loaded, b.holding(whole("float16", 256), "L0B"), 16, 16, 16)
    b.pipe_barrier("ALL")
    b.fixpipe(b.output("y", (16, 16), "float32"), c, 16, 16, dst_pitch=16)
    assert kinds(b) == {"unwritten"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"channels": 20}, "channels must be a multiple of 16"),
        ({"k": 48}, "columns after k_start"),
        ({"strides": (0, 1)}, "each of strides"),
    ],
)
def test_a_load_that_is_not_modelled_is_refused(change, message):
    b = Rig("910B3")
    ends = (b.buffer(memory, 1024, "float16", memory=memory) for memory in ("L0A", "L1"))
    with pytest.raises(ValueError, match=message):
        b.load_data_3d(*ends, **{"m": 16, "k": 16, "image": (4, 4), "channels": 32} | change)


def test_int4_is_transposed_and_multiplied():
    def packed(x):
        return (x[:, ::2] & 0xF | x[:, 1::2] << 4).astype(np.int8)

    rng, b = np.random.default_rng(0), Rig("910B3")
    left, right = rng.integers(-8, 8, (20, 128)), rng.integers(-8, 8, (128, 64))
    loaded, c = b.buffer("loaded", 4096, "int8", memory="L0B"), b.sums(20, 64, "int32")
    source = b.buffer("source", 4096, "int8", memory="L1")
    b.data_copy(source, b.given(packed(right)), 100 * 32)  # the rows past k stay unwritten
    b.pipe_barrier("ALL")
    b.load_data_with_transpose(loaded, source, 2, dst_gap=3, int4=True)
    b.mmad(c, b.holding(fractals(packed(left), "ZZ"), "L0A"), loaded, 20, 64, 100, int4=True)
    np.testing.assert_array_equal(rows_out(b, c, 20, 64), left[:, :100] @ right[:100])


@pytest.mark.parametrize(("ties_even", "expected"), [(False, 1 + 2**-10), (True, 1)])
def test_hf32_ties(ties_even, expected):
    b, eye = Rig("910B3"), np.eye(16, dtype="float32")
    c, factors = b.sums(16, 16, "float32"), b.factors(eye * np.float32(1 + 2**-11), eye)
    b.mmad(c, *factors, 16, 16, 16, hf32=True, hf32_ties_even=ties_even)
    np.testing.assert_array_equal(rows_out(b, c, 16, 16), eye * expected)
