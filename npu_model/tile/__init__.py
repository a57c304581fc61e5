"""A small AscendC-like language. A `Builder` records calls into a `Program`."""

from npu_model.tile.builder import Builder
from npu_model.tile.index import Index
from npu_model.tile.program import Program
from npu_model.tile.queues import Queue, Ring
from npu_model.tile.scalars import Scalar
from npu_model.tile.tensor import Tensor

__all__ = ["Builder", "Index", "Program", "Queue", "Ring", "Scalar", "Tensor"]
