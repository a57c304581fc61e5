"""The vector unit's sorts, which order records by their scores, largest first.

On A2 and the 950 a record is 8 bytes: a score, and a uint32 index in the upper four. On the 310P it
is a region proposal: eight values of the score's type.
"""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from npu_model.isa.instruction import (
    ELEMENT,
    NEVER,
    PERMUTED,
    REPEAT,
    WRITE,
    Context,
    Instruction,
    Limit,
    Parameter,
    Partial,
    VectorCost,
    everywhere,
    move,
    register,
)
from npu_model.isa.reduce import float_ranks, starts_on
from npu_model.isa.types import BLOCK_BYTES, MAX_REPEATS

RECORD_BYTES, RECORDS_SORTED = 8, 32
PROPOSAL_FIELDS = ("x1", "y1", "x2", "y2", "score", "label")
PROPOSAL_VALUES, PROPOSALS_SORTED = 8, 16
QUEUES, MAX_QUEUE_LENGTH = 4, 4095
_Y1, _SCORE, _LABEL = map(PROPOSAL_FIELDS.index, ("y1", "score", "label"))


def record_lanes(size: int, *, proposals: bool) -> int:
    """The elements of `size` bytes in a record."""
    return PROPOSAL_VALUES if proposals else RECORD_BYTES // size


def _descending(scores: Array) -> Array:
    return jnp.argsort(~float_ranks(scores), stable=True)


def sort_records(x: Context, scores: Array, indices: Array) -> Array:
    order = _descending(scores[:RECORDS_SORTED])
    scores, indices = scores[order], indices[order]
    fields = (
        [scores, indices] if x.dtype.itemsize == 4 else [scores, 0 * scores, indices, indices >> 16]
    )
    return jnp.stack([field.astype(x.dtype) for field in fields], axis=1).ravel()


def sort_proposals(x: Context, scores: Array, proposals: Array) -> Array:
    return proposals.reshape(-1, PROPOSAL_VALUES)[_descending(scores[:PROPOSALS_SORTED])].ravel()


def _merged(x: Context, queues: tuple[Array, ...], proposals: bool) -> tuple[Array, Array, Array]:
    """The records in merged order, the queue that each came from, and the queues' lengths."""
    lanes = record_lanes(x.dtype.itemsize, proposals=proposals)
    records = jnp.stack(queues).reshape(QUEUES, -1, lanes)
    active = jnp.stack(x.active[-QUEUES:])[:, ::lanes]
    # A record waits for those before it in its queue, which matters if that is not sorted.
    lateness = lax.cummax(~float_ranks(records[..., _SCORE if proposals else 0]), axis=1)
    keys = (~active.ravel(), lateness.ravel(), lax.iota(np.int32, active.size))
    order = lax.sort(keys, num_keys=2)[-1][: active.shape[1]]
    lengths = active.sum(axis=1, dtype=np.int32)
    return records.reshape(-1, lanes)[order], order // active.shape[1], lengths


def merge(proposals: bool, x: Context, *queues: Array) -> Array:
    return _merged(x, queues, proposals)[0].ravel()


def merge_until_exhausted(proposals: bool, x: Context, *queues: Array) -> tuple[Partial, Array]:
    records, queue, lengths = _merged(x, queues, proposals)
    taken = jnp.cumsum(queue[:, None] == lax.iota(np.int32, QUEUES)[None], axis=0, dtype=np.int32)
    last = lax.argmax(((taken == lengths[None]) & (lengths[None] > 0)).any(axis=1), 0, np.int32)
    stored = lax.iota(np.int32, records.size) < (last + 1) * records.shape[1]
    return Partial(records.ravel(), stored), taken[last]


def split(proposals: bool, x: Context, records: Array) -> tuple[Array, Array]:
    """The scores and the indices. An index beside a 16-bit score is kept in two halves."""
    fields = records.reshape(-1, record_lanes(x.dtype.itemsize, proposals=proposals)).T
    score, low, high = (_SCORE, _Y1, _LABEL) if proposals else (0, -2, -1)
    if x.dtype.itemsize == 4:
        return fields[score], fields[high]
    return fields[score], fields[low].astype(np.uint32) | fields[high].astype(np.uint32) << 16


