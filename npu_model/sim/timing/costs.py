"""The cost formulas: cycles from a call's features and a chip's constants.

They take `xp`, NumPy or jax.numpy, so that estimates, gradients and calibration share them. A
`Tally` keeps a stretch of time as counts of costs, so that it can be priced with other constants.
"""

from typing import Any, NamedTuple

import numpy as np

from npu_model.chips import Chip
from npu_model.ir.arrays import Floats
from npu_model.sim.timing.constants import places, vector_of
from npu_model.sim.timing.features import Features, Launch
from npu_model.sim.timing.sampled import LINE_BYTES

_TINY = 1e-12
NO_LAUNCH = Launch(0, 0, 0, 0)


class Constants(NamedTuple):
    """Vectors of constants laid end to end, and for each kind of call where its chip's starts.

    A leading axis of `values` holds several settings, which are then all priced at once.
    """

    xp: Any
    values: Any
    start: Any = 0

    def at(self, place: Any) -> Any:
        return self.values[..., self.start + np.asarray(place, np.int64)]

    def named(self, name: str) -> Any:
        return self.values[..., self.start + places()[name]]


def constants_of(chip: Chip) -> Constants:
    return Constants(np, vector_of(chip))


class Rule(NamedTuple):
    """A call keeps its pipe for `max(least, start + max(per_repeat r, per_element e))` cycles.

    r and e count the repeats and the elements of its destination.
    """

    issue: Any  # on the scalar unit, before the instruction joins its pipe's queue
    least: Any
    start: Any
    per_repeat: Any
    per_element: Any
    latency: Any  # from leaving the pipe until its results may be used
    signal: Any  # for a wait, from the set until the wait sees it


class Costs(NamedTuple):
    issue: Any
    busy: Any
    latency: Any
    signal: Any


def rule_of(f: Features, c: Constants) -> Rule:
    xp, named = c.xp, c.named
    repeat = c.at(f.repeat_at) * (1 - f.conflict_free * named("bank_conflict_share"))
    # In a routine, loads, stores and arithmetic have units of their own, which work side by side.
    moves = xp.maximum(
        f.loads * named("register_load_cycles"), f.stores * named("register_store_cycles")
    )
    per_repeat = xp.where(
        f.in_routine > 0, xp.maximum(repeat * named("register_work_share"), moves), repeat
    )
    lost = 1 - still_in_l2(f.all_recent, c)
    missed = f.miss + f.recent * lost
    past_l2, memory_load = _memory_traffic(f._replace(miss=missed), c, lost)
    per_byte = xp.where(f.copies_gm > 0, _gm_byte(f, c, past_l2, memory_load), 1 / c.at(f.rate_at))
    hit, miss = named("scalar_gm_hit_cycles"), named("scalar_gm_miss_cycles")
    return Rule(
        issue=c.at(f.issue_at),
        least=c.at(f.least_at),
        start=c.at(f.start_at) + f.scalar_lines * (hit + past_l2 * (miss - hit)),
        per_repeat=per_repeat,
        per_element=f.steps * c.at(f.element_at) + f.size * per_byte,
        latency=c.at(f.latency_at) + f.copies_gm * missed * named("memory_latency_cycles"),
        signal=f.crosses_cores * named("cross_core_us") * named("clock_mhz"),
    )


def still_in_l2(size: Any, c: Constants) -> Any:
    """In a model, the expected share of an operator's inputs. `size` is theirs, over L2's."""
    return c.named("model_hit_share") / (1 + size / (c.named("model_l2_share") + _TINY))


def _memory_traffic(f: Features, c: Constants, lost: Any) -> tuple[Any, Any]:
    """The share of a call's bytes that wait for memory, and memory's bytes for each of those.

    Written lines stay in L2 until reads or other writes push them out. Reads and write-backs share
    the memory, so whichever of the two is larger carries the other's time as well. In a model or
    a loop, L2 is already full of earlier kernels' writes, and new lines push those out.
    """
    xp, missed = c.xp, f.missed + f.all_recent * lost
    allocated = f.allocated + f.all_recent * lost
    kept = (c.named("l2_dirty_share") + _TINY) / xp.maximum(allocated, _TINY)
    spilled = 1 - xp.minimum(1, xp.minimum(kept, 1 / xp.maximum(f.dirty, _TINY)))
    pushed = f.in_model * c.named("model_write_back_share") * lost + f.overflow
    spilled = xp.maximum(spilled, pushed)
    written_back = spilled * f.dirty
    reads_carry = missed >= written_back
    past_l2 = f.miss + xp.where(reads_carry, 0, f.dirties * spilled)
    both = (missed + written_back) / xp.maximum(xp.maximum(missed, written_back), _TINY)
    return past_l2, xp.where(reads_carry | (f.dirties > 0), xp.maximum(both, 1), 1)


