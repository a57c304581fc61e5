"""What all kernels share: the `Kernel` record, stages, faults, and what `diagnose` needs."""

from npu_model.kernel.faults import Fault
from npu_model.kernel.record import (
    MAX_TILINGS,
    FunctionKernel,
    Inputs,
    Kernel,
    Misfit,
    Sample,
    Version,
    as_inputs,
    as_kernel,
    counted_values,
    known_names,
    named_outputs,
    output_sizes,
    variant_arguments,
    version_of,
)

__all__ = [
    "MAX_TILINGS",
    "Fault",
    "FunctionKernel",
    "Inputs",
    "Kernel",
    "Misfit",
    "Sample",
    "Version",
    "as_inputs",
    "as_kernel",
    "counted_values",
    "known_names",
    "named_outputs",
    "output_sizes",
    "variant_arguments",
    "version_of",
]
