# %% [markdown]
# # An AscendC kernel, from source to mended and tuned
#
# **Question.** Here is a first draft of a SwiGLU kernel for the 910B3, which computes
# `silu(gate) * up` in fp16. Is it right? If not, where is it wrong? And how should it be tiled?
#
# The notebook needs Linux and a C++ compiler, but no chip and no toolkit. The source is compiled
# against this library's headers and [runs on a model of the chip](../docs/kernels/ascendc.md).

# %%
import difflib
import tempfile
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython.display import display

from npu_model import ascendc, emulate, plot_timeline
from npu_model.compare import nrmse

plt.rcParams.update({"figure.dpi": 80, "figure.constrained_layout.use": True})

DRAFT = """\
#include "kernel_operator.h"
using namespace AscendC;

__global__ __vector__ void swiglu(GM_ADDR gate, GM_ADDR up, GM_ADDR y, int share, int tile,
                                  int buffers) {
    GlobalTensor<half> gateGm, upGm, yGm;
    gateGm.SetGlobalBuffer((__gm__ half*)gate + GetBlockIdx() * share);
    upGm.SetGlobalBuffer((__gm__ half*)up + GetBlockIdx() * share);
    yGm.SetGlobalBuffer((__gm__ half*)y + GetBlockIdx() * share);
    TPipe pipe;
    TQue<TPosition::VECIN, 1> inQueue;
    TQue<TPosition::VECOUT, 1> outQueue;
    TBuf<TPosition::VECCALC> work;
    pipe.InitBuffer(inQueue, buffers, 2 * tile * sizeof(half));
    pipe.InitBuffer(outQueue, buffers, tile * sizeof(half));
    pipe.InitBuffer(work, 2 * tile * sizeof(float));
    LocalTensor<float> a = work.Get<float>(), b = a[tile];

    for (int at = 0; at + tile <= share; at += tile) {
        int n = tile;
        LocalTensor<half> in = inQueue.AllocTensor<half>();
        DataCopy(in, gateGm[at], n);
        DataCopy(in[tile], upGm[at], n);
        inQueue.EnQue(in);

        in = inQueue.DeQue<half>();
        Cast(a, in, RoundMode::CAST_NONE, n);
        inQueue.FreeTensor(in);
        Muls(b, a, -1.0f, n);
        Exp(b, b, n);
        Adds(b, b, 1.0f, n);
        Div(a, a, b, n);
        Cast(b, in[tile], RoundMode::CAST_NONE, n);
        Mul(a, a, b, n);
        LocalTensor<half> out = outQueue.AllocTensor<half>();
        Cast(out, a, RoundMode::CAST_RINT, n);
        outQueue.EnQue(out);

        out = outQueue.DeQue<half>();
        DataCopy(yGm[at], out, n);
        outQueue.FreeTensor(out);
    }
}
"""

# %% [markdown]
# ## Run the draft
#
# Each of the 40 vector cores takes an equal share of the values, and works through it in tiles.
# `ascendc.empty` is memory that nothing has written yet. It reads as NaN.

# %%
CHIP, CORES = "910B3", 40
gate, up = np.float16(np.random.default_rng(0).normal(0, 2, (2, 250, 5120)))
share, folder = gate.size // CORES, tempfile.TemporaryDirectory()
truth = np.float64(gate) / (1 + np.exp(-np.float64(gate))) * up


def compiled(text):
    path = Path(folder.name, "swiglu.asc")
    path.write_text(text)
    return ascendc.load(path, chip=CHIP)


def launch(source, tile=1024, buffers=1):
    tensors = {"gate": gate, "up": up, "y": ascendc.empty(gate.shape, "float16")}
    return source.launch(tensors | {"share": share, "tile": tile, "buffers": buffers}, CORES)


draft = launch(compiled(DRAFT))
print(draft.hazards)

# %% [markdown]
# A *hazard* is something in the kernel's calls that can give a wrong result on a chip. Each names
# the lines of the source. Before mending them, look at the values too.

# %%
wrong = ~np.isclose(draft.outputs["y"], truth, rtol=1e-3, atol=1e-6).reshape(CORES, share)
first_wrong = np.flatnonzero(wrong.any(axis=0))[0]
print(f"{wrong.sum():,} values are wrong. In each share of {share:,} they start at {first_wrong:,}")

