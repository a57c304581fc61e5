"""Cycles of each instruction, from its definition and the chip's constants."""

from typing import NamedTuple

import numpy as np

from npu_model.chips import Chip
from npu_model.sim.cache import Traffic
from npu_model.sim.support import mmad_step
from npu_model.tile import Program, isa
from npu_model.tile.expansion import Floats
from npu_model.tile.lowering import computes, register_traffic
from npu_model.tile.scalars import CACHE_LINE_BYTES
from npu_model.tile.table import Table
from npu_model.tile.tensor import FRACTAL, FRACTAL_BYTES
from npu_model.tile.tree import COLUMNS, Site


class Rule(NamedTuple):
    """A site's cost. It keeps its pipe for

    `max(least, start + max(per_repeat * repeats, per_element * elements))`

    cycles, counting the repeats and elements of its destination.
    """

    issue: float = 0  # on the scalar unit, before the instruction joins its pipe's queue
    least: float = 0
    start: float = 0
    per_repeat: float = 0
    per_element: float = 0
    latency: float = 0  # from leaving the pipe until its results may be used
    signal: float = 0  # for a wait, from the set until the wait sees it


class Costs(NamedTuple):
    issue: Floats
    busy: Floats
    latency: Floats
    signal: Floats


class CostModel:
    """The rule of every site of one program on one chip."""

    def __init__(self, program: Program, chip: Chip, traffic: Traffic) -> None:
        self._chip, self._traffic = chip, traffic
        columns = [program.values[COLUMNS.index(name)].tolist() for name in _STATIC_COLUMNS]
        rules = [self._rule(*row) for row in zip(program.sites, *columns, strict=True)]
        self._rules = np.array(rules, np.float64).reshape(-1, len(Rule._fields)).T.copy()

    def of(self, table: Table) -> Costs:
        issue, least, start, per_repeat, per_element, latency, signal = (
            column[table.site] for column in self._rules
        )
        repeats, _, elements = table.extent("dst")
        work = np.maximum(per_repeat * repeats, per_element * elements)
        if len(inside := np.flatnonzero(table.static(lambda site: site.in_routine))):
            # Loads, stores and arithmetic have units of their own, which work side by side.
            for moved, name in zip(register_traffic(table, inside), ("load", "store"), strict=True):
                cycles = moved * self._chip[f"register_{name}_cycles"]
                work[inside] = np.maximum(work[inside], cycles)
        return Costs(issue, np.maximum(least, start + work), latency, signal)

    def _rule(self, site: Site, repeats: int, count: int, immediate: int, depth: int) -> Rule:
        chip, issue = self._chip, self._chip["issue_cycles"]
        if not site.timed:
            return Rule()
        match site.instruction.cost:
            case "sync":
                crossing = site.instruction is isa.CROSS_CORE_WAIT_FLAG
                delay = chip["cross_core_us"] * chip.clock_mhz if crossing else 0
                return Rule(chip["flag_issue_cycles"], signal=delay)
            case "queue":
                return Rule(issue)
            case "scalar":
                return Rule(start=chip["scalar_op_cycles"])
            case "series":
                return Rule(start=chip["scalar_exp_cycles"])
            case "access":
                return Rule(start=self._access_cycles(site, immediate))
            case "copy":
                return self._copy(site)
            case "routine":
                return Rule(issue, start=chip["routine_start_cycles"])
            case "mmad" | "mmad_hf32":
                assert site.operands[1] is not None
                steps = depth * site.operands[1].dtype.itemsize / FRACTAL_BYTES
                per_element = chip[mmad_step(site)] * steps / FRACTAL**2
                start, latency = chip["mmad_start_cycles"], chip["mmad_latency_cycles"]
                return Rule(issue, start=start, per_element=per_element, latency=latency)
        kind = site.instruction.cost
        bits = 8 * max(o.dtype.itemsize for o in site.operands[:2] if o)
        per_repeat, latency = chip[f"{kind}_{bits}_cycles"], chip[f"{kind}_latency_cycles"]
        if site.in_routine:
            return Rule(per_repeat=per_repeat if computes(site) else 0, latency=latency)
        return Rule(
            chip["count_form_issue_cycles"] if repeats == 0 and count != -1 else issue,
            least=chip["vector_least_cycles"],
            per_repeat=per_repeat,
            latency=latency,
        )

    def _access_cycles(self, site: Site, new_bytes: int) -> float:
        """A scalar access of GM pays its share of a cache line on top of the access itself."""
        chip, writing = self._chip, site.instruction is isa.SET_VALUE
        operand = site.operands[0 if writing else 1]
        cycles = float(chip["scalar_ub_cycles"])
        if operand and operand.buffer.memory == "GM":
            missed = self._traffic.miss_share(operand.buffer, site.stage, writing=writing)
            hit, miss = chip["scalar_gm_hit_cycles"], chip["scalar_gm_miss_cycles"]
            cycles += (hit + missed * (miss - hit)) * new_bytes / CACHE_LINE_BYTES
        return cycles

    def _copy(self, site: Site) -> Rule:
        chip, (dst, src, _) = self._chip, site.operands
        assert dst is not None
        assert src is not None
        assert site.path is not None
        path = _TIMED_AS.get(site.path, "_to_".join(site.path).lower())
        rate = chip[f"{path}_bytes_per_cycle"]
        rule = Rule(chip["issue_cycles"], per_repeat=chip["burst_cycles"])
        if "GM" not in site.path:
            return rule._replace(
                start=chip["local_copy_start_cycles"],
                per_element=src.dtype.itemsize / rate,
                latency=chip["local_copy_latency_cycles"],
            )
        writing = dst.buffer.memory == "GM"
        outside = dst if writing else src
        missed = self._traffic.miss_share(outside.buffer, site.stage, writing=writing)
        share = 1e3 / chip.clock_mhz / self._traffic.sharers[site.stage]
        hit_rate = min(rate, chip["l2_gb_per_s"] * share)
        miss_rate = min(rate, chip["core_memory_bytes_per_cycle"], chip["memory_gb_per_s"] * share)
        latency = "nd2nz" if site.instruction is isa.DATA_COPY_ND2NZ else path
        return rule._replace(
            least=chip["gm_copy_least_cycles"],
            per_element=outside.dtype.itemsize * ((1 - missed) / hit_rate + missed / miss_rate),
            latency=chip[f"{latency}_latency_cycles"],
        )


_STATIC_COLUMNS = ("dst_repeats", "count", "immediate", "src0_lanes")
# Paths with no published rate of their own borrow the nearest one's.
_TIMED_AS = {("GM", "L0A"): "gm_to_l1", ("GM", "L0B"): "gm_to_l1", ("L1", "GM"): "ub_to_gm"}
