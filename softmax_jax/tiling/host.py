"""The host side of the kernel: the tiling of each template, and the choice between them."""

import dataclasses
from collections.abc import Iterator

from npu_model.arguments import ceil_div, one_of
from npu_model.chips import Chip, get_chip
from npu_model.isa.rearrange import BRCB
from npu_model.kernel import Misfit
from softmax_jax.definition import Problem, check_problem
from softmax_jax.tiling.tiles import LANES, MAX_BIN, TEMPLATES, Tiling

DEFAULT_CHIP = "950PR"
MAX_RANK = 8
# AR Recompute rounds its bin down to a multiple of this many values.
AR_BIN_STEP = 32
# The scratch buffers for a batch of up to 64 short rows.
BATCH_FLOATS = {"wide": 64 * LANES, "sums": 64 * 8, "one a row": 64 * 2, "block a row": 64 * 16}


def default_tiling(
    problem: Problem, chip: Chip | str = DEFAULT_CHIP, *, template: str = "auto"
) -> Tiling:
    """The tiling that the vendor's host code picks.

    That code is for the 950. On other chips the choice is ARA Recompute for any axis, as a
    what-if. Along the last axis, `template="ar_full_load"` is far faster there.

    Args:
        problem: The sizes.
        chip: A chip or its name. The default has 64 vector cores.
        template: One of those that `softmax` lists, to tile for it instead of choosing.

    Returns:
        The tiling.

    Raises:
        ValueError: If the tensor is empty or has over 8 axes, or the template cannot hold it.

    Example:
        >>> tiling = default_tiling(Problem((4, 8192, 128), 1, "float32"))
        >>> tiling.template, tiling.key, tiling.block_dim, tiling.vendor_fields()["tileA0Len"]
        ('ara_recompute', 20000, 64, 8)
    """
    chip = get_chip(chip)
    _check_shape(problem)
    if one_of("template", template, ("auto", *TEMPLATES)) != "auto":
        return _first_that_fits(problem, [template], chip)
    # The template sets the bits of `softmax(x, chip=chip)`, so this choice must never change.
    if chip.family != "950":
        return _first_that_fits(problem, ["ara_recompute"], chip)
    return library_tiling(problem, chip)


def library_tiling(problem: Problem, chip: Chip) -> Tiling:
    """The vendor's rule on any chip, among the templates that the chip can run."""
    _check_shape(problem)
    return _first_that_fits(problem, _candidates(problem, chip), chip)


def _first_that_fits(problem: Problem, names: list[str], chip: Chip) -> Tiling:
    for name in names:
        if not (obstacle := _obstacle(problem, name, chip)):
            return _vendor_tiling(problem, name, chip)
    raise ValueError(obstacle)


def tilings(problem: Problem, chip: Chip | str = DEFAULT_CHIP) -> Iterator[Tiling]:
    """The vendor's choice, its tiling for each other template that fits, and then other sizes.

    The other sizes are tiles from the narrowest to the widest that fits, with whole, half and
    quarter bins.

    Example:
        >>> first = list(tilings(Problem((64, 50257), -1, "float16")))[:4]
        >>> [tiling.template for tiling in first], first[0].bin_size, first[3].bin_size
        (['ar_recompute', 'ara_recompute', 'ara_online', 'ar_recompute'], 17984, 8992)
    """
    chip = get_chip(chip)
    yield (default := default_tiling(problem, chip))
    others = [name for name in TEMPLATES if name != default.template and _runs_on(name, chip)]
    siblings = [
        _vendor_tiling(problem, name, chip) for name in others if not _obstacle(problem, name, chip)
    ]
    resized = (tiling for start in (default, *siblings) for tiling in _resized(start, chip))
    yield from (tiling for tiling in dict.fromkeys([*siblings, *resized]) if tiling != default)


def misfits(problem: Problem, chip: Chip) -> Iterator[Misfit]:
    """Why `tilings` offers no other template and no wider tile."""
    offered = list(tilings(problem, chip))
    for name in TEMPLATES:
        choice: dict[str, str | int] = {"template": name}
        try:
            start = default_tiling(problem, chip, template=name)
            own = [t for t in offered if (t.template, t.bin_size) == (name, start.bin_size)]
            if not own:
                yield Misfit(choice, f"it needs a transposing copy, which the {chip.name} lacks")
            elif name != "ar_recompute" and min(t.tiles_across for t in own) > 1:
                choice["tile_len"] = wider = max(t.tile_len for t in own) + start.tile_step
                check_tiling(problem, dataclasses.replace(start, tile_len=wider), chip)
        except ValueError as error:
            yield Misfit(choice, str(error))


