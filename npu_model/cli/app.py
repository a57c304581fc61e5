"""The list of subcommands, and the one place that prints their answers."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from npu_model.cli.chip_commands import calibrate, chips, predict
from npu_model.cli.kernel_commands import check, estimate, replay, tune
from npu_model.cli.output import Answer
from npu_model.cli.result_commands import compare, diagnose, golden, self_check
from npu_model.cli.run_command import run

FINDING = 1  # the exit code
COMMANDS = (
    *(run, replay, estimate, check, tune, predict, calibrate),
    *(diagnose, golden, compare, chips, self_check),
)

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def dispatch(arguments: list[str]) -> int:
    """Avoids Typer's own entry, which ends a closed pipe with the exit code of a finding."""
    group = typer.main.get_command(app)
    try:
        with group.make_context("npu-model", arguments) as context:
            code: int = group.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    return code


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        raise type(error)(f"cannot write standard output: {error.strerror or error}") from None


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        _print(f"npu-model {version('npu-model')} (jax {version('jax')})")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run, check and time Ascend NPU kernels on a model of the chip. No NPU is needed.

    The exit code is 0 if all is well, 1 if the command found a problem in a kernel or its results,
    and 2 for bad input or any other error. Add --traceback to see where an error arose.

    \b
    Examples:
      npu-model run add.asc --chip 910B3
      npu-model replay gdr
    """


def _printing(command: Callable[..., Answer]) -> Callable[..., int]:
    @functools.wraps(command)
    def print_answer(**options: Any) -> int:
        # What a user's own kernel prints must not get into the JSON.
        with contextlib.redirect_stdout(sys.stderr):
            answer = command(**options)
        _print(answer.text)
        return FINDING if answer.is_finding else 0

    return print_answer


for each in COMMANDS:
    app.command()(_printing(each))
