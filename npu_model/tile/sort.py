"""The vector unit's sorts, and the library calls that give them one form on every chip."""

import itertools
from collections.abc import Sequence

from numpy.typing import DTypeLike

from npu_model.arguments import one_of, whole_number
from npu_model.ir.index import Index, Int, checked_size
from npu_model.ir.tensor import Access, Tensor, every_nth, rows_of, start_of
from npu_model.isa import sort
from npu_model.isa.instruction import Instruction
from npu_model.isa.sort import (
    PROPOSAL_FIELDS,
    PROPOSAL_VALUES,
    PROPOSALS_SORTED,
    QUEUES,
    RECORDS_SORTED,
)
from npu_model.isa.types import INT32, REGISTER_BYTES, REPEAT_BYTES, as_dtype
from npu_model.tile.recorder import element_bytes
from npu_model.tile.scalar import Scalar, ScalarCalls


class SortCalls(ScalarCalls):
    def get_sort_len(self, count: Int, dtype: DTypeLike) -> Int:
        """The elements of `dtype` that `count` sorted records take on this chip."""
        found = as_dtype(dtype)
        sort.SORT.signature([found, found])
        return checked_size("count", count) * sort.record_lanes(
            found.itemsize, proposals=self._has_proposals
        )

    def get_sort_offset(self, record: Int, dtype: DTypeLike) -> Int:
        """Where a sorted record starts, in elements of `dtype`."""
        return self.get_sort_len(checked_size("record", record), dtype)

    def sort32(self, dst: Tensor, scores: Tensor, indices: Tensor, repeats: Int) -> None:
        """Sorts each 32 scores, largest first, into 8-byte records with their uint32 indices.

        Equal scores keep their order, here and in the other sorts. The 310P lacks it.
        """
        element_bytes(sort.SORT32, indices)
        lanes = REPEAT_BYTES // element_bytes(sort.SORT32, dst, scores)
        self._record(
            sort.SORT32,
            _packed(dst, repeats, lanes),
            *(_packed(source, repeats, RECORDS_SORTED) for source in (scores, indices)),
            fields={"repeats": repeats},
        )

    def rp_sort16(self, dst: Tensor, proposals: Tensor, repeats: Int) -> None:
        """Sorts each 16 of the 310P's region proposals by their scores, largest first."""
        element_bytes(sort.RP_SORT16, dst, proposals)
        lanes = PROPOSALS_SORTED * PROPOSAL_VALUES
        self._record(
            sort.RP_SORT16,
            _packed(dst, repeats, lanes),
            _field(proposals, repeats, "score"),
            _packed(proposals, repeats, lanes)._replace(exact=False),
            fields={"repeats": repeats},
        )

    def proposal_concat(self, dst: Tensor, a: Tensor, repeats: Int, field: str) -> None:
        """Puts 16 values a repeat into one field of as many region proposals, on the 310P.

        `field` is "x1", "y1", "x2", "y2", "score" or "label".
        """
        self._fill_field(sort.PROPOSAL_CONCAT, dst, a, repeats, field)

    def proposal_extract(self, dst: Tensor, proposals: Tensor, repeats: Int, field: str) -> None:
        """The reverse of `proposal_concat`."""
        element_bytes(sort.PROPOSAL_EXTRACT, dst, proposals)
        self._record(
            sort.PROPOSAL_EXTRACT,
            _packed(dst, repeats, PROPOSALS_SORTED),
            _field(proposals, repeats, field),
            fields={
                "repeats": repeats,
                "dst start": start_of(dst),
                "src0 start": start_of(proposals),
            },
        )

    def concat(self, scores: Tensor, work: Tensor, repeats: Int) -> Tensor:
        """Readies `16 * repeats` scores for `sort`, and returns the tensor to give it.

        The 310P makes region proposals of them in `work`. The other chips need nothing done.
        """
        with self._within(runs=self._has_proposals, timed=self._has_proposals):
            self._fill_field(sort.CONCAT, work, scores, repeats, "score")
        return work if self._has_proposals else scores

    def sort(
        self,
        dst: Tensor,
        scores: Tensor,
        indices: Tensor,
        work: Tensor,
        repeats: int,
        *,
        full: bool = True,
    ) -> None:
        """Sorts what `concat` returned, with its uint32 indices, into records.

        A repeat is 32 scores, or 16 on the 310P. With `full` the repeats are then merged through
        `work`, which needs as much room as `dst`; without it each is sorted by itself.
        """
        element_bytes(sort.SORT, dst, scores, indices, work)
        if indices.dtype != "uint32":
            raise TypeError(f"sort's indices must be uint32; got {indices.dtype}")
        run = PROPOSALS_SORTED if self._has_proposals else RECORDS_SORTED
        count = run * whole_number("repeats", repeats, least=0)
        with self._within(runs=False, timed=False):
            self._copy_records(dst, work, count, repeats=repeats)
        with self._steps_of(sort.SORT):
            if self._has_proposals:
                self._label(scores, indices, repeats)
                self.rp_sort16(dst, scores, repeats)
            else:
                self.sort32(dst, scores, indices, repeats)
            source, target = dst, work
            while one_of("full", full, (False, True)) and run < count:
                self._barrier("V")
                self._merge_runs(target, source, run, count)
                source, target, run = target, source, run * QUEUES
            if source is not dst:
                self._barrier("V")
                self._copy_records(dst, source, count)

    def mrg_sort(
        self,
        dst: Tensor,
        queues: Sequence[Tensor],
        lengths: Sequence[Int],
        *,
        repeats: Int = 1,
        until_exhausted: bool = False,
    ) -> tuple[Scalar, ...] | None:
        """Merges two to four sorted queues, of `lengths` records each. On the 310P it is MrgSort4.

        Further repeats take the next four queues, and need four of one length that follow each
        other. With `until_exhausted` it stops once any queue is used up, and returns how many
        records it took from each.
        """
        row = _MERGES[
            self._has_proposals, one_of("until_exhausted", until_exhausted, (False, True))
        ]
        if not 2 <= len(queues) == len(lengths) <= QUEUES:
            raise ValueError(
                f"mrg_sort takes 2 to {QUEUES} queues and a length for each; got {len(queues)} "
                f"queues and {len(lengths)} lengths"
            )
        size = element_bytes(row, dst, *queues)
        lanes = [self.get_sort_len(length, dst.dtype) for length in lengths]
        if isinstance(checked_size("repeats", repeats), Index) or repeats not in (0, 1):
            _require_repeatable(queues, lanes, until_exhausted)
        total: Int = sum(lanes)
        fields = {"repeats": repeats, "dst start": start_of(dst)}
        for n, (queue, length) in enumerate(zip(queues, lengths, strict=True)):
            fields |= {f"length of queue {n}": length, f"queue {n} start": start_of(queue)}
        given = [*zip(queues, lanes, strict=True), *[(queues[0], 0)] * (QUEUES - len(queues))]
        sources = [rows_of(queue, repeats, used, total * size) for queue, used in given]
        results = [_packed(dst, repeats, total)._replace(exact=not until_exhausted)]
        if until_exhausted:
            counts = [self._new_register(INT32) for _ in range(QUEUES)]
            results.append(Access(counts[0], repeats, QUEUES, 0, 1, REGISTER_BYTES, 0))
        self._record(row, *results, *sources, fields=fields)
        return tuple(Scalar(n, self) for n in counts[: len(queues)]) if until_exhausted else None

    def extract(self, values: Tensor, indices: Tensor, records: Tensor, repeats: Int) -> None:
        """Splits sorted records into scores and uint32 indices: 32 a repeat, or 16 on the 310P."""
        row = sort.EXTRACT_PROPOSALS if self._has_proposals else sort.EXTRACT
        count = PROPOSALS_SORTED if self._has_proposals else RECORDS_SORTED
        size = element_bytes(row, indices, records) and element_bytes(row, values, records)
        lanes = sort.record_lanes(size, proposals=self._has_proposals)
        self._record(
            row,
            *(_packed(dst, repeats, count)._replace(group=lanes) for dst in (values, indices)),
            _packed(records, repeats, count * lanes),
            fields={"repeats": repeats},
        )

    @property
    def _has_proposals(self) -> bool:
        return self.chip.family in sort.RP_SORT16.types

    def _fill_field(
        self, row: Instruction, dst: Tensor, a: Tensor, repeats: Int, field: str
    ) -> None:
        element_bytes(row, dst, a)
        self._record(
            row,
            _field(dst, repeats, field),
            _packed(a, repeats, PROPOSALS_SORTED),
            fields={"repeats": repeats, "dst start": start_of(dst), "src0 start": start_of(a)},
        )

    def _label(self, proposals: Tensor, indices: Tensor, repeats: int) -> None:
        """A label is as wide as a score, so beside float16 an index's low half goes in y1."""
        parts = indices.reinterpret_cast(proposals.dtype)
        fields = ("label",) if parts.dtype.itemsize == 4 else ("y1", "label")
        for n, field in enumerate(fields):
            source = _packed(parts, repeats, PROPOSALS_SORTED * len(fields))
            self._record(
                sort.PROPOSAL_CONCAT,
                _field(proposals, repeats, field),
                every_nth(source._replace(lanes=PROPOSALS_SORTED), n, len(fields)),
                fields={"dst start": start_of(proposals), "src0 start": start_of(parts)},
            )
            self._barrier("V")

    def _merge_runs(self, dst: Tensor, source: Tensor, run: int, count: int) -> None:
        """Merges each four sorted runs of `count` records."""

        def at(tensor: Tensor, record: int) -> Tensor:
            return tensor[self.get_sort_offset(record, tensor.dtype)]

        whole = count // (QUEUES * run)
        if whole:
            queues = [at(source, n * run) for n in range(QUEUES)]
            self.mrg_sort(dst, queues, [run] * QUEUES, repeats=whole)
        starts = range(whole * QUEUES * run, count, run)
        lengths = [min(run, count - start) for start in starts]
        if len(starts) == 1:
            self._copy_records(at(dst, starts[0]), at(source, starts[0]), lengths[0])
        elif starts:
            self.mrg_sort(at(dst, starts[0]), [at(source, start) for start in starts], lengths)

    def _copy_records(self, dst: Tensor, source: Tensor, count: int, **fields: int) -> None:
        lanes = REPEAT_BYTES // dst.dtype.itemsize
        ends = (rows_of(end, 0, lanes, REPEAT_BYTES) for end in (dst, source))
        self._record(sort.SORT, *ends, fields=fields, count=self.get_sort_len(count, dst.dtype))


