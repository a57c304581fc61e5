"""What a command writes: its answer as text or JSON, files, and notices on standard error."""

import contextlib
import json
import math
import sys
import threading
from collections.abc import Callable, Mapping, Sequence, Sized
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from npu_model.files import picture_format, require_writable
from npu_model.reports import wrapped

if TYPE_CHECKING:
    from npu_model.sim.hazards.findings import Findings
    from npu_model.sim.timing.estimate import Estimate

JSON_VERSION = 1

COMPILING_NOTICE = "compiling for these sizes, which may take a minute the first time"
QUIET_SECONDS = 2.0

# JAX's listeners are global, so only the command's own process sets this.
announces_compiles = ContextVar("announces_compiles", default=False)

_LONGEST_MESSAGE = 2000
_COMPILING = "/jax/core/compile/backend_compile_duration"


class Answer(NamedTuple):
    text: str
    is_finding: bool


def answer(
    text: object,
    data: Callable[[], Mapping[str, Any]],
    *,
    as_json: bool,
    notes: Sequence[str] = (),
    is_finding: bool = False,
) -> Answer:
    """`data` is called only for JSON, since it may hold slow figures that the text leaves out."""
    if as_json:
        plain = _plain({"format_version": JSON_VERSION, **data(), "notes": notes})
        return Answer(json.dumps(plain, indent=2, allow_nan=False, default=str), is_finding)
    lines = [str(text), *([""] if notes else []), *(f"Note: {note}" for note in notes)]
    return Answer("\n".join(lines), is_finding)


def hazards_text(findings: "Findings", lines: int | None) -> str:
    """The totals, then as many hazards as fit in `lines`. The first is always shown."""
    errors = len(findings.errors)
    parts = [wrapped(f"Errors: {errors}. Warnings: {len(findings) - errors}. {findings.coverage}")]
    for shown, hazard in enumerate(findings):
        parts.append(wrapped(*str(hazard).splitlines(), indent=" " * 6))
        if shown and lines is not None and sum(x.count("\n") + 2 for x in parts) >= lines:
            parts[-1] = f"Add --full to see {len(findings) - shown:,} more."
            break
    return "\n\n".join(parts)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null. Nor has it NumPy's numbers."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return _plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def check_paths(trace: Path | None, plot: Path | None, *read: Path | str | None) -> None:
    """Refuses a bad --trace or --plot before any work. Neither may overwrite a file in `read`."""
    written = [require_writable(path) for path in (trace, plot) if path]
    if len(set(written) - {Path(path).resolve() for path in read if path}) < len(written):
        raise ValueError("--trace, --plot and the files that are read must name different files")
    if plot:
        picture_format(plot)


def check_one_config(configs: Sized, trace: Path | None, plot: Path | None) -> None:
    if len(configs) > 1 and (trace or plot):
        raise ValueError(f"--trace and --plot show one variant; got {len(configs)}")


def save_pictures(estimate: "Estimate", trace: Path | None, plot: Path | None) -> None:
    if trace:
        estimate.save_trace(trace)
    if plot:
        from npu_model.plots import plot_timeline, save_figure

        save_figure(lambda: plot_timeline(estimate), plot)


def tell(message: str) -> None:
    """One line on standard error, if that can still be written."""
    line = " ".join(message.split())
    if len(line) > _LONGEST_MESSAGE:
        line = f"{line[: _LONGEST_MESSAGE // 2]} ... {line[-_LONGEST_MESSAGE // 2 :]}"
    with contextlib.suppress(OSError):
        print(f"npu-model: {line}", file=sys.stderr, flush=True)


def announce_slow_compiles() -> None:
    """Says once why the command is silent, if XLA takes long. This imports jax."""
    if not announces_compiles.get():
        return
    from jax import monitoring

    told, timers = threading.Lock(), []

    def notify() -> None:
        if told.acquire(blocking=False):
            tell(COMPILING_NOTICE)

    def begin(event: str, *_: Any, **__: Any) -> None:
        if event == _COMPILING:
            timers.append(timer := threading.Timer(QUIET_SECONDS, notify))
            timer.daemon = True
            timer.start()

    def end(event: str, *_: Any, **__: Any) -> None:
        if event == _COMPILING and timers:
            timers.pop().cancel()

    monitoring.register_scalar_listener(begin)
    monitoring.register_event_duration_secs_listener(end)
