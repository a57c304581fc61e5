"""The probe: small experiments whose results tell which `Arithmetic` a chip has.

Each experiment is one instruction and depends only on the fields that it tests, so a chip's owner
may run any of them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from npu_model import dumps
from npu_model.arguments import one_of
from npu_model.compare.metrics import other_bits, same_value, ulp, widen
from npu_model.dumps.forms import Values
from npu_model.files import PathLike, atomic_folder
from npu_model.golden import manifest
from npu_model.numerics import EXACT, Arithmetic
from npu_model.numerics.arithmetic import CHOICES
from npu_model.reports import Report, Section

SIZE = 256
# Published formats keep 10 or 11 bits; at 22 the roundings differ only on ties.
_HF32_BITS = range(1, 23)

KIND = "probe"


class Experiment(NamedTuple):
    """`instruction` says what to run on `inputs`; `model` gives its one result."""

    instruction: str
    inputs: dict[str, Values]
    model: Callable[..., Any]
    candidates: list[dict[str, Any]]
    result_type: str = "float32"


def _each(field: str) -> list[dict[str, Any]]:
    """A field's choices, apart from "native" and "none", which describe no chip."""
    return [{field: choice} for choice in CHOICES[field] if choice not in ("native", "none")]


def _times_identity(arithmetic: Arithmetic, a: Values, b: Values) -> Any:
    # Without jit, which would compile once for each of the many candidates.
    with jax.disable_jit():
        return arithmetic.round_to_hf32(a)


def experiments() -> dict[str, Experiment]:
    rng = np.random.default_rng(0)

    def uniform(low: float, high: float, *shape: int) -> Values:
        return rng.uniform(low, high, shape or SIZE).astype(np.float32)

    def spread(*shape: int) -> Values:
        """Values of many sizes, whose sums round at nearly every addition."""
        return np.asarray(uniform(-2, 2, *shape) * 2.0 ** rng.integers(-4, 5, shape), np.float16)

    factor, other = uniform(1, 2), uniform(1, 2)
    too_large = np.resize([7e4, -7e4, 65520, np.inf, -np.inf, np.nan, 65519, 1], SIZE)
    # Each value has one bit set below its kept ones, or two: ties and near-ties at every width.
    fractions = [(1 << bit) * odd & 0x7FFFFF for bit in range(23) for odd in (1, 3, 5, 7)]
    fractions += rng.integers(0, 2**23, SIZE - len(fractions)).tolist()
    ties = (1 + np.reshape(fractions, (16, 16)) * 2.0**-23).astype(np.float32)
    return {
        "mmad": Experiment(
            "Mmad into a fresh fp32 accumulator: y = a @ b, with M = N = 16 and K = 32",
            {"a": spread(16, 32), "b": spread(32, 16)},
            lambda ar, a, b: ar.matmul_add(0, a, b),
            _each("mmad"),
        ),
        "exp": Experiment(
            "Exp in fp32: y = exp(x)", {"x": uniform(-80, 80)}, Arithmetic.exponential, _each("exp")
        ),
        "div": Experiment(
            "Div in fp32: y = a / b",
            {"a": uniform(1, 2), "b": uniform(1, 2)},
            Arithmetic.divide,
            _each("div"),
        ),
        "fusion": Experiment(
            "MulAddDst in fp32, with c as the destination: y = a * b + c",
            {"a": factor, "b": other, "c": -factor * other},
            Arithmetic.multiply_add,
            [{"fused_multiply_add": fused} for fused in (False, True)],
        ),
        "saturation": Experiment(
            "Cast from fp32 to fp16, to nearest even: y = x",
            {"x": too_large.astype(np.float32)},
            lambda ar, x: ar.narrow(x, "float16"),
            _each("narrowing"),
            "float16",
        ),
        "subnormals": Experiment(
            "In fp32, Mul then Div: y is the 256 values of a * b, then the 256 of a / d",
            {
                "a": np.ldexp(np.float32(rng.integers(8, 16, SIZE)), -103),
                "b": np.full(SIZE, 2.0**-35, np.float32),
                "d": np.full(SIZE, 2.0**35, np.float32),
            },
            lambda ar, a, b, d: np.concatenate([ar.mul(a, b), ar.divide(a, d)]),
            _each("subnormals"),
        ),
        "hf32": Experiment(
            "Mmad on fp32 operands with HF32 on: y = a @ b, where b is the 16 x 16 identity",
            {"a": ties, "b": np.eye(16, dtype=np.float32)},
            _times_identity,
            [
                {"hf32_bits": n, **way}
                for n, way in itertools.product(_HF32_BITS, _each("hf32_rounding"))
            ],
        ),
    }


class Reading(NamedTuple):
    """The modelled choice that is nearest to one experiment's results, and how near."""

    fields: Mapping[str, Any]
    differing: int
    values: int
    largest_ulps: float


