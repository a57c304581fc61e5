"""`emulate`: a plain JAX function under a chip's arithmetic.

`steps` reads the function's jaxpr and names its sites, `primitives` says what each primitive
becomes, and `interpreter` runs the steps through an `Arithmetic`.
"""

from npu_model.precision.emulation.function import Emulated, emulate

__all__ = ["Emulated", "emulate"]
