"""Prints a result as text or as strict JSON, and writes its pictures."""

import json
import math
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npu_model.files import require_writable

if TYPE_CHECKING:
    from npu_model.sim.estimate import Estimate

FINDING = 1
JSON_VERSION = 1


def show(
    text: object, data: Mapping[str, Any], *, as_json: bool, notes: Sequence[str] = ()
) -> None:
    if as_json:
        plain = _plain({"format_version": JSON_VERSION, **data, "notes": notes})
        print(json.dumps(plain, indent=2, allow_nan=False, default=str))
    else:
        print(
            "\n".join([*(f"Note: {note}" for note in notes), *([""] if notes else []), str(text)])
        )


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def check_picture_paths(trace: Path | None, plot: Path | None, inputs: Path | None) -> None:
    """Fails before the work is done, rather than after."""
    written = [require_writable(path) for path in (trace, plot) if path]
    if len({*written, inputs and inputs.resolve()}) <= len(written):
        raise ValueError("--inputs, --trace and --plot must name different files")
    if plot:
        from npu_model.plots import picture_format

        picture_format(plot)


def check_one_form(forms: Sized, trace: Path | None, plot: Path | None) -> None:
    if len(forms) > 1 and (trace or plot):
        raise ValueError(f"--trace and --plot show one variant; got {len(forms)}")


def one_or_several(results: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The text and the data of a result, or of several under their names."""
    if len(results) == 1:
        (only,) = results.values()
        return str(only), only.to_dict()
    text = "\n\n".join(f"{name}\n{'-' * len(name)}\n{result}" for name, result in results.items())
    return text, {"variants": {name: result.to_dict() for name, result in results.items()}}


def save_pictures(estimate: "Estimate", trace: Path | None, plot: Path | None) -> None:
    if trace:
        estimate.save_trace(trace)
    if plot:
        from npu_model.plots import save_plot

        save_plot(estimate, plot)
