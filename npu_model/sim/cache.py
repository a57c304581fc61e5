"""A program's traffic, and the share of it that L2 cannot serve."""

import collections
from typing import NamedTuple

import numpy as np

from npu_model.chips import Chip
from npu_model.tile import Program
from npu_model.tile.tensor import Buffer


class Traffic(NamedTuple):
    """Bytes on each path, to and from each GM tensor, and how many cores use GM."""

    paths: dict[tuple[str, str], float]
    read: dict[Buffer, float]
    written: dict[Buffer, float]
    cores: int

    def miss_share(self, buffer: Buffer, chip: Chip, *, writing: bool) -> float:
        """The share of a tensor's traffic that goes to memory.

        An input is fetched from memory once and found in L2 after that. L2 absorbs writes until
        all that the program writes no longer fits in it.
        """
        if writing:
            footprint = sum(min(b.size_bytes, size) for b, size in self.written.items())
            spilled = max(0.0, 1 - chip.capacity("L2") / max(footprint, 1))
            return spilled * min(1.0, buffer.size_bytes / max(self.written.get(buffer, 0), 1))
        if buffer.role != "input":
            return 0.0
        return min(1.0, buffer.size_bytes / max(self.read.get(buffer, 0), 1))

    def hit_rate(self, chip: Chip) -> float:
        """The share of bytes read from GM that L2 serves."""
        missed = sum(n * self.miss_share(b, chip, writing=False) for b, n in self.read.items())
        total = sum(self.read.values())
        return 1 - missed / total if total else 0.0


def traffic_of(program: Program) -> Traffic:
    elements, cores = np.zeros(len(program.sites)), 0
    for table in program.condensed():
        elements += np.bincount(table.site, table.weight * table.extent("dst")[2], len(elements))
        uses_gm = table.static(lambda site: site.path is not None and "GM" in site.path)
        cores += len(np.unique(table.core[uses_gm]))
    paths: dict[tuple[str, str], float] = collections.defaultdict(float)
    read: dict[Buffer, float] = collections.defaultdict(float)
    written: dict[Buffer, float] = collections.defaultdict(float)
    for site, count in zip(program.sites, elements.tolist(), strict=True):
        dst, src, _ = site.operands
        if not (site.timed and count and dst and src):
            continue
        if site.path:
            paths[site.path] += count * dst.dtype.itemsize
        for operand, totals in ((src, read), (dst, written)):
            if operand.buffer.memory == "GM":
                totals[operand.buffer] += count * operand.dtype.itemsize
    return Traffic(dict(paths), dict(read), dict(written), max(cores, 1))
