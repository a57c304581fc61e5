"""The L2 model against a plain least-recently-used cache that is fed every access."""

import collections

import numpy as np
import pytest

from npu_model import estimate, get_chip
from npu_model.tile import Builder

LINE = 1024  # float32 values in each copy
CHIP = get_chip("910B3", l2_bytes=256 * 4 * LINE, l2_thrash_ratio=1.0)


def lru_hit_rate(lines):
    cache, hits = collections.OrderedDict(), 0
    for line in lines:
        hits += cache.pop(line, False)
        cache[line] = True
        if len(cache) > 256:
            cache.popitem(last=False)
    return hits / len(lines)


def modelled_hit_rate(size, *cores):
    b = Builder(CHIP)
    x, row = b.input("x", size * LINE, "float32"), b.buffer("row", LINE, "float32")
    for core, lines in enumerate(cores):
        with b.vector_core(core):
            for line in lines(b.repeat, b.each):
                b.data_copy(row, x[line * LINE], LINE)
    return estimate(b.finish()).l2_hit_rate


def slices(count, size, passes, first=0):
    return lambda repeat, _: (
        first + part * size + line
        for part in repeat(count)
        for _ in repeat(passes)
        for line in repeat(size)
    )


def listed(lines):
    return lambda _, each: (line for (line,) in each([(int(line),) for line in lines]))


def there_and_back(repeat, _):
    yield from repeat(512)
    yield from (511 - line for line in repeat(512))


RANDOM = np.random.default_rng(0)
PATTERNS = {
    "slices that fit": (1024, [slices(8, 128, 4)]),
    "slices that do not": (1024, [slices(2, 512, 4)]),
    "slices that fit alone but not together": (800, [slices(2, 200, 4, at) for at in (0, 400)]),
    "two cores in step": (1024, [slices(1, 1024, 2)] * 2),
    "uniform": (1024, [listed(RANDOM.integers(1024, size=6000))]),
    "skewed": (1024, [listed(1024 * RANDOM.random(6000) ** 4)]),
    "there and back": (512, [there_and_back]),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_the_hit_rate_is_that_of_a_simulated_cache(name):
    size, cores = PATTERNS[name]
    in_step = zip(*(lines(range, list) for lines in cores), strict=True)
    expected = lru_hit_rate([line for step in in_step for line in step])
    assert modelled_hit_rate(size, *cores) == pytest.approx(expected, abs=0.07)


@pytest.mark.parametrize("slice_count", [1, 4], ids=["tensor fits L2", "only a slice fits"])
def test_a_pass_from_memory_does_not_overlap_the_later_passes_from_l2(slice_count):
    tile, tiles, cores = 2**15, 24, 40  # a slice is 60 MiB

    def running_us(passes, l2="cold", count=slice_count):
        b = Builder("910B3")
        x = b.input("x", count * cores * tiles * tile, "float16", l2=l2)
        row = b.buffer("row", tile, "float16")
        for core in range(cores):
            with b.vector_core(core):
                for part in b.repeat(count):
                    for _ in b.repeat(passes):
                        for n in b.repeat(tiles):
                            b.data_copy(row, x[((part * cores + core) * tiles + n) * tile], tile)
        result = estimate(b.finish())
        return result.time_us - result.launch_us

    in_turn = running_us(1) + 3 * slice_count * running_us(1, "warm", 1)
    assert running_us(4) == pytest.approx(in_turn, rel=0.06)
