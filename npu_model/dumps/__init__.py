"""Reads and writes users' dumps. No reader runs code from a file."""

from npu_model.dumps.binary import save
from npu_model.dumps.dump_tensor import DumpTensor, load_dump_tensors
from npu_model.dumps.forms import Form
from npu_model.dumps.loading import list_arrays, load, load_all

__all__ = ["DumpTensor", "Form", "list_arrays", "load", "load_all", "load_dump_tensors", "save"]
