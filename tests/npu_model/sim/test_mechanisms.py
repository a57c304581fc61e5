"""Each mechanism of the cost model alone, with the chip's documented constants."""

import pytest

from npu_model import estimate, get_chip
from npu_model.chips.catalog import documented
from npu_model.tile import Builder

CHIP = documented("910B1")
MEMORY = CHIP["memory_gb_per_s"] * CHIP["memory_share"] * 1e3  # bytes in a microsecond


def running_us(program):
    result = estimate(program)
    return result.time_us - result.launch_us


def reading(shares, *, length=2048, pitch=4096, l2="cold", same=False, chip=CHIP):
    """Core i reads `shares[i]` tiles of 32 rows. Sizes are in bytes."""
    b = Builder(chip)
    x = b.input("x", len(shares) * max(shares) * 32 * pitch // 2, "float16", l2=l2)
    ub = b.buffer("ub", 32 * length // 2, "float16")
    for core, tiles in enumerate(shares):
        with b.vector_core(core):
            for tile in b.repeat(tiles):
                at = (core * (not same) * max(shares) + tile) * 32 * pitch // 2
                b.data_copy_pad(ub, x[at], length // 2, rows=32, pitches=(length // 2, pitch // 2))
    return running_us(b.finish())


@pytest.mark.parametrize(
    ("left", "right", "dst", "cycles_a_repeat"),
    [
        (0, 0x10100, 0x20000, 1),
        (0, 0x4000, 0x10000, 2),
        (0, 0x10000, 0x14100, 2),
        (0, 0x10100, 0x4000, 1),
        (0, 0x10100, 0x4020, 2),
        (0, 0x10100, 0x10100, 1),
    ],
)
def test_bank_conflicts_in_the_vendors_published_layouts(left, right, dst, cycles_a_repeat):
    b = Builder(CHIP)
    operands = [b.buffer(f"{n}", 4096, "float32", at=at) for n, at in enumerate((dst, left, right))]
    with b.vector_core(0):
        b.add(*operands, 64, repeats=64)
    cycles = running_us(b.finish()) * CHIP.clock_mhz
    assert cycles == pytest.approx(8 + 64 * cycles_a_repeat + 24)


def test_cores_that_finish_early_leave_the_memory_to_the_rest():
    size = 100 * 32 * 2048
    alone = size / CHIP["core_memory_bytes_per_cycle"] / CHIP.clock_mhz
    assert reading([100] * 48) == pytest.approx(48 * size / MEMORY, rel=0.01)
    assert reading([200] + [100] * 47) == pytest.approx(48 * size / MEMORY + alone, rel=0.01)


def test_a_misaligned_burst_pays_for_the_line_that_it_crosses():
    ratio = reading([100] * 48, pitch=4094) / reading([100] * 48)
    assert ratio == pytest.approx(1 + CHIP["misaligned_share"] * 512 / 2048, rel=0.01)


def test_short_bursts_are_bound_by_their_requests():
    cycles = reading([1000], length=32) * CHIP.clock_mhz
    assert cycles == pytest.approx(32_000 * CHIP["memory_request_cycles"], rel=0.01)


def test_a_warm_input_is_read_at_the_ports_rate():
    cycles = reading([100], l2="warm") * CHIP.clock_mhz
    assert cycles == pytest.approx(100 * 32 * 2048 / CHIP["gm_to_ub_bytes_per_cycle"], rel=0.01)


def test_uncached_readers_of_one_address_are_served_in_turn():
    chip = get_chip(CHIP, line_bytes_per_cycle=100)
    cycles = reading([100] * 8, l2="bypass", same=True, chip=chip) * CHIP.clock_mhz
    assert cycles == pytest.approx(8 * 100 * 32 * 2048 / 100, rel=0.01)


def test_a_groups_two_cores_count_as_one_reader_where_they_share_reads():
    chip = get_chip(CHIP, line_bytes_per_cycle=100, group_shares_reads=True)
    cycles = reading([100] * 8, l2="bypass", same=True, chip=chip) * CHIP.clock_mhz
    assert cycles == pytest.approx(4 * 100 * 32 * 2048 / 100, rel=0.01)


@pytest.mark.parametrize(("l2", "written_back"), [("bypass", False), ("cold", True)])
def test_reads_push_written_lines_out_to_memory(l2, written_back):
    b, tiles, size = Builder(get_chip(CHIP, l2_dirty_share=0)), 40, 8192
    x, y = b.input("x", (48, tiles, size), "float32", l2=l2), b.output("y", (48, tiles, size), "f4")
    ub = b.buffer("ub", 2 * size, "float32")
    for core in range(48):
        with b.vector_core(core):
            for tile in b.repeat(tiles):
                b.data_copy(ub, x[(core * tiles + tile) * size], size)
                b.data_copy(y[(core * tiles + tile) * size], ub[size], size)
    moved = x.buffer.size_bytes * (1 + written_back)
    assert running_us(b.finish()) == pytest.approx(moved / MEMORY, rel=0.02)


def test_a_launch_costs_more_with_cores_and_with_the_cube():
    def launch_us(cores):
        b = Builder(CHIP)
        for core in range(cores):
            with b.vector_core(core):
                b.pipe_barrier("V")
        return estimate(b.finish()).launch_us

    b = Builder(CHIP)
    c = b.buffer("c", 256, "float32", memory="L0C")
    with b.cube_core(0):
        b.mmad(c, *(b.buffer(m, 256, "float16", memory=m) for m in ("L0A", "L0B")), 16, 16, 16)
    assert (launch_us(1), launch_us(48)) == pytest.approx((1.02, 1.96))
    assert estimate(b.finish()).launch_us == pytest.approx(1.02 + 0.3)


def test_ten_different_calls_are_quicker_than_a_thousand_of_one():
    def timed(names):
        b = Builder("910B3")
        row = b.buffer("row", 64, "float32")
        with b.vector_core(0):
            for name in names:
                getattr(b, name)(row, row, 1.0 if name.endswith("s") else row, 64)
        return estimate(b.finish())

    names = ["add", "sub", "mul", "div", "max", "min", "adds", "muls", "maxs", "mins"]
    ten, thousand = timed(names), timed(["add"] * 1000)
    assert 1 < ten.launch_us == thousand.launch_us < ten.time_us < 2 < thousand.time_us


def copying(size_bytes, weight_bytes=0):
    """48 cores copy x to y. With weights, x is marked as an activation."""
    b, size = Builder(CHIP), 8192
    tiles, count = size_bytes // (48 * 4 * size), size_bytes // 4
    x = b.input("x", count, "float32", l2="warm" if weight_bytes else "cold")
    w, y = b.input("w", weight_bytes // 4, "float32"), b.output("y", count, "float32")
    ub = b.buffer("ub", 3 * size, "float32")
    for core in range(48):
        with b.vector_core(core):
            for tile in b.repeat(tiles):
                b.data_copy(ub, x[at := (core * tiles + tile) * size], size)
                b.data_copy(y[at], ub[size], size)
                if weight_bytes:
                    b.data_copy(ub[2 * size], w[at], size)
    return b.finish()


def test_a_loop_on_the_same_buffers_runs_from_l2_only_if_they_fit():
    small, large = copying(size := 48 * 2**20), copying(4 * size)
    warm, cold = (estimate(small, l2=start) for start in ("warm", "cold"))
    assert (warm.l2_hit_rate, cold.l2_hit_rate, estimate(large, l2="warm").l2_hit_rate) == (1, 0, 0)
    # Reads and writes share L2. Those that overflow it share the memory.
    assert warm.time_us - warm.launch_us == pytest.approx(2 * size / 5200e3, rel=0.02)
    assert cold.time_us - cold.launch_us == pytest.approx(size / MEMORY, rel=0.02)
    assert estimate(large, l2="warm").time_us == pytest.approx(8 * size / MEMORY, rel=0.02)
    with pytest.raises(ValueError, match=r"l2 must be one of.*warm"):
        estimate(small, l2="hot")


def test_in_a_model_smaller_inputs_are_likelier_to_be_in_l2_and_weights_never_are():
    quarter = CHIP["l2_bytes"] // 4
    programs = copying(quarter), copying(3 * quarter), copying(quarter, quarter)
    hits = [estimate(program, l2="in_model").l2_hit_rate for program in programs]
    assert hits == pytest.approx([0.8 / 2, 0.8 / 4, 0.8 / 2 / 2])
    assert estimate(programs[2], l2="cold").l2_hit_rate == 0


@pytest.mark.parametrize(
    ("pitch_bytes", "lines", "pieces"),
    [(8192, 1, 1), (8192 + 256, 1.5, 1.5), (8192 + 128, 1.75, 2.25), (8192 + 64, 1.875, 3.125)],
)
def test_a_row_that_starts_within_a_line_goes_into_fractals_in_pieces(pitch_bytes, lines, pieces):
    b, pitch = Builder(CHIP), pitch_bytes // 2
    x = b.input("x", 128 * pitch, "float16", l2="warm")
    panel = b.buffer("panel", 128 * 256, "float16", memory="L1")
    with b.cube_core(0):
        for _ in b.repeat(1000):
            b.data_copy_nd2nz(panel, x, 128, 256, src_pitch=pitch)
    expected = lines * CHIP["nd2nz_request_cycles"] + (pieces - 1) * CHIP["split_request_cycles"]
    assert running_us(b.finish()) * CHIP.clock_mhz / 128e3 == pytest.approx(expected, rel=0.01)