_SCORES = everywhere("float16 float32")
_RECORDS = {family: _SCORES[family] for family in ("A2", "950")}
_PROPOSALS = {"310P": _SCORES["310P"]}
_DST, _SRC = Parameter("dst", WRITE), Parameter("src0")
_REPEATS = Limit("repeats", most=MAX_REPEATS)
_MOVING = VectorCost("gather_mask")

SORT32 = Instruction(
    "sort32",
    "V",
    VectorCost("sort"),
    (_DST, _SRC._replace(overlap=NEVER), Parameter("indices", type="uint32", overlap=NEVER)),
    _RECORDS,
    sort_records,
    (_REPEATS,),
    flow=REPEAT,
    keeps_bits=True,
)
# The scores are an operand of their own, as only they need to have been written.
RP_SORT16 = dataclasses.replace(
    SORT32,
    name="rp_sort16",
    parameters=(_DST, Parameter("scores", alignment=ELEMENT, overlap=PERMUTED), _SRC),
    types=_PROPOSALS,
    meaning=sort_proposals,
)


def _one_field(name: str, *parameters: Parameter) -> Instruction:
    starts = (starts_on(operand, BLOCK_BYTES, in_bytes=True) for operand in ("dst", "src0"))
    return Instruction(name, "V", _MOVING, parameters, _PROPOSALS, move, (_REPEATS, *starts))


PROPOSAL_CONCAT = _one_field(
    "proposal_concat", *(p._replace(alignment=ELEMENT) for p in (_DST, _SRC))
)
PROPOSAL_EXTRACT = dataclasses.replace(PROPOSAL_CONCAT, name="proposal_extract")
CONCAT = dataclasses.replace(PROPOSAL_CONCAT, name="concat", types=_SCORES)
# Sort is made of the calls above and of merges. Its own row is the copy that ends it.
SORT = Instruction("sort", "V", VectorCost("fill"), (_DST, _SRC), _SCORES, move, (_REPEATS,))


def _mrg_sort(*, proposals: bool) -> Instruction:
    queue = _SRC._replace(alignment=ELEMENT if proposals else RECORD_BYTES, overlap=NEVER)
    names = [f"queue {n}" for n in range(QUEUES)]
    starts = [starts_on(name, PROPOSAL_VALUES) for name in ("dst", *names)]
    return Instruction(
        "mrg_sort",
        "V",
        VectorCost("merge", operand=0),
        (
            _DST._replace(alignment=ELEMENT if proposals else None),
            *(queue._replace(name=name) for name in names),
        ),
        _PROPOSALS if proposals else _RECORDS,
        functools.partial(merge, proposals),
        (
            _REPEATS._replace(least=int(proposals)),
            *(Limit(f"length of {name}", most=MAX_QUEUE_LENGTH) for name in names),
            *(starts if proposals else ()),
        ),
        flow=REPEAT,
        keeps_bits=True,
    )


def _until_exhausted(row: Instruction, *, proposals: bool) -> Instruction:
    dst, *queues = row.parameters
    return dataclasses.replace(
        row,
        parameters=(dst, register("counts", WRITE, "int32"), *queues),
        meaning=functools.partial(merge_until_exhausted, proposals),
        # The manual does not say whether an empty queue counts as exhausted.
        limits=tuple(
            limit._replace(least=1) if limit.field.startswith("length") else limit
            for limit in row.limits
        ),
    )


MRG_SORT, MRG_SORT_PROPOSALS = _mrg_sort(proposals=False), _mrg_sort(proposals=True)
MRG_SORT_UNTIL_EXHAUSTED = _until_exhausted(MRG_SORT, proposals=False)
MRG_SORT_PROPOSALS_UNTIL_EXHAUSTED = _until_exhausted(MRG_SORT_PROPOSALS, proposals=True)

EXTRACT = Instruction(
    "extract",
    "V",
    VectorCost("extract"),
    (_DST._replace(name="values"), Parameter("indices", WRITE, "uint32"), _SRC),
    _RECORDS,
    functools.partial(split, False),
    (_REPEATS,),
    keeps_bits=True,
)
EXTRACT_PROPOSALS = dataclasses.replace(
    EXTRACT, types=_PROPOSALS, meaning=functools.partial(split, True)
)
