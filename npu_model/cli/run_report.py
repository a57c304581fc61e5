"""The text that `npu-model run` prints after the program's own output."""

from npu_model.ascendc.launch import Launch, Run
from npu_model.cli.output import hazards_text
from npu_model.reports import SCREEN_LINES, Section, first_rows, render

_LAUNCHES_LISTED = 6
# Lines of the screen that are left for the command itself and the program's last output.
_LINES_SPARED = 3


def chosen_launch(launches: list[Launch], asked: int | None) -> int:
    """The launch to show, counted from 1. By default it is the first with an error, or the last."""
    if asked and asked > len(launches):
        raise ValueError(f"--launch must be at most {len(launches)}; got {asked}")
    faulty = (n for n, launch in enumerate(launches, start=1) if launch.hazards.errors)
    return asked or next(faulty, len(launches))


def text(ran: Run, asked: int | None, *, full: bool) -> str:
    launches, parts = ran.launches, [f"The program returned {ran.exit_code}."] * bool(ran.exit_code)
    if not launches:
        return "\n".join([*parts, "The program launched no kernel."])
    chosen = chosen_launch(launches, asked)
    if len(launches) > 1:
        parts.append(render([_overview(launches, None if full else _LAUNCHES_LISTED)]))
    for number in range(1, len(launches) + 1) if full and not asked else [chosen]:
        lines = None if full else SCREEN_LINES - _LINES_SPARED - _height(parts)
        title = f"Launch {number} of {len(launches)}: " * (len(launches) > 1)
        parts.append(title + _report(launches[number - 1], lines))
    return "\n\n".join(parts)


def _overview(launches: list[Launch], most: int | None) -> Section:
    rows = []
    for number, launch in enumerate(launches, start=1):
        errors = len(launch.hazards.errors)
        try:
            time = f"{launch.estimate.time_us:,.1f}"
        except ValueError:
            time = "-"
        name = f"{number}. {launch.name}<<<{launch.block_dim}>>>"
        rows.append((name, str(errors), str(len(launch.hazards) - errors), time))
    faulty = sum(bool(launch.hazards.errors) for launch in launches)
    title = f"Launches: {len(launches)}. With errors: {faulty}."
    title += " --launch N shows one of them, and --full shows all." * (most is not None)
    return Section(title, ("launch", "errors", "warnings", "time, us"), first_rows(rows, most))


def _report(launch: Launch, lines: int | None) -> str:
    """The hazards get the lines that the time leaves, and further tables get what is left then."""
    sections = launch.sections(full=lines is None)
    head, _, time, *tables = (render([section]) for section in sections)
    room = None if lines is None else lines - _height([head, time, *tables[:1]])
    parts = [head, hazards_text(launch.hazards, room), time]
    for table in filter(None, tables):
        if lines is None or _height([*parts, table]) <= lines:
            parts.append(table)
    return "\n\n".join(parts)


def _height(parts: list[str]) -> int:
    """In lines, with a blank one after each part."""
    return sum(part.count("\n") + 2 for part in parts)
