"""The list of subcommands, and how errors and exit codes leave the program."""

import gc
import os
import sys
from collections.abc import Sequence

import typer

from npu_model.cli.calibrate import calibrate
from npu_model.cli.check import check
from npu_model.cli.chips import chips
from npu_model.cli.compare import compare
from npu_model.cli.diagnose import diagnose
from npu_model.cli.estimate import estimate
from npu_model.cli.golden import golden
from npu_model.cli.predict import predict
from npu_model.cli.replay import replay
from npu_model.cli.self_check import self_check
from npu_model.cli.tune import tune

BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 2, 130, 141
_OBJECTS_BETWEEN_COLLECTIONS = 500_000

app = typer.Typer(
    help="Replay, time and check Ascend NPU kernels, with no chip.\n\n"
    "Exit code 0 is fine, 1 a finding, 2 bad input. Start with: npu-model replay gdr",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(replay, estimate, check, tune, predict, calibrate),
    *(diagnose, golden, compare, chips, self_check),
):
    app.command()(command)


def main(arguments: Sequence[str] | None = None, *, own_process: bool = False) -> int:
    """`own_process` says that JAX has not run in this process, so that a command may fork."""
    listed = list(sys.argv[1:] if arguments is None else arguments)
    try:
        code = app(
            listed or ["--help"], prog_name="npu-model", standalone_mode=False, obj=own_process
        )
        sys.stdout.flush()
    except BrokenPipeError:
        # Python would try the flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except MemoryError:
        return _refuse("out of memory; use a smaller problem")
    except (ValueError, TypeError, OSError) as error:
        return _refuse(str(error))
    except Exception as error:
        # Typer exports no base class for its usage errors.
        if not hasattr(error, "format_message"):
            raise
        return _refuse(f"{error.format_message()} (see npu-model --help)")
    return code if isinstance(code, int) else 0


def run() -> int:
    """`main` as a whole process, which is too short for collecting garbage often to pay."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    code = main(own_process=True)
    gc.freeze()  # spares the last collection, at exit
    return code


def _refuse(message: str) -> int:
    print(f"npu-model: error: {' '.join(message.split())}", file=sys.stderr)
    return BAD_INPUT
