"""The address ranges of loops, against the bytes that the unrolled calls touch."""

import numpy as np
import pytest

from npu_model.ir.footprints import footprints_of, ranges_of
from npu_model.tile import Builder

SIZE = 2**16


def random_stores(seed):
    """Cores store rows in nested loops. Returns the program and, for each core, its bytes."""
    rng, b = np.random.default_rng(seed), Builder("950PR")
    y, u = b.output("y", SIZE, "float16"), b.buffer("u", 4096, "float16")
    touched = np.zeros((3, 2 * SIZE), bool)
    strides = rng.choice([0, 7, 16, 24, 48, 96, 640, -16], 3).tolist()
    for core in range(3):
        counts, start = rng.integers(1, 24, 2).tolist(), 2000 + int(rng.integers(0, 60))
        rows, count = int(rng.integers(1, 9)), int(rng.integers(1, 20))
        listed = rng.permutation(counts[1]) if seed % 3 == 0 else np.arange(counts[1])

        def places(outer, inner, start=start):
            return (start + i * strides[0] + j * strides[1] for i in outer for (j,) in inner())

        pitch = abs(strides[2]) + count
        with b.vector_core(core):
            for at in places(b.repeat(counts[0]), lambda listed=listed: b.each(listed[:, None])):
                b.data_copy_pad(y[at], u, count, rows=rows, pitches=(pitch, 32))
        for at in places(range(counts[0]), lambda listed=listed: listed[:, None]):
            for first in 2 * (at + np.arange(rows) * pitch):
                touched[core, first : first + 2 * count] = True
    return b.finish(), touched


def situations(by_core, where):
    """Which sets of cores share a byte, and which share a cache line."""
    code = (by_core * 2 ** np.arange(len(by_core))[:, None]).sum(axis=0)
    lines = np.bitwise_or.reduce(code.reshape(-1, 64), axis=1)
    return set(code[where]), set(lines[where.reshape(-1, 64).any(axis=1)])


@pytest.mark.parametrize("seed", range(60))
def test_the_windows_show_all_that_the_whole_tensor_does(seed):
    program, touched = random_stores(seed)
    found = footprints_of(program.recording)
    assert found.start.min() == np.flatnonzero(touched.any(axis=0))[0]
    assert found.stop.max() == np.flatnonzero(touched.any(axis=0))[-1] + 1
    pieces, *windows = ranges_of(found, 2 * SIZE)
    painted, inside = np.zeros_like(touched), np.zeros(2 * SIZE, bool)
    for core, start, stop in zip(pieces.core, pieces.start, pieces.stop, strict=True):
        painted[{1: 0, 2: 1, 4: 2}[core], start:stop] = True
    for start, stop in zip(*windows, strict=True):
        inside[start:stop] = True
    assert not (painted & ~touched).any()
    np.testing.assert_array_equal(painted[:, inside], touched[:, inside])
    (in_bytes, in_lines), (all_bytes, all_lines) = (
        situations(x, where) for x, where in ((painted, inside), (touched, inside | True))
    )
    assert in_bytes == all_bytes
    assert in_lines >= all_lines


def test_cores_that_take_turns_over_a_billion_rows_need_few_ranges():
    b = Builder("910B3")
    y, u = b.output("y", (10**9, 8), "float32"), b.buffer("u", 8, "float32")
    for core in b.blocks(40):
        for i in b.repeat(10**9 // 40):
            b.data_copy(y[(40 * i + core) * 8], u, 8)
    assert len(ranges_of(footprints_of(b.finish().recording), 32 * 10**9).pieces.start) < 1000