def within_max_rank(problem: Problem) -> Problem:
    """The same work on few enough axes for the host code. Only their products matter."""
    if len(problem.shape) <= MAX_RANK:
        return problem
    is_last = problem.axis == len(problem.shape) - 1
    return dataclasses.replace(problem, shape=problem.sizes[: 3 - is_last], axis=1)


def check_tiling(problem: Problem, tiling: Tiling, chip: Chip | None = None) -> None:
    """Raises unless `tiling` suits the problem and, if one is given, the chip."""
    if not isinstance(tiling, Tiling):
        raise TypeError(f"tiling must be a softmax_jax.Tiling or None; got {tiling!r}")
    _check_shape(problem)
    if obstacle := _obstacle(problem, tiling.template, chip):
        raise ValueError(obstacle)
    own = _narrowest(problem, tiling.template)
    for name in ("a1", "r", "a0", "x_bytes", "y_bytes"):
        if getattr(tiling, name) != getattr(own, name):
            raise ValueError(
                f"tiling.{name} must be {getattr(own, name)} for axis {problem.axis} of a "
                f"{problem.dtype} {problem.shape}; got {getattr(tiling, name)}"
            )
    _check_choices(tiling)
    if chip is None:
        return
    if (needed := _needed_bytes(tiling, chip)) > chip.ub_bytes:
        raise ValueError(
            f"{tiling.template} with tile_len={tiling.tile_len} and bin_size={tiling.bin_size} "
            f"needs {needed} bytes of UB and the {chip.name} has {chip.ub_bytes}; lower "
            f"{'bin_size' if tiling.template == 'ar_recompute' else 'tile_len'}"
        )
    if tiling.cores > chip.vector_cores:
        raise ValueError(
            f"tiling.cores must be at most the {chip.name}'s {chip.vector_cores}; "
            f"got {tiling.cores}"
        )


def _check_choices(tiling: Tiling) -> None:
    name, size, r = tiling.template, tiling.bin_size, tiling.r
    if tiling.tile_len % tiling.tile_step:
        raise ValueError(
            f"tile_len of {name} must be a multiple of {tiling.tile_step}; got {tiling.tile_len}"
        )
    if not TEMPLATES[name].binned and size != r:
        raise ValueError(f"bin_size of {name}, which has no bins, must be R = {r}; got {size}")
    if name == "ar_recompute" and tiling.tile_len != 1:
        raise ValueError(f"tile_len of {name} must be 1; got {tiling.tile_len}")
    if name == "ar_recompute" and size != r and (size > r or size % AR_BIN_STEP):
        raise ValueError(
            f"bin_size of {name} must be R = {r} or a smaller multiple of {AR_BIN_STEP}; got {size}"
        )


def _check_shape(problem: Problem) -> None:
    check_problem(problem)
    if 0 in problem.shape:
        raise ValueError(
            f"x is empty (its shape is {problem.shape}), so the kernel has no work to tile or "
            f"time; give every size as at least 1"
        )
    if len(problem.shape) > MAX_RANK:
        raise ValueError(
            f"shape may have at most {MAX_RANK} axes to be tiled; got {len(problem.shape)}: "
            f"reshape to {problem.sizes}"
        )


def _candidates(problem: Problem, chip: Chip) -> list[str]:
    """The templates that the vendor tries, in its order."""
    a1, _, a0 = _sizes(problem, by_rows=False)
    is_last = problem.axis >= len(problem.shape) - 1
    names = ["ara_full_load", "ara_recompute"]
    if a0 == 1 and (is_last or not problem.batch_invariant):
        names = ["ar_full_load", "ar_recompute", *names]
    # The one rule that reads the number of rows, and so lets the batch change a row's bits.
    mid_sized = 5 * chip.vector_cores <= a1 <= 160 * chip.vector_cores
    if a0 == 1 and not mid_sized and not problem.batch_invariant:
        names = ["ar_small_r", *names]
    return [name for name in names if _runs_on(name, chip)]


def _runs_on(name: str, chip: Chip) -> bool:
    return name != "ar_small_r" or chip.family == "950"


def _sizes(problem: Problem, *, by_rows: bool) -> tuple[int, int, int]:
    a1, r, a0 = problem.sizes
    if r > 1:
        return a1, r, a0
    return (a1 * a0, 1, 1) if by_rows else (1, 1, a1 * a0)


def _narrowest(problem: Problem, name: str) -> Tiling:
    """The smallest of the vendor's tilings for a template, on one core."""
    template, x_bytes = TEMPLATES[name], problem.x_dtype.itemsize
    a1, r, a0 = _sizes(problem, by_rows=template.by_rows)
    bin_size = {
        "ara_recompute": MAX_BIN,
        "ara_online": min(MAX_BIN, r),
        "ar_recompute": min(AR_BIN_STEP, r),
    }.get(name, r)
    tile_len = template.tile_step(x_bytes)
    return Tiling(name, tile_len, bin_size, 1, a1, r, a0, x_bytes, problem.y_dtype.itemsize)


