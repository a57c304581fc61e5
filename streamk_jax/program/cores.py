"""One core's work: its items in running order, and then its share of the reduction."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from npu_model.ir.index import Int
from npu_model.isa.types import FLOAT32
from npu_model.tile import Builder
from streamk_jax.definition import FusedProblem, Problem
from streamk_jax.program.epilogue import Epilogue, Rows
from streamk_jax.program.hand_over import PARTNERS, HandOver, Messages, signal_vector_cores
from streamk_jax.program.product import Loads, Product
from streamk_jax.tiling.schedulers import CHUNK, Item, Span, chunks_of, sweeps_of
from streamk_jax.tiling.schedules import Schedule

_PARTIALS_READY = 8


class _Shape(NamedTuple):
    """All that items must share to share one recording. Ranges of k count from the item's first."""

    rows: int
    cols: int
    chunks: tuple[tuple[Span, ...], ...]
    bias: bool
    slot_pitch: int  # 0 for a whole tile


def items_before_signal(items: Sequence[Item[int]]) -> int:
    """How many of its items a core runs before it signals its vector cores.

    It signals after its last partial. As in the vendor's kernel, a core that has none signals
    only after all of its items.
    """
    return max((turn + 1 for turn, item in enumerate(items) if item.is_sk), default=len(items))


