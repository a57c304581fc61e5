"""`sweep`: a kernel's error, and its modelled time, over a grid of choices."""

import dataclasses
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

from npu_model.arguments import one_of
from npu_model.chips import Chip, get_chip
from npu_model.compare.metrics import nrmse
from npu_model.kernel import (
    FunctionKernel,
    Inputs,
    Kernel,
    as_inputs,
    named_outputs,
    variant_arguments,
    version_of,
)
from npu_model.numerics import EXACT, Arithmetic, Rounding, change_sites
from npu_model.numerics.arithmetic import as_arithmetic
from npu_model.numerics.sites import Changed, on_top_of
from npu_model.precision.budget import rounding_sites
from npu_model.precision.functions import kernel_and_arithmetic
from npu_model.precision.stages import intermediates, stage_errors
from npu_model.progress import track
from npu_model.reports import Report, Section, counted, fields_text
from npu_model.sim.timing.estimate import estimate

MAX_POINTS = 100_000
_RECORDS = ("arithmetic", "tiling", "variant")
_PREFIXES = ("site", "reference", *_RECORDS)
_OTHER_AXES = (
    "A field of a record needs its prefix, 'variant.', 'tiling.' or 'arithmetic.', and a rounding "
    "site needs 'site.'"
)
MEASURED = ("stage", "nrmse", "time_us")
_ROWS_SHOWN = 60

Row = dict[str, Any]