def _gm_byte(f: Features, c: Constants, past_l2: Any, memory_load: Any) -> Any:
    """Cycles for a byte: the slowest of the core's port, its requests and its share of the chip."""
    xp, named = c.xp, c.named
    to_cycles = named("clock_mhz") / 1e3
    short = xp.maximum(f.requests * LINE_BYTES - 1 - f.waste, 0)
    fetched = 1 + f.waste * named("misaligned_share") + short * named("short_request_share")
    asking = f.requests * c.at(f.request_at) + f.splits * named("split_request_cycles")
    own_hit = xp.maximum(1 / c.at(f.rate_at), asking)
    # What a core can have in flight to memory goes with the width of its port.
    width = c.at(f.rate_at) / named("gm_to_ub_bytes_per_cycle")
    from_memory = fetched / (width * named("core_memory_bytes_per_cycle"))
    own_miss = xp.maximum(
        own_hit, xp.maximum(from_memory, f.requests * named("memory_request_cycles"))
    )
    # Cores that want a line at one moment all wait for its miss; past L2, one after another.
    own_miss = xp.maximum(
        own_miss, f.uncached * (1 + f.other_readers) / named("line_bytes_per_cycle")
    )
    # All the misses fall in a share of the reads. The rest run at the speed of L2.
    burst = xp.maximum(f.burst, past_l2)
    past_l2 = past_l2 / burst
    waiting = xp.minimum(past_l2 * (1 + f.other_readers * named("shared_miss_share")), 1)
    own = (1 - waiting) * own_hit + waiting * own_miss
    l2 = f.l2_load * xp.maximum(
        fetched * to_cycles / named("l2_gb_per_s"), f.requests * named("l2_request_cycles")
    )
    memory = fetched * memory_load * to_cycles / (named("memory_gb_per_s") * named("memory_share"))
    shared, quarters = xp.maximum(l2, past_l2 * memory), (f.first, f.second, f.third, f.fourth)
    during = sum(xp.maximum(own, cores * shared) for cores in quarters)
    between = sum(xp.maximum(own_hit, cores * l2) for cores in quarters)
    return (burst * during + (1 - burst) * between) / len(quarters)


def costs_of(classes: Floats, constants: Constants) -> Costs:
    """For classes of calls, each given as its features, its repeats and its elements."""
    *features, repeats, elements = classes.T
    rule, xp = rule_of(Features._make(features), constants), constants.xp
    work = xp.maximum(rule.per_repeat * repeats, rule.per_element * elements)
    return Costs(rule.issue, xp.maximum(rule.least, rule.start + work), rule.latency, rule.signal)


def launch_us(launch: Launch, c: Constants) -> Any:
    """Each core starts. A library operator also fetches its far longer code, and sets up."""
    named, cores, cube = c.named, launch.cores, launch.uses_cube
    start = named("launch_us") + cores * named("launch_per_core_us")
    code = launch.further_calls * named("fetch_us") + cube * named("library_cube_us")
    code += cores * (1 + cube) * named("library_per_core_us")
    return launch.times * (start + cube * named("cube_launch_us")) + launch.cold_code * code


def total_us(cycles: Any, launch: Launch, c: Constants) -> Any:
    return cycles * c.at(launch.factor_at) / c.named("clock_mhz") + launch_us(launch, c)


class Tally(NamedTuple):
    """Classes of calls, and how often each of their costs counts.

    The critical path's tally is the model's time for as long as that path stays critical, and a
    lower bound otherwise. Gradients, sensitivities and calibration all rest on it.
    """

    classes: Floats  # [classes, features + 2]
    counts: Floats  # [classes, the fields of Costs]
    launch: Launch

    def time_us(self, constants: Constants) -> Any:
        return total_us(priced(self.classes, self.counts, constants).sum(), self.launch, constants)


def priced(classes: Floats, counts: Any, constants: Constants) -> Any:
    """The cycles of each class."""
    costs = costs_of(classes, constants)
    return sum(counts[..., field] * cost for field, cost in enumerate(costs))


def empty_tally(launch: Launch = NO_LAUNCH) -> Tally:
    return Tally(
        np.zeros((0, len(Features._fields) + 2)), np.zeros((0, len(Costs._fields))), launch
    )


def summed(tallies: list[Tally]) -> Tally:
    classes, counts, _ = zip(empty_tally(), *tallies, strict=True)
    return Tally(np.concatenate(classes), np.concatenate(counts), NO_LAUNCH)