def spare_bytes(tiling: Tiling, chip: Chip) -> int:
    """The UB that a tiling's program leaves free."""
    return chip.ub_bytes - _needed_bytes(tiling, chip)


def _needed_bytes(tiling: Tiling, chip: Chip) -> int:
    return tiling.ub_bytes + _set_aside(tiling, chip)


def _set_aside(tiling: Tiling, chip: Chip) -> int:
    """UB outside the vendor's buffers. A port keeps there what the 950 passes in registers."""
    registers = ceil_div(tiling.bin_size, LANES) + 5 if tiling.by_rows else tiling.bin_size + 1
    scratch = 0 if chip["vector_registers"] else registers * LANES * 4
    if in_batches(tiling, chip):
        scratch += 4 * sum(BATCH_FLOATS.values()) + BRCB.reserved_ub.get(chip.family, 0)
    return TEMPLATES[tiling.template].reserved_bytes + scratch


def in_batches(tiling: Tiling, chip: Chip) -> bool:
    """Whether each vector call takes many rows. Without routines, a call a row is too dear."""
    return tiling.template == "ar_full_load" and tiling.r <= 512 and not chip["vector_registers"]


def _obstacle(problem: Problem, name: str, chip: Chip | None) -> str:
    """Why no tiling of a template holds the problem, or "" if one does."""
    template, tiling = TEMPLATES[name], _narrowest(problem, name)
    if template.by_rows and tiling.a0 > 1:
        return (
            f"template {name} needs the last axis; got axis {problem.axis} of {problem.shape}: "
            f"use an ara_ template"
        )
    other = "ar_recompute" if template.by_rows else "ara_recompute"
    if chip is not None and (needed := _needed_bytes(tiling, chip)) > chip.ub_bytes:
        return (
            f"template {name} needs {needed} bytes of UB for R = {tiling.r} in {problem.dtype} and "
            f"the {chip.name} has {chip.ub_bytes}; use "
            f"{'a chip with a larger UB' if template.binned else other}"
        )
    if template.max_r is not None and tiling.r > template.max_r:
        return f"template {name} takes R up to {template.max_r}; got {tiling.r}: use {other}"
    return ""


def _vendor_tiling(problem: Problem, name: str, chip: Chip) -> Tiling:
    tiling = _narrowest(problem, name)
    if name == "ar_recompute":
        per_value = 3 * tiling.x_bytes + 2 * tiling.y_bytes + (4 if chip["vector_registers"] else 8)
        room = tiling.bin_size + spare_bytes(tiling, chip) // per_value
        bin_size = min(tiling.r, max(room - room % AR_BIN_STEP, tiling.bin_size))
        tiling = dataclasses.replace(tiling, bin_size=bin_size)
    return _widened(tiling, _vendor_steps(tiling, chip), chip)


def _most_steps(narrowest: Tiling, chip: Chip) -> int:
    """How many times the narrowest tile a tile can be."""
    if narrowest.template == "ar_recompute":
        return 1
    room = chip.ub_bytes - _set_aside(narrowest, chip)
    return min(room // narrowest.ub_bytes, narrowest.tiles_across)


def _vendor_steps(narrowest: Tiling, chip: Chip) -> int:
    most = _most_steps(narrowest, chip)
    if narrowest.template == "ar_small_r":
        return most
    # The others narrow the tile until every core has work.
    return min(most, ceil_div(narrowest.work_items, chip.vector_cores))


def _widened(narrowest: Tiling, steps: int, chip: Chip) -> Tiling:
    tile_len = steps * narrowest.tile_step
    tiling = dataclasses.replace(narrowest, tile_len=tile_len, cores=chip.vector_cores)
    return dataclasses.replace(tiling, cores=tiling.block_dim)


def _resized(start: Tiling, chip: Chip) -> Iterator[Tiling]:
    """For each size of bin, the width that the vendor's rule gives it, and then the others."""
    step = AR_BIN_STEP if start.by_rows else 1
    parts = (2, 4) if TEMPLATES[start.template].binned else ()
    smaller = [start.bin_size // part // step * step for part in parts]
    for size in [start.bin_size, *(size for size in smaller if AR_BIN_STEP <= size < start.r)]:
        narrowest = dataclasses.replace(start, tile_len=start.tile_step, bin_size=size)
        most = _most_steps(narrowest, chip)
        doublings = (1 << power for power in range(most.bit_length()))
        for steps in (_vendor_steps(narrowest, chip), *doublings, most):
            yield _widened(narrowest, steps, chip)
