"""`load` and `load_all`: any supported file as row-major arrays."""

import itertools
import operator
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from npu_model.dumps.forms import Form, Shape, Values, arrange, describe, fits, is_narrow_float
from npu_model.dumps.guards import listing, reading, warn_left_out
from npu_model.dumps.sources import Source, find_sources, named_source
from npu_model.files import PathLike

# Files that state their shape are read first, so that text and raw files can take it from them.
_READING_ORDER = {"text": 1, "raw": 2}


def load(
    path: PathLike,
    *,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
    layout: str = "ND",
    row_pitch: int | None = None,
    name: str | None = None,
) -> Values:
    """One array from a .bin, .npy, .npz, .safetensors or .pt file, or from DumpTensor text.

    Args:
        path: The file, or a folder of them.
        dtype: The stored type, such as "bfloat16". A raw file needs it. It never converts: it
            reads integers as the bits of an 8- or 16-bit float, and any other type must agree.
        shape: The shape without padding; one size may be -1. A raw file is flat without it.
        layout: "ND" is row-major. "NZ" is FRACTAL_NZ over the last two axes, with fractals 16
            wide (32 for one-byte types); "NZ8" has them 8 wide, as fp32 operands in L1 do.
        row_pitch: How many values lie between the starts of two rows, if rows are padded.
        name: Which array, if there are several. DumpTensor's are called `desc_7` and so on, and
            `desc_7[0]` is that desc's first call. A path may also end in `:name`.

    Returns:
        A NumPy array in native byte order, with the file's bits.

    Raises:
        ValueError: The file is damaged, too large, or does not fit the arguments.
    """
    form = Form(dtype, shape, layout, row_pitch)
    return _read_as(one_source(path, name), form, same_type=True, same_shape=True)


def load_all(
    path: PathLike,
    *,
    expected: Mapping[str, Form | tuple[Any, ...]] | None = None,
    rename: Mapping[str, str] | None = None,
    only: Collection[str] | None = None,
    case: str | None = None,
) -> dict[str, Values]:
    """Every array of a file or a folder, by name.

    In a folder, a file of one array gives it its stem, and ops-test-kit's files are called
    `input_0`, `output_0`, `golden_0` and so on. An array that cannot be read is left out with a
    warning, or is an error if `expected` or `only` names it.

    Args:
        path: The file or the folder.
        expected: A `Form`, or a `(dtype, shape)` pair, by name. Raw files need one. A file that
            states its own type keeps it, and its shape too unless this one only splits or merges
            axes; integers are read as the bits of an expected 8- or 16-bit float.
        rename: New names for some arrays, such as `{"input_0": "query"}`. `expected` and `only`
            use the new ones.
        only: The names to read; those that are absent are left out of the result.
        case: Which ops-test-kit case, if the folder holds several.
    """
    forms = {n: f if isinstance(f, Form) else Form(*f) for n, f in (expected or {}).items()}
    sources: dict[str, Source] = {}
    for found, source in find_sources(Path(path), case).items():
        if (name := (rename or {}).get(found, found)) in sources:
            raise ValueError(f"after renaming, {path} holds two arrays called {name!r}; keep one")
        sources[name] = source
    wanted = {name: x for name, x in sources.items() if only is None or name in only}
    skipped = {
        name: x for name, x in wanted.items() if x.cause and only is None and name not in forms
    }
    if len(skipped) == len(sources):
        skipped = {name: x for name, x in skipped.items() if not x.is_array}
    arrays = {n: _read_as(x, forms.get(n, Form())) for n, x in wanted.items() if n not in skipped}
    if causes := [source.cause for source in skipped.values() if source.is_array]:
        warn_left_out(path, causes)
    return arrays


def list_arrays(path: PathLike, *, case: str | None = None) -> dict[str, str]:
    """The names that `load_all` finds, each with its format. "raw" needs a type and a shape."""
    sources = find_sources(Path(path), case)
    return {name: source.format for name, source in sources.items() if source.is_array}


def one_source(path: PathLike, name: str | None = None) -> Source:
    """The array called `name`, or else the only one that `path` holds."""
    if name is not None:
        return named_source(Path(path), name)
    found = find_sources(Path(path), None)
    sources = {name: source for name, source in found.items() if source.is_array} or found
    if len(sources) > 1:
        raise ValueError(f"{path} holds several arrays; name one of {listing(sources)}")
    return next(iter(sources.values()))


def _read_as(
    source: Source, form: Form, *, same_type: bool = False, same_shape: bool = False
) -> Values:
    """A file's own type or shape overrides `form`, unless `same_type` or `same_shape` is set."""
    with reading(source.path):
        array = source.read(form)
        if source.format == "raw":
            return array
        if form.dtype is not None and form.dtype.name != array.dtype.name:
            holds_bits = array.dtype.name.startswith(("int", "uint", "void"))
            if holds_bits and is_narrow_float(form.dtype) and array.itemsize == form.dtype.itemsize:
                array = array.view(form.dtype)
            elif same_type:
                raise ValueError(f"it holds {array.dtype}, not {form.dtype}; leave out dtype")
        if form.shape is None:
            return array
        if fits(array.size, form, array.itemsize):
            arranged = arrange(array, form)
            # A tile may be printed in several DumpTensor calls, so a log's shape means little.
            if (
                not form.is_plain
                or source.format == "text"
                or _regroups(array.shape, arranged.shape)
            ):
                return arranged
        if same_shape or not form.is_plain:
            raise ValueError(f"it holds shape {array.shape}, which does not make {describe(form)}")
        return array


def _regroups(old: Shape, new: Shape) -> bool:
    """Whether a reshape only splits or only merges axes. Any other may hide a transpose."""
    before, after = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (old, new))
    return before <= after or after <= before


def read_alike(
    sources: Mapping[str, Source],
    dtypes: Mapping[str, Any],
    shape: Shape | None,
    layouts: Mapping[str, tuple[str, int | None]],
) -> tuple[dict[str, Values], list[str]]:
    """Reads files that hold the same array. Returns the arrays by name, and notes for the user.

    Args:
        sources: The files.
        dtypes: For each, the type to use if it states none.
        shape: The shape of all. Without it, the first array read gives it.
        layouts: A layout and a row pitch for some.
    """
    padded = {n for n, (kind, pitch) in layouts.items() if kind.upper() != "ND" or pitch}
    order = sorted(sources, key=lambda n: (n in padded, _READING_ORDER.get(sources[n].format, 0)))
    arrays, notes, is_given = {}, [], shape is not None
    for name in order:
        source, form = sources[name], Form(dtypes[name], shape, *layouts.get(name, ()))
        array = arrays[name] = _read_as(source, form, same_shape=is_given)
        shape = array.shape if shape is None else shape
        if source.format == "text":
            notes.append(f"{source.path} has six decimals, so errors up to 5e-7 are the print's.")
        elif form.dtype is not None and form.dtype != array.dtype and name == next(iter(sources)):
            notes.append(f"{source.path} holds {array.dtype}, so it was not read as {form.dtype}.")
    return arrays, notes