# By whether the records are proposals, and whether it stops at the end of any queue.
_MERGES = {
    (False, False): sort.MRG_SORT,
    (False, True): sort.MRG_SORT_UNTIL_EXHAUSTED,
    (True, False): sort.MRG_SORT_PROPOSALS,
    (True, True): sort.MRG_SORT_PROPOSALS_UNTIL_EXHAUSTED,
}


def _packed(tensor: Tensor, repeats: Int, lanes: Int) -> Access:
    """Repeats that follow each other without a gap."""
    return rows_of(tensor, checked_size("repeats", repeats), lanes, lanes * tensor.dtype.itemsize)


def _field(proposals: Tensor, repeats: Int, field: str) -> Access:
    place = PROPOSAL_FIELDS.index(one_of("field", field, PROPOSAL_FIELDS))
    whole = _packed(proposals, repeats, PROPOSALS_SORTED * PROPOSAL_VALUES)
    return every_nth(whole._replace(lanes=PROPOSALS_SORTED), place, PROPOSAL_VALUES)


def _require_repeatable(queues: Sequence[Tensor], lanes: list[Int], until_exhausted: bool) -> None:
    gaps = [start_of(b) - start_of(a) - lanes[0] for a, b in itertools.pairwise(queues)]
    differences = [*gaps, *(length - lanes[0] for length in lanes), len(queues) - QUEUES]
    if until_exhausted or any(isinstance(each, Index) or each for each in differences):
        raise ValueError(
            "mrg_sort repeats only over four queues of one length that follow each other, and "
            "not with until_exhausted; otherwise the chip ignores its repeats"
        )
