"""Each kernel's error budget: its prediction over the measured error, and its cost in runs."""

import argparse
import time

from timing import minimum_cpu_ms, pin_to_one_core, print_table, processor_name


def rows():
    import jax

    import gdr_jax
    import softmax_jax
    import streamk_jax
    from npu_model import error_budget
    from npu_model.compare.metrics import nrmse
    from npu_model.kernel import named_outputs

    def row(label, package, kernel, problem):
        inputs = package.random_inputs(problem)
        rivals = {
            "reference": lambda: jax.block_until_ready(kernel.reference(**inputs)),
            "budget": lambda: error_budget(kernel, inputs),
        }
        first = {}
        for name, run in rivals.items():
            start = time.process_time()
            run()
            first[name] = time.process_time() - start
        ms, budget = minimum_cpu_ms(rivals), rivals["budget"]()
        pair = rivals["reference"](), kernel.definition(**inputs)
        measured = nrmse(*(named_outputs(kernel, x)[budget.output] for x in pair))
        return (
            label,
            len(budget.shares),
            f"{budget.nrmse / measured:.3f}",
            f"{ms['reference']:.1f}",
            f"{ms['budget'] / ms['reference']:.1f}",
            f"{first['budget']:.1f}",
            f"{first['budget'] / first['reference']:.1f}",
        )

    gdr, softmax = (gdr_jax, gdr_jax.KERNEL), (softmax_jax, softmax_jax.KERNEL)
    matmul, fused = (streamk_jax, streamk_jax.KERNEL), (streamk_jax, streamk_jax.FUSED_KERNEL)
    sizes = 256, 256, 4096
    yield row("delta rule, 1000 x 4 x 128", *gdr, gdr_jax.Problem((1000,), 4, 4, 128, 128))
    for dtype in ("float16", "float32"):
        columns = softmax_jax.Problem((1, 50257, 16), 1, dtype)
        yield row(f"softmax, 50257 x 16, {dtype}", *softmax, columns)
    yield row(
        "softmax, 2048 rows of 2048", *softmax, softmax_jax.Problem((2048, 2048), 1, "float16")
    )
    yield row("matmul, K = 4096, float32", *matmul, streamk_jax.Problem(*sizes, "float32"))
    yield row("LeakyReLU, K = 4096", *fused, streamk_jax.FusedProblem(*sizes, "float16"))


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    pin_to_one_core()
    print(f"One core of {processor_name()}\n")
    header = "Call", "Sites", "Predicted / measured", "Reference (ms)", "Budget / reference"
    print_table((*header, "First budget (s)", "First budget / first reference"), list(rows()))


if __name__ == "__main__":
    main()