class Sweep(Report, Sequence[Row]):
    """A tidy table: one dict for each row. `pandas.DataFrame(table)` takes it as it is."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = list(rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def to_dict(self) -> dict[str, Any]:
        return {"rows": [dict(row) for row in self]}

    def sections(self) -> list[Section]:
        def text(column: str, value: Any) -> str:
            if column in MEASURED[1:]:
                return (
                    "-" if value is None else format(value, ".2e" if column == "nrmse" else ",.1f")
                )
            return str(value)

        rows = [[text(*cell) for cell in row.items()] for row in self[:_ROWS_SHOWN]]
        shown = f"The first {_ROWS_SHOWN} of " if len(self) > _ROWS_SHOWN else ""
        header = list(self[0]) if rows else ()
        return [Section(f"{shown}{counted(len(self), 'row')}", header, rows)]


class _Point(NamedTuple):
    inputs: Inputs
    tiling: Any
    variant: Any
    arithmetic: Arithmetic
    options: Inputs  # for the reference alone


def sweep(
    kernel: Kernel | Callable[..., Any],
    inputs: Inputs | Callable[..., Inputs],
    over: Mapping[str, Iterable[Any]],
    *,
    stages: bool = False,
    chip: Chip | str | None = None,
    arithmetic: Arithmetic = EXACT,
) -> Sweep:
    """Measures the error against float64 for every combination of the values in `over`.

    Args:
        kernel: Such as `gdr_jax.KERNEL`. Or a plain JAX function, which runs under `emulate`.
        inputs: The reference's arguments, or a function that returns them.
        over: The values of each axis: a list, or a dict from labels to values. An axis is
            - "site.NAME": formats or `Rounding`s for a site or a pattern; None leaves it;
            - "sites": whole dicts for `change_sites`;
            - "variant", "tiling", "arithmetic": such records, or keys of `kernel.variants`;
            - "variant.FIELD", "tiling.FIELD", "arithmetic.FIELD": one field of that record;
            - "reference.NAME": a keyword of the reference alone, such as softmax's `template`;
            - any other name: a keyword of the `inputs` function, or an entry of the dict.
        stages: A row for each intermediate and output, not for the main output alone.
        chip: Adds `time_us`, and gives the default tiling. It does not set `arithmetic`. The time
            is None where a site, a variant record or a reference's keyword is changed, since
            no program follows those. For a function it is the chip to emulate, and adds no time.
        arithmetic: How to round, before the axes change it. Left out, a function has its chip's.

    Returns:
        Rows with a column for each axis, then `stage`, `nrmse` and perhaps `time_us`.

    Example:
        >>> from streamk_jax import KERNEL
        >>> table = sweep(KERNEL, KERNEL.cases["hf32"], {"site.[ab]": [None, "bfloat16"]})
        >>> round(table[1]["nrmse"] / table[0]["nrmse"])
        8
    """
    axes = _axes(over)
    if (points := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise ValueError(f"over may span at most {MAX_POINTS:,} points; got {points:,}")
    if isinstance(kernel, Kernel):
        arithmetic, model = as_arithmetic(arithmetic), None if chip is None else get_chip(chip)
    else:
        first = _grouped({name: pairs[0][1] for name, pairs in axes.items()})[""]
        example = _inputs_at(kernel, inputs, first)
        (kernel, arithmetic), model = kernel_and_arithmetic(kernel, example, chip, arithmetic), None
    rows, truth_at = [], None
    for combination in _with_progress(list(itertools.product(*axes.values()))):
        labels, values = ({k: x[i] for k, x in zip(axes, combination, strict=True)} for i in (0, 1))
        point = _point(kernel, inputs, values, model, arithmetic)
        timed = {} if model is None else {"time_us": _time_us(kernel, point, model)}
        # The float64 run can cost more than the rest, and only other inputs need it again.
        input_values = list(map(id, _grouped(values)[""].values()))
        if callable(inputs) or input_values != truth_at:
            truth, truth_at = named_outputs(kernel, kernel.definition(**point.inputs)), input_values
        for stage, error in _errors(kernel, point, truth, stages).items():
            rows.append({**labels, "stage": stage, "nrmse": error, **timed})
    return Sweep(rows)


def _with_progress(points: list[Any]) -> Iterator[Any]:
    """A bar on a terminal; in a notebook, a line that is blanked at the end."""
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        yield from track(points, "Sweeping")
        return
    line = ipython.display.display({"text/plain": ""}, raw=True, display_id=True)
    for done, point in enumerate(points):
        line.update({"text/plain": f"Sweeping: {done:,} of {len(points):,}"}, raw=True)
        yield point
    line.update({"text/plain": ""}, raw=True)


def _axes(over: Mapping[str, Iterable[Any]]) -> dict[str, list[tuple[Any, Any]]]:
    """Each axis as pairs of a label and a value."""
    if not isinstance(over, Mapping):
        raise TypeError(f"over must map names to lists of values; got {over!r}")
    axes = {}
    for name, values in over.items():
        if not isinstance(name, str) or name in MEASURED:
            raise ValueError(f"an axis needs a name other than {', '.join(MEASURED)}; got {name!r}")
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"over[{name!r}] must list values; got {values!r}")
        pairs = values.items() if isinstance(values, Mapping) else ((_label(x), x) for x in values)
        axes[name] = list(itertools.islice(pairs, MAX_POINTS + 1))
        if not axes[name]:
            raise ValueError(f"over[{name!r}] must list at least one value; got none")
    return axes


def _label(value: Any) -> Any:
    if value is None:
        return "default"
    if getattr(value, "shape", None) == ():
        return value.item()
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, type) or inspect.isfunction(value):
        return value.__name__
    return str(value) if isinstance(value, Rounding) else fields_text(value)


def _grouped(values: Row) -> dict[str, Row]:
    """The axes' values by prefix. Those that go to the inputs have none."""
    groups: dict[str, Row] = {group: {} for group in ("", *_PREFIXES)}
    for name, value in values.items():
        group, dot, field = name.partition(".")
        if dot:
            groups[one_of("an axis's prefix", group, _PREFIXES)][field] = value
        elif name not in ("sites", *_RECORDS):
            groups[""][name] = value
    return groups


