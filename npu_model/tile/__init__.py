"""A small AscendC-like language. A `Builder` records calls into a `Program`."""

from npu_model.ir.index import Index
from npu_model.ir.program import Program
from npu_model.ir.tensor import Tensor
from npu_model.tile.builder import Builder
from npu_model.tile.queues import Queue, Ring
from npu_model.tile.scalar import Scalar

__all__ = ["Builder", "Index", "Program", "Queue", "Ring", "Scalar", "Tensor"]
