"""A program's traffic, and the share of it that L2 cannot serve."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from npu_model.chips import Chip
from npu_model.sim.reuse import Reader, evicted_shares
from npu_model.tile import Program, isa
from npu_model.tile.tensor import Buffer
from npu_model.tile.tree import Site


class Traffic(NamedTuple):
    """Bytes on each path, how many cores share GM in each stage, and what goes past L2."""

    paths: dict[tuple[str, str], float]
    sharers: dict[str, float]
    read: dict[Reader, float]
    read_misses: dict[Reader, float]  # as a share
    write_misses: dict[Buffer, float]

    def miss_share(self, buffer: Buffer, stage: str, *, writing: bool) -> float:
        if writing:
            return self.write_misses.get(buffer, 0.0)
        return self.read_misses.get((buffer, stage), 0.0)

    def hit_rate(self, stage: str | None = None) -> float:
        """The share of bytes read from GM, in one stage or in all, that L2 serves."""
        read = {reader: size for reader, size in self.read.items() if stage in (None, reader[1])}
        missed = sum(size * self.read_misses[reader] for reader, size in read.items())
        return 1 - missed / sum(read.values()) if read else 0.0


def traffic_of(program: Program, chip: Chip) -> Traffic:
    elements = np.zeros(len(program.sites))
    stages = list(dict.fromkeys(site.stage for site in program.sites))
    by_core = np.zeros((isa.UNITS * (max(program.streams, default=0) + 1), len(stages)))
    for table in program.condensed():
        moved = table.weight * table.extent("dst")[2]
        elements += np.bincount(table.site, moved, len(elements))
        place = table.core * len(stages) + table.static(lambda s: stages.index(s.stage), np.int64)
        in_gm = moved * table.static(_bytes_in_gm, np.int64)
        by_core += np.bincount(place, in_gm, by_core.size).reshape(by_core.shape)
    # The busiest core counts as one, and each other by how much it moves in comparison.
    sharers = {
        stage: max(1, *(x.sum() / max(x.max(), 1) for x in (own, by_core.sum(axis=1))))
        for stage, own in zip(stages, by_core.T, strict=True)
    }
    paths: dict[tuple[str, str], float] = collections.defaultdict(float)
    read: dict[Reader, float] = collections.defaultdict(float)
    written: dict[Buffer, float] = collections.defaultdict(float)
    for site, count in zip(program.sites, elements.tolist(), strict=True):
        dst, src, _ = site.operands
        if not (site.timed and count and dst and src):
            continue
        if site.path:
            paths[site.path] += count * dst.dtype.itemsize
        if src.buffer.memory == "GM":
            read[src.buffer, site.stage] += count * src.dtype.itemsize
        if dst.buffer.memory == "GM":
            written[dst.buffer] += count * dst.dtype.itemsize
    misses = _read_misses(program, chip, read), _write_misses(chip, written)
    return Traffic(dict(paths), sharers, dict(read), *misses)


def _bytes_in_gm(site: Site) -> int:
    """For each element of a timed copy, what it reads or writes there."""
    operands = site.operands if site.timed and site.path else ()
    return sum(o.dtype.itemsize for o in operands if o and o.buffer.memory == "GM")


def _read_misses(program: Program, chip: Chip, read: Mapping[Reader, float]) -> dict[Reader, float]:
    """An input comes from memory first, in the earliest stages that read it, and if evicted."""
    tensors = [buffer for buffer in program.buffers if buffer.memory == "GM"]
    fits = sum(buffer.size_bytes for buffer in tensors) <= chip.capacity("L2")
    evicted = {} if fits else evicted_shares(program, chip)
    unread = {buffer: float(buffer.size_bytes * (buffer.role == "input")) for buffer in tensors}
    misses = {}
    for (buffer, stage), size in read.items():
        first = min(size, unread[buffer])
        unread[buffer] -= first
        misses[buffer, stage] = (first + (size - first) * evicted.get((buffer, stage), 0)) / size
    return misses


def _write_misses(chip: Chip, written: Mapping[Buffer, float]) -> dict[Buffer, float]:
    """L2 absorbs writes until all that the program writes no longer fits in it."""
    footprint = sum(min(buffer.size_bytes, size) for buffer, size in written.items())
    spilled = max(0.0, 1 - chip.capacity("L2") / max(footprint, 1))
    return {b: spilled * min(1.0, b.size_bytes / size) for b, size in written.items()}