def _point(
    kernel: Kernel, inputs: Any, values: Row, chip: Chip | None, arithmetic: Arithmetic
) -> _Point:
    groups, is_function = _grouped(values), isinstance(kernel, FunctionKernel)
    made = _inputs_at(kernel.definition if is_function else kernel, inputs, groups[""])

    tiling, variant = values.get("tiling"), values.get("variant")
    if tiling is None and (groups["tiling"] or (chip and not groups["reference"])):
        tiling = next(iter(kernel.tilings(kernel.problem_of(made), chip or get_chip(kernel.chip))))
    if groups["variant"]:
        declared = inspect.signature(kernel.reference).parameters.get("variant")
        record = variant_arguments(kernel, variant).get("variant", declared and declared.default)
        variant = _replaced("variant", record, groups["variant"])
    if (given := values.get("arithmetic")) is not None:
        arithmetic = on_top_of(arithmetic, given) if is_function else given
    arithmetic = _replaced("arithmetic", arithmetic, groups["arithmetic"])
    changes = {**(values.get("sites") or {}), **groups["site"]}
    if changes := {site: change for site, change in changes.items() if change is not None}:
        arithmetic = change_sites(changes, arithmetic=arithmetic)
    tiling, options = _replaced("tiling", tiling, groups["tiling"]), groups["reference"]
    if isinstance(arithmetic, Changed) and not is_function:  # `emulate` checks the names itself
        call = {**made, **options}
        rounding_sites(kernel, call, tiling=tiling, variant=variant, arithmetic=arithmetic)
    return _Point(made, tiling, variant, arithmetic, options)


def _inputs_at(kernel: Kernel | Callable[..., Any], inputs: Any, values: Row) -> Inputs:
    if callable(inputs):
        try:
            inspect.signature(inputs).bind(**values)
        except TypeError as error:
            raise TypeError(
                f"the inputs function cannot take the axes of over: {error}. {_OTHER_AXES}"
            ) from None
        return as_inputs(inputs(**values))
    name, function = (
        (kernel.name, kernel.reference) if isinstance(kernel, Kernel) else (None, kernel)
    )
    known = inspect.signature(function).parameters
    takes_any = any(x.kind is x.VAR_KEYWORD for x in known.values())
    if (unknown := values.keys() - as_inputs(inputs).keys() - known.keys()) and not takes_any:
        raise ValueError(
            f"the axis {min(unknown)!r} is none of {name or 'the function'}'s arguments "
            f"({', '.join(known)}): make inputs a function of it. {_OTHER_AXES}"
        )
    return {**inputs, **values}


def _replaced(name: str, record: Any, fields: Row) -> Any:
    if not fields:
        return record
    if not dataclasses.is_dataclass(record) or isinstance(record, type):
        raise ValueError(f"this kernel has no {name} record; got the axis {name}.{min(fields)}")
    for field in fields:
        one_of(f"a field of {name}", field, [x.name for x in dataclasses.fields(record)])
    return dataclasses.replace(record, **fields)


def _errors(kernel: Kernel, point: _Point, truth: Inputs, stages: bool) -> dict[str, float]:
    inputs, tiling, variant, arithmetic, options = point
    arguments, errors = {**inputs, **options, **variant_arguments(kernel, variant)}, {}
    results: Any = {}
    if stages:
        results = intermediates(kernel, arguments, tiling=tiling, arithmetic=arithmetic)
        errors = stage_errors(kernel, arguments, results, tiling)
    if not results.keys() >= set(kernel.outputs):
        results = kernel.reference(**arguments, tiling=tiling, arithmetic=arithmetic)
    outputs = named_outputs(kernel, results)
    names = kernel.outputs if stages else kernel.outputs[:1]
    return errors | {name: nrmse(outputs[name], truth[name]) for name in names}


def _time_us(kernel: Kernel, point: _Point, chip: Chip) -> float | None:
    named = isinstance(point.variant, str | None)
    if isinstance(point.arithmetic, Changed) or point.options or not named:
        return None
    problem, options = kernel.problem_of(point.inputs), version_of(kernel, point.variant).program
    return estimate(
        kernel.build_program(problem, chip=chip, tiling=point.tiling, **options)
    ).time_us
