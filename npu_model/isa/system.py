"""The instructions that act on a core's state and its caches, and the one for debugging."""

from dataclasses import replace

from npu_model.isa.instruction import (
    ANY_TYPE,
    WRITE,
    FixedCost,
    Instruction,
    Limit,
    Parameter,
    everywhere,
    move,
)

_ISSUE = FixedCost("issue_cycles")

INIT_SOC_STATE = Instruction("init_soc_state", "S", _ISSUE, resets_modes=True)
# Assumed to take as long as fetching a line does.
DATA_CACHE_CLEAN_AND_INVALID = Instruction(
    "data_cache_clean_and_invalid",
    "S",
    FixedCost(busy="scalar_gm_hit_cycles"),
    attributes={"entire": (False, True)},
    flushes=True,
)
DATA_CACHE_CLEAN_UB = replace(
    DATA_CACHE_CLEAN_AND_INVALID, types=dict.fromkeys(("A2", "950"), ""), flushes=False
)
# The length is in units of 2 KiB and must be less than the cache. The 310P ignores it.
I_CACHE_PRE_LOAD = Instruction(
    "i_cache_pre_load",
    "S",
    _ISSUE,
    limits=(
        Limit("length", most=15, chips=("A2", "950")),
        Limit("length on a vector core", most=7, chips=("A2", "950")),
    ),
)
DUMP_TENSOR = Instruction(
    "dump_tensor",
    "S",
    FixedCost(),
    (Parameter("dump", WRITE, memories=("GM",)), Parameter("tensor", memories=("UB", "L1", "L0C"))),
    everywhere(ANY_TYPE),
    move,
    (Limit("count", most=30 * 1024, in_bytes=True),),
)
