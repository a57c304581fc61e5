"""Small programs that several tests share."""

import itertools

from npu_model.tile import Builder

TILE = 256


def double_buffered(tiles, *, chip="310P3", drop=(), size=TILE, work=1, recorded=False):
    """y = 2 x + 1 with hand-written flags. `drop` lists flags to leave out, by number."""
    b = Builder(chip)
    x, y = b.input("x", tiles * size, "float32"), b.output("y", tiles * size, "float32")
    loaded, result = ([b.buffer(f"{name}{i}", size, "float32") for i in (0, 1)] for name in "ab")
    numbers, pending = itertools.count(), {}

    def signal(*flag):
        pending[flag] = next(numbers)
        if (pending[flag], "set") not in drop:
            b.set_flag(*flag)

    def wait(*flag):
        if (pending[flag], "wait") not in drop:
            b.wait_flag(*flag)

    frees = [(*pipes, i) for pipes in (("V", "MTE2"), ("MTE3", "V")) for i in (0, 1)]
    for flag in frees:
        signal(*flag)
    for tile in b.repeat(tiles, unroll=2) if recorded else range(tiles):
        i = tile % 2
        wait("V", "MTE2", i)
        b.data_copy(loaded[i], x[tile * size], size)
        signal("MTE2", "V", i)
        wait("MTE2", "V", i)
        wait("MTE3", "V", i)
        for _ in range(work):
            b.muls(result[i], loaded[i], 2.0, size)
        signal("V", "MTE2", i)
        b.adds(result[i], result[i], 1.0, size)
        signal("V", "MTE3", i)
        wait("V", "MTE3", i)
        b.data_copy(y[tile * size], result[i], size)
        signal("MTE3", "V", i)
    for flag in frees:
        wait(*flag)
    return b.finish(), next(numbers)


def hand_over(tiles, *, chip="910B3", signal_back=True, mode=2):
    """A cube core passes products through one GM slot; each vector core doubles half the rows.

    Each core's code is written apart, the vector cores' first, so the streams must be merged.
    """
    b = Builder(chip)
    a, w = b.input("a", (tiles, 16, 16), "float16"), b.input("w", (16, 16), "float16")
    y, slot = b.output("y", (tiles, 16, 16), "float32"), b.workspace("slot", 256, "float32")
    l1, rows = b.buffer("l1", 512, "float16", memory="L1"), b.buffer("rows", 128, "float32")
    l0a, l0b = (b.buffer(name, 256, "float16", memory=name) for name in ("L0A", "L0B"))
    l0c = b.buffer("l0c", 256, "float32", memory="L0C")
    for half in (0, 1):
        with b.vector_core(half):
            for tile in b.repeat(tiles):
                b.cross_core_wait_flag(0, mode=mode, pipe="MTE2")
                b.data_copy(rows, slot[128 * half], 128)
                if signal_back:
                    b.cross_core_set_flag(1, mode=mode, pipe="MTE2")
                b.flag("MTE2", "V")
                b.muls(rows, rows, 2.0, 128)
                b.flag("V", "MTE3")
                b.data_copy(y[256 * tile + 128 * half], rows, 128)
                b.flag("MTE3", "MTE2")
    partners = (0, 16) if mode == 4 else (0,)
    with b.cube_core(0):
        for tile in b.repeat(tiles):
            b.data_copy_nd2nz(l1, a[256 * tile], 16, 16)
            b.data_copy_nd2nz(l1[256], w, 16, 16)
            b.flag("MTE2", "MTE1")
            b.load_data(l0a, l1, 1)
            b.load_data(l0b, l1[256], 1, transpose=True)
            b.flag("MTE1", "M")
            b.mmad(l0c, l0a, l0b, 16, 16, 16)
            b.flag("M", "FIX")
            b.fixpipe(slot, l0c, 16, 16, dst_pitch=16)
            for partner in partners:
                b.cross_core_set_flag(partner, mode=mode, pipe="FIX")
            for partner in partners if signal_back else ():
                b.cross_core_wait_flag(partner + 1, mode=mode)
            b.pipe_barrier("ALL")
    return b.finish()


def all_cores_meet(cores, *, waiting=None):
    """Each vector core writes a row, meets the others, and copies its neighbour's row out."""
    b = Builder("910B3")
    y, rows = b.output("y", (cores, 8), "float32"), b.workspace("rows", (cores, 8), "float32")
    row = b.buffer("row", 8, "float32")
    for core in range(cores):
        with b.vector_core(core):
            b.duplicate(row, float(core), 8)
            b.flag("V", "MTE3")
            b.data_copy(rows[8 * core], row, 8)
            b.cross_core_set_flag(3, mode=0, pipe="MTE3")
            if waiting is None or core in waiting:
                b.cross_core_wait_flag(3, mode=0, cores=cores)
            b.data_copy(row, rows[8 * ((core + 1) % cores)], 8)
            b.flag("MTE2", "MTE3")
            b.data_copy(y[8 * core], row, 8)
    return b.finish()
