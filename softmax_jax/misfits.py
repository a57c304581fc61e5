"""Why `tilings` offers no other template and no wider tile."""

import dataclasses
from collections.abc import Iterator

from npu_model.chips import Chip
from npu_model.kernel import Misfit
from softmax_jax.problem import Problem
from softmax_jax.templates import TEMPLATES
from softmax_jax.tiling import check_tiling, default_tiling, tilings


def misfits(problem: Problem, chip: Chip) -> Iterator[Misfit]:
    offered = list(tilings(problem, chip))
    for name in TEMPLATES:
        choice: dict[str, str | int] = {"template": name}
        try:
            start = default_tiling(problem, chip, template=name)
            own = [t for t in offered if (t.template, t.bin_size) == (name, start.bin_size)]
            if not own:
                yield Misfit(choice, f"it is the 950's, and is not offered on the {chip.name}")
            elif name != "ar_recompute" and min(t.tiles_across for t in own) > 1:
                choice["tile_len"] = wider = max(t.tile_len for t in own) + start.tile_step
                check_tiling(problem, dataclasses.replace(start, tile_len=wider), chip)
        except ValueError as error:
            yield Misfit(choice, str(error))
