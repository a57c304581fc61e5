"""The gated delta rule's places, dumps and other correct forms, for `diagnose`."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gdr_jax.definition import Problem, problem_of
from gdr_jax.exact.loop import AXES, TRIANGLES, intermediate_shape
from gdr_jax.exact.plan import Variant, chunks
from gdr_jax.tiling.host import default_tiling
from gdr_jax.tiling.tiles import CHUNK, Tiling, chunk_paths, work_split
from npu_model.arguments import ceil_div, whole_number
from npu_model.compare.metrics import ulp
from npu_model.kernel.guide import Arrays, Guide, Values, native
from npu_model.numerics import Arithmetic

_PIECE = re.compile(r"chunk(\d{1,9})_(?:head(\d{1,9})_)?(\w+)")
_NEIGHBOURS = 3
_STATES = ("state_f32", "final_state")


class DeltaRuleGuide(Guide):
    """A dump may hold one chunk of one head as `chunk3_head5_T`; `chunk3_T` is head 0."""

    conclusive_score = 50.0

    @functools.cached_property
    def problem(self) -> Problem:
        return problem_of(self.inputs)

    @functools.cached_property
    def tiles(self) -> Tiling:
        tiling: Tiling = self.tiling or default_tiling(self.problem)
        return tiling

    @functools.cached_property
    def chunks(self) -> Values:
        """The sequence, the first token and the rows of each chunk."""
        return np.array(chunks(self.problem.lengths), np.int64).reshape(-1, 3).T

    @staticmethod
    def stage_of(key: str) -> str:
        return found[3] if (found := _PIECE.fullmatch(key)) and found[3] in AXES else key

    def gather(self, observed: Arrays) -> dict[str, Any]:
        arrays, pieces = dict(observed), {}
        by_token = sum(self.problem.lengths), self.problem.value_heads
        for key, value in observed.items():
            if (found := _PIECE.fullmatch(str(key))) and found[3] in AXES:
                pieces[key, found[3], int(found[1]), int(found[2] or 0)] = arrays.pop(key)
            elif AXES.get(key) == ("C",) and np.shape(value) == by_token:
                arrays[key] = self._blank(key, value)
                for chunk, (_, start, rows) in enumerate(self.chunks.T):
                    arrays[key][chunk, :, :rows] = value[start : start + rows].T
        wholes: dict[str, Any] = {}
        for (key, name, chunk, head), piece in pieces.items():
            if name not in wholes:
                wholes[name] = self._blank(name, piece)
            self._insert(key, wholes[name], chunk, head, np.asarray(piece), AXES[name])
        return arrays | wholes

    def _blank(self, name: str, like: Any) -> Any:
        zeros = np.zeros(intermediate_shape(name, self.problem), np.asarray(like).dtype)
        return np.ma.array(zeros, mask=True)

    def _insert(
        self, key: str, whole: Any, chunk: int, head: int, piece: Values, axes: tuple[str, ...]
    ) -> None:
        whole_number(f"the chunk of {key}", chunk, least=0, most=len(whole) - 1)
        whole_number(f"the head of {key}", head, least=0, most=whole.shape[1] - 1)
        padded, rows = whole.shape[2:], int(self.chunks[2, chunk])
        bare = tuple(rows if axis == "C" else n for axis, n in zip(axes, padded, strict=True))
        for shape in (bare, padded):
            # A log holds a tile flat, or cut into several calls.
            if piece.shape == shape or (
                piece.size == np.prod(shape) and piece.shape != shape[::-1]
            ):
                whole[chunk, head, *map(slice, shape)] = piece.reshape(shape)
                return
        raise ValueError(f"{key} must be [{', '.join(axes)}] = {bare}; got {piece.shape}")

    def as_rows(self, name: str, x: Values) -> Values:
        return x.swapaxes(0, 1) if name == "out" else super().as_rows(name, x)

    def unwritten(self, name: str) -> Values | None:
        if name in _STATES:
            return np.equal(self.problem.lengths, 0).reshape(-1, 1, 1, 1)
        if AXES.get(name, "-")[0] != "C":
            return None
        padding = np.arange(CHUNK) >= self.chunks[2, :, None, None]
        if len(AXES[name]) == 1:
            return padding
        top = (TRIANGLES | {"D": 0}).get(name)
        return padding[..., None] | (False if top is None else ~np.tri(CHUNK, k=top, dtype=bool))

    def weights(self, name: str, truth: Values, dtype: np.dtype[Any]) -> Values | None:
        return ulp(truth, dtype) if name in ("E", "D") else None

    def order_allowance(self, name: str, truth: Values) -> Values | None:
        """An error in proportion to the neighbouring rows, for a row of `out` that is far smaller.

        A row is small where q is nearly orthogonal to the latest keys. A port whose chunks begin
        elsewhere reads those keys from a state rounded to fp16, and so errs as in a large row.
        """
        if name != "out":
            return None
        sizes = np.sqrt(np.mean(np.nan_to_num(truth, posinf=0, neginf=0) ** 2, -1, keepdims=True))
        padded = np.pad(sizes, [(_NEIGHBOURS, _NEIGHBOURS), (0, 0), (0, 0)])
        near = sliding_window_view(padded, 2 * _NEIGHBOURS + 1, axis=0).max(axis=-1)
        return np.broadcast_to(2.0**-11 * np.maximum(near - 2 * sizes, 0), truth.shape)

    def feeds(self, source: str, name: str, stages: Iterable[str]) -> bool:
        carried = source == "S" and name in ("Vn", "O")
        return source in AXES and (carried or super().feeds(source, name, stages))

    def variations(self) -> dict[str, Arrays]:
        # The casts to fp16 outweigh every other rounding, and each arithmetic costs a compile.
        found: dict[str, Arrays] = {"native": {"arithmetic": native(self.arithmetic)}}
        paths = (chunk_paths(self.problem, self.tiles, rows) for rows in set(self.chunks[2]))
        if not all(path.cube and path.blocked for path in paths):
            # The cube is the less accurate path, so a port that pads its tails errs more.
            on_cube = Variant(products="cube", inverse="blocked", scan="serial")
            found["cube"] = {**found["native"], "variant": on_cube}
        return found

    def trial_arithmetic(self) -> Arithmetic:
        return native(self.arithmetic)

    def locate(self, name: str, index: tuple[Values, ...]) -> dict[str, Values]:
        sequences, starts, _ = self.chunks
        first, head, *rest = index
        axes = ("Dv", "Dk") if name in _STATES else ("Dv",) if name == "out" else AXES[name]
        if name in _STATES:
            place = {"sequence": first, "head": head}
        else:
            chunk = np.searchsorted(starts, first, side="right") - 1 if name == "out" else first
            sequence = sequences[chunk]
            place = {"sequence": sequence, "head": head}
            place["chunk"] = chunk - np.searchsorted(sequences, sequence)
            if name == "out" or axes[0] == "C":
                place["token"] = first if name == "out" else starts[chunk] + rest[0]
        tile = rest[axes.index("Dv")] // self.tiles.v_step if "Dv" in axes else np.zeros_like(head)
        if name == "out" or len(rest) > 1:
            place["column"] = rest[-1]
        return place | {"tile": tile, "core": self._cores[place["sequence"], head, tile]}

    @functools.cached_property
    def _cores(self) -> Values:
        problem = self.problem
        tiles = ceil_div(problem.value_dim, self.tiles.v_step)
        cores = np.zeros((len(problem.lengths), problem.value_heads, tiles), np.int64)
        for sequence, head, tile, core in work_split(problem, self.tiles):
            cores[sequence, head, tile] = core
        return cores
