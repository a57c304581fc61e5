"""The `npu-model` command.

The subcommands import what they need inside their functions, so that `--help` does not load jax.
"""

from npu_model.cli.process import main, run

__all__ = ["main", "run"]