# %% [markdown]
# ## Mend it
#
# There are two mistakes.
#
# 1. The loop handles whole tiles only, so the end of each core's share is never written. A test
#    whose size is a multiple of the tile would miss this.
# 2. `FreeTensor` hands the input buffer back before `up` has been read from it, so the next tile's
#    copy may overwrite it. The values do not show this, because the model executes calls in program
#    order. On a chip the result would depend on which pipe is quicker.
#
# Where wrong values have no hazard to explain them, [`diagnose`](../docs/kernels/diagnose.md) takes
# a launch and names the line that wrote the first of them.

# %%
FREE, LAST_READ = "        inQueue.FreeTensor(in);\n", "in[tile], RoundMode::CAST_NONE, n);\n"
MENDED = (
    DRAFT.replace("at + tile <= share", "at < share")
    .replace("int n = tile;", "int n = share - at < tile ? share - at : tile;")
    .replace(FREE, "")
    .replace(LAST_READ, LAST_READ + FREE)
)
print(
    *difflib.unified_diff(DRAFT.splitlines(True), MENDED.splitlines(True), "draft", "mended", n=1),
    sep="",
)

# %% [markdown]
# Now there should be no hazard. There is also a stricter test than a tolerance: write the same
# steps in JAX, run them with the chip's arithmetic, and compare the bits.


# %%
def swiglu(gate, up):
    gate, up = gate.astype("float32"), up.astype("float32")
    return (gate / (1 + jnp.exp(-gate)) * up).astype("float16")


source = compiled(MENDED)
mended, expected = launch(source), np.asarray(emulate(swiglu, chip=CHIP)(gate, up))
differing = np.count_nonzero(mended.outputs["y"].view("uint16") != expected.view("uint16"))
print(f"{len(mended.hazards)} hazards, and {differing} values differ from the emulated function.")
assert draft.hazards.errors
assert not mended.hazards
assert not differing

# %% [markdown]
# ## Tune it
#
# Every copy has a fixed delay, which larger tiles pay less often. With two buffers in each queue,
# one tile is copied while another is computed. Both take room in the unified buffer (UB), and a
# choice that does not fit is reported as a hazard.

# %%
launches = {
    (tile, buffers): launch(source, tile, buffers)
    for tile in (1024, 4096, 12288)
    for buffers in (1, 2)
}
times = {}
for choice, run in launches.items():
    if run.hazards.errors:
        print(f"tile {choice[0]}, {choice[1]} buffers: {run.hazards.errors[0].kind}")
    else:
        assert np.array_equal(run.outputs["y"], expected)
        times[choice] = run.estimate.time_us
times = pd.Series(times).rename_axis(["tile", "buffers"])
ax = times.unstack().plot(marker="o", logx=True, figsize=(6, 3.2), ylim=(0, 1.1 * times.max()))
ax.set_xticks(times.index.levels[0], times.index.levels[0])
ax.set(ylabel="modelled time (us)", title=f"SwiGLU of {gate.size:,} values on the {CHIP}")
ax.minorticks_off()
plt.show()

# %% [markdown]
# The timelines show why. MTE2 is the pipe that copies in, V computes, MTE3 copies out, and S
# issues the calls. In the first picture, which shows 4 microseconds of the first tiling, the pipes
# spend much of their time waiting. In the second, which shows the fastest tiling, they overlap.

# %%
best = launches[times.idxmin()]
for run, span_us in ((mended, (4, 8)), (best, None)):
    figure = plot_timeline(run.estimate, span_us=span_us)
    figure.set(size_inches=(11, 6), dpi=72)
    display(figure)

# %% [markdown]
# ## Conclusion
#
# The times come from a model. Trust a factor of two between tilings, but measure a difference of a
# few percent on a chip. [Calibration](../docs/kernels/calibration.md) gives the model's errors.

# %%
folder.cleanup()
(tile, buffers), before, after = times.idxmin(), mended.estimate, best.estimate
kinds = sorted({hazard.kind for hazard in draft.hazards})
print(
    f"The draft got {wrong.mean():.1%} of its output wrong, and had these hazards: "
    f"{', '.join(kinds)}.",
    f"The mended kernel has {len(mended.hazards)} hazards. {differing} of its values differ from "
    f"the emulated function's, and its nrmse is {nrmse(mended.outputs['y'], truth):.1e}.",
    f"The fastest choice tried, tiles of {tile:,} with {buffers} buffers, takes a modelled "
    f"{after.time_us:.1f} us, against {before.time_us:.1f} us at first, and gives the same bits.",
    f"The vector pipe is now busy for {after.pipe_load['V']:.0%} of the time, against "
    f"{before.pipe_load['V']:.0%}.",
    sep="\n",
)
