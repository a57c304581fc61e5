"""The chunked rule as Pallas kernels, for TPUs and Hopper GPUs.

From the top: `rule` (limits and derivatives), `passes` (the work around the kernels), `kernels`
(which there are), `chunk` (their arithmetic), `tpu` and `hopper` (the devices), and `tiles`.
"""

from gdr_jax.fast.pallas.rule import check_call, run_kernels

__all__ = ["check_call", "run_kernels"]
