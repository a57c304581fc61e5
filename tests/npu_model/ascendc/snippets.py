"""Turns lines of AscendC into one kernel, so that many tests share one compilation and launch."""

import numpy as np

from npu_model import ascendc

ROW = 256  # floats in each snippet's result, which starts as -1
_KERNEL = """#include "kernel_operator.h"
using namespace AscendC;
extern "C" __global__ __{kind}__ void snippets(GM_ADDR x, GM_ADDR y, int first, int stop) {{
    GlobalTensor<float> gx, gy, all;
    gx.SetGlobalBuffer((__gm__ float*)x);
    all.SetGlobalBuffer((__gm__ float*)y);
    {prologue}
    for (int n = first; n < stop; ++n) {{
        gy = all[(n - first) * {row}];
        PipeBarrier<PIPE_ALL>();
        {before}
        PipeBarrier<PIPE_ALL>();
        switch (n) {{
{cases}
        }}
        PipeBarrier<PIPE_ALL>();
        {after}
    }}
}}
"""


class Snippets:
    """Each snippet runs between `before` and `after`. It reads `gx`, and its result is `gy`."""

    def __init__(self, folder, snippets, *, chip, kind, prologue, before="", after="", row=ROW):
        self.snippets, self.row = list(snippets), row
        flat = [" ".join(snippet.split()) for snippet in self.snippets]
        cases = "\n".join(f"case {n}: {{ {line} }} break;" for n, line in enumerate(flat))
        parts = {"prologue": prologue, "before": before, "after": after, "cases": cases}
        self.text = _KERNEL.format(kind=kind, row=row, **parts)
        (path := folder / "snippets.asc").write_text(self.text)
        self.source = ascendc.load(path, chip=chip)

    def launch(self, snippets, x):
        """The snippets must follow each other."""
        first = self.snippets.index(snippets[0])
        y = np.full((len(snippets), self.row), -1, np.float32)
        arguments = {"x": x, "y": y, "first": first, "stop": first + len(snippets)}
        return self.source.launch(arguments, block_dim=1)

    def results(self, snippets, x):
        """By snippet, from a launch that must have no findings."""
        launch = self.launch(snippets, x)
        assert [str(hazard) for hazard in launch.hazards] == []
        return dict(zip(snippets, np.asarray(launch.outputs["y"]), strict=True))

    def place(self, snippet):
        above = self.text[: self.text.index(f"case {self.snippets.index(snippet)}: ")]
        return f"snippets.asc:{above.count(chr(10)) + 1}"


def assert_starts_with(row, expected):
    """NaN in `expected`, which may have any type, stands for an element that was left alone."""
    expected = np.asarray(expected).ravel()
    expected = expected.astype(np.float32) if expected.dtype == float else expected
    found, wanted = row.view(expected.dtype), np.full_like(row, -1).view(expected.dtype)
    wanted[: len(expected)] = np.where(expected != expected, wanted[: len(expected)], expected)
    np.testing.assert_array_equal(found, wanted)
