"""Times tiling, building and estimating very large softmaxes and matmuls, once warm."""

import time

import softmax_jax
import streamk_jax
from npu_model import estimate

CASES = [
    (softmax_jax, softmax_jax.Problem((2**16, 2**15 + 1), 0, "float16"), "950PR"),
    (softmax_jax, softmax_jax.Problem((2**30 + 1, 2), 0, "float16"), "950PR"),
    (streamk_jax, streamk_jax.Problem(8192, 8192, 8192, "float16"), "950PR"),
    (streamk_jax, streamk_jax.Problem(8192, 8192, 8192, "float16"), "910B1"),
]


def seconds(package, problem, chip):
    start = time.process_time()
    estimate(package.build_program(problem, chip=chip))
    return time.process_time() - start


if __name__ == "__main__":
    for package, problem, chip in CASES:
        least = min(seconds(package, problem, chip) for _ in range(2))
        print(f"{least:.2f} CPU s on the {chip}: {problem}")