class Cores:
    """Records a schedule that writes `result`, with LeakyReLU if `activate`."""

    def __init__(
        self,
        b: Builder,
        problem: Problem,
        plan: Schedule,
        result: Rows,
        *,
        activate: bool,
        hand_over: str,
        faults: Collection[str],
        loads: Loads,
    ) -> None:
        self.b, self._problem, self._plan, self._activate = b, problem, plan, activate
        self._result, self._product = result, Product(b, problem, plan.tiling, loads)
        if plan.split_tiles:
            self._partials = b.workspace("partials", plan.workspace_floats, FLOAT32)
        # Chunks are added in GM, which takes fp32.
        chunked, dtype = plan.tiling.split_k and problem.k >= 2 * CHUNK, result.tensor.dtype
        self._hand_over: HandOver | None = None
        if problem.k and not b.chip.unified and (activate or (chunked and dtype != FLOAT32)):
            cast_first = isinstance(problem, FusedProblem) and problem.cast_first
            dtype = dtype if cast_first and not chunked else FLOAT32
            self._hand_over = (
                Messages(b, plan.tiling, dtype)
                if hand_over == "kfc"
                else HandOver(b, plan.tiling, dtype, hand_over, faults)
            )

    @functools.cached_property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.b, self._problem, min(self._plan.tiling.base_n, self._problem.n))

    def record(self) -> None:
        for core, items in enumerate(self._plan.by_core):
            with self.b.cube_core(core), self.b.stage("hand-over"):
                if items or self._plan.split_tiles:
                    self._run(core, items)
        if self._plan.split_tiles:
            with self.b.stage("sum"):
                self._reduce()

    def _run(self, core: int, items: Sequence[Item[int]]) -> None:
        hands_over = self._hand_over if not all(item.is_sk for item in items) else None
        before = items_before_signal(items)
        with hands_over.session() if hands_over else contextlib.nullcontext():
            self._items(items[:before])
            if self._plan.split_tiles and not self.b.chip.unified:
                signal_vector_cores(self.b, _PARTIALS_READY, self._signal_mode)
            self._items(items[before:])

    @property
    def _signal_mode(self) -> int:
        return 4 if 4 in self.b.chip["cross_core_modes"] else 2

    def _items(self, items: Sequence[Item[int]]) -> None:
        for shape, run in itertools.groupby(items, self._shape):
            for a, b, col, out, core in self.b.each(map(self._offsets, run)):
                self.b.call(self._item, shape, a=a, b=b, col=col, out=out, core=core)

    def _shape(self, item: Item[int]) -> _Shape:
        tiling, from_zero = self._plan.tiling, item._replace(k_start=0)
        chunks = tuple(sweeps_of(each, item.core, tiling) for each in chunks_of(from_zero, tiling))
        bias = self._problem.bias and not item.k_index
        return _Shape(item.rows, item.cols, chunks, bias, item.pitch)

    def _offsets(self, item: Item[int]) -> tuple[int, ...]:
        starts = self._product.offsets(
            item.batch_index, item.row_start, item.col_start, item.k_start
        )
        out = item.slot * self._plan.slot_floats if item.is_sk else self._corner(item)
        return *starts, item.col_start, out, item.core

    def _corner(self, item: Item[int]) -> int:
        row = item.batch_index * self._problem.m + item.row_start
        return row * self._result.pitch + item.col_start

    def _item(self, shape: _Shape, *, a: Int, b: Int, col: Int, out: Int, core: Int) -> None:
        rows, cols, _, bias, slot_pitch = shape
        dst, activate = self._result.from_element(out), self._activate
        if slot_pitch:
            dst, activate = Rows(self._partials[out], slot_pitch), False
        if not self._problem.k:
            self._without_k(dst, shape, col)
        elif self.b.chip.unified:
            summed = self._product.summed(
                rows, cols, shape.chunks[0], (a, b), col if bias else None
            )
            with summed as c, self.b.stage("activation" if activate else "store"):
                self.epilogue.from_l0c(dst, c, rows, cols, activate=activate)
        elif slot_pitch or not self._hand_over:
            self._chunks(shape, (a, b), col, dst, lambda: None)
        else:

            def finish(staged: Rows, first: int, count: int) -> None:
                with self.b.stage("activation" if activate else "store"):
                    target, source = dst.row(first), staged.row(first)
                    self.epilogue.from_gm(target, source, count, cols, activate=activate)

            with self._hand_over.tile(core, rows, finish) as staging:
                self._chunks(shape, (a, b), col, *staging)

    def _chunks(
        self, shape: _Shape, at: tuple[Int, Int], col: Int, dst: Rows, claim: Callable[[], None]
    ) -> None:
        """Stores the first chunk's sum and adds each later one to it."""
        b, (rows, cols, chunks, bias, _) = self.b, shape

        def chunk(sweeps: Sequence[Span], shift: Int, *, first: bool) -> None:
            start, bias_at = self._product.advanced(at, shift), col if bias and first else None
            with self._product.summed(rows, cols, sweeps, start, bias_at) as c:
                claim() if first else b.pipe_barrier("FIX")
                b.fixpipe(dst.tensor, c, rows, cols, dst_pitch=dst.pitch, atomic_add=not first)

        chunk(chunks[0], 0, first=True)
        # All but the last are as long as the first, and are walked as it is.
        for index in b.repeat(max(len(chunks) - 2, 0)):
            chunk(chunks[0], (index + 1) * CHUNK, first=False)
        if len(chunks) > 1:
            chunk(chunks[-1], 0, first=False)

    def _without_k(self, dst: Rows, shape: _Shape, col: Int) -> None:
        """An Mmad of depth 0 does not run, so a vector core writes the bias or zeros."""
        sizes, bias = (shape.rows, shape.cols), self._product.bias
        with self.b.own_vector_core(0), self.b.stage("store"):
            if bias is None:
                self.epilogue.from_zeros(dst, *sizes, activate=self._activate)
            else:
                self.epilogue.from_gm(dst, Rows(bias[col], 0), *sizes, activate=self._activate)

    def _reduce(self) -> None:
        b, plan = self.b, self._plan
        per_core = 1 if b.chip.unified else len(PARTNERS)
        workers = per_core * plan.tiling.cores
        for worker in range(workers):
            with b.vector_core(worker):
                if not b.chip.unified:
                    b.cross_core_wait_flag(_PARTIALS_READY, mode=self._signal_mode)
                b.call(b.sync_all, workers)
        for worker, (first, *later), row, rows in plan.reductions(vectors_per_core=per_core):
            others = tuple((item.slot - first.slot) * plan.slot_floats for item in later)
            source = first.slot * plan.slot_floats + row * first.pitch
            out = self._corner(first) + row * self._result.pitch
            with b.vector_core(worker):
                b.call(self._piece, rows, first.cols, first.pitch, others, source=source, out=out)

    def _piece(
        self, rows: int, cols: int, pitch: int, others: Sequence[int], *, source: Int, out: Int
    ) -> None:
        dst, src = self._result.from_element(out), Rows(self._partials[source], pitch)
        self.epilogue.from_gm(dst, src, rows, cols, activate=self._activate, others=others)
