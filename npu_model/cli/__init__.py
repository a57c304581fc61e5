"""The `npu-model` command. Each subcommand imports jax only once it runs."""

from npu_model.cli.app import main, run

__all__ = ["main", "run"]