@dataclasses.dataclass(frozen=True, repr=False)
class Identification(Report):
    """What the probe's results say, by experiment."""

    readings: Mapping[str, Reading]

    @property
    def fields(self) -> dict[str, Any]:
        """The fields of `Arithmetic` whose experiments match bit for bit."""
        exact = (found.fields for found in self.readings.values() if not found.differing)
        return {name: value for fields in exact for name, value in fields.items()}

    @property
    def unmodelled(self) -> list[str]:
        """The experiments whose results no choice reproduces."""
        return [name for name, found in self.readings.items() if found.differing]

    @property
    def arithmetic(self) -> Arithmetic:
        """`EXACT` with `fields` in place."""
        return dataclasses.replace(EXACT, **self.fields)

    def sections(self) -> list[Section]:
        def pairs(fields: Mapping[str, Any]) -> str:
            return ",".join(f"{name}={value}" for name, value in fields.items())

        def evidence(found: Reading) -> str:
            if not found.differing:
                return f"all {found.values} values match"
            return (
                f"no model fits: {found.differing} of {found.values} values differ from this, "
                f"the nearest, by up to {found.largest_ulps:.3g} ulps"
            )

        rows = [(n, pairs(found.fields), evidence(found)) for n, found in self.readings.items()]
        rows += [(name, "", "not run") for name in experiments() if name not in self.readings]
        table = Section("The chip's arithmetic", ("experiment", "choice", "evidence"), rows)
        return [table, *[Section(f"Use: --arithmetic {pairs(self.fields)}")] * bool(self.fields)]

    def to_dict(self) -> dict[str, Any]:
        readings = {name: found._asdict() for name, found in self.readings.items()}
        return {"arithmetic": self.fields, "unmodelled": self.unmodelled, "experiments": readings}


@functools.cache
def _predictions(name: str) -> list[Values]:
    """An experiment's result under each of its candidates."""
    test = experiments()[name]
    return [np.asarray(test.model(Arithmetic(**f), *test.inputs.values())) for f in test.candidates]


def identify(results: Mapping[str, Any]) -> Identification:
    """Which arithmetic gave these results, by experiment. Any may be left out.

    Example:
        >>> x = experiments()["exp"].inputs["x"]
        >>> identify({"exp": Arithmetic(exp="ulp_down").exponential(x)}).fields
        {'exp': 'ulp_down'}
    """
    known, readings = experiments(), {}
    if not isinstance(results, Mapping) or not results:
        raise ValueError(f"results must map some of {', '.join(known)} to arrays")
    for name, value in results.items():
        test, seen = known[one_of("each key of results", name, known)], np.asarray(value).ravel()
        predictions = [x.ravel() for x in _predictions(name)]
        if (seen.dtype.name, seen.size) != (test.result_type, predictions[0].size):
            raise ValueError(
                f"results[{name!r}] must be {predictions[0].size} values of {test.result_type}; "
                f"got {seen.size} of {seen.dtype}"
            )
        counts = [int(other_bits(seen, x).sum()) for x in predictions]
        best = int(np.argmin(counts))
        ours, theirs = widen(predictions[best]), widen(seen)
        with np.errstate(invalid="ignore"):
            gaps = np.where(same_value(ours, theirs), 0, abs(ours - theirs) / ulp(ours, seen.dtype))
        readings[name] = Reading(test.candidates[best], counts[best], seen.size, float(gaps.max()))
    return Identification(readings)


def _result_form(name: str) -> dict[str, Any]:
    test = experiments()[name]
    return manifest.form_of(np.asarray(test.model(EXACT, *test.inputs.values())))


def write_probe(folder: PathLike, *, file_format: str = "bin") -> dict[str, Any]:
    """Writes the experiments' inputs into a new folder, and returns the manifest's entries."""
    entries = {}
    with atomic_folder(folder) as draft:
        for name, test in experiments().items():
            entries[name] = {
                "covers": test.instruction,
                "inputs": manifest.save_arrays(draft / name / "input", test.inputs, file_format),
                "outputs": {"y": _result_form(name)},
            }
            (draft / name / "output").mkdir()
        manifest.write_manifest(draft, KIND, {"file_format": file_format, "cases": entries})
    return entries


def identify_folder(folder: PathLike) -> Identification:
    """`identify` for the results that have been put in a probe's `output` folders."""
    manifest.read_manifest(folder, KIND)
    results = {}
    for name, test in experiments().items():
        if not manifest.has_files(output := Path(folder, name, "output")):
            continue
        forms = manifest.forms_of({n: manifest.form_of(x) for n, x in test.inputs.items()})
        written = manifest.load_arrays(Path(folder, name, "input"), forms)
        if any(other_bits(written[n], x).any() for n, x in test.inputs.items()):
            raise ValueError(f"the inputs of {name} are not this version's; write the probe again")
        if "text" in dumps.list_arrays(output).values():
            raise ValueError(f"{output} holds text, which loses bits; save the result as y.bin")
        results[name] = dumps.load(output, **_result_form(name))
    if not results:
        example = Path(folder, "exp", "output", "y.bin")
        raise ValueError(f"{folder} has no results yet; save each as its y, such as {example}")
    return identify(results)
