"""Runs unmodified AscendC source on the model of a chip, and checks and times what it does."""

from npu_model.ascendc.arguments import empty
from npu_model.ascendc.errors import CompileError, KernelError, NotModelledError
from npu_model.ascendc.launch import Launch, Run
from npu_model.ascendc.loading import load
from npu_model.ascendc.source import Source

__all__ = [
    "CompileError",
    "KernelError",
    "Launch",
    "NotModelledError",
    "Run",
    "Source",
    "empty",
    "load",
]
