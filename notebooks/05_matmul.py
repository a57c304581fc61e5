# %% [markdown]
# # Matmul: K splits, HF32 and the fused cast
#
# **Question.** A product with few tiles and a long K leaves most cores idle, unless K is split
# among them. What does a split do to the error, to the time, and to getting the same row whatever
# the batch? What does HF32 trade? And should LeakyReLU see the sum before or after its cast?
#
# Errors are given as *nrmse*: the rms error divided by the rms of the true values. Times come from
# a model, whose [errors are measured](../docs/kernels/calibration.md).

# %%
import dataclasses
import functools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython.display import display

import streamk_jax
from npu_model import error_budget, get_chip, plot_sweep, sweep
from npu_model.compare import nrmse

plt.rcParams.update({"figure.dpi": 80, "figure.constrained_layout.use": True})
kernel, chip, K = streamk_jax.KERNEL, get_chip("950PR"), 8192

# %% [markdown]
# ## K splits against error and time
#
# The result is one tile, so each slice of K has a core to itself. It is stored in fp32, or the cast
# would hide the sum's error.

# %%
problem = streamk_jax.Problem(128, 128, K, "float16", out_dtype="float32")
tile = streamk_jax.Tiling(chip.cube_cores, 128, 128, 64, K, 256, scheduler="fixed_split_k")
tilings = {
    n: dataclasses.replace(tile, single_core_k=K // n, cores=min(n, chip.cube_cores))
    for n in (1, 4, 16, 32)
}
splits = pd.DataFrame(
    sweep(kernel, streamk_jax.random_inputs(problem), {"tiling": tilings}, chip=chip)
)
splits = splits.rename(columns={"tiling": "slices of K"})

fig, axes = plt.subplots(1, 2, figsize=(9, 3.2))
plot_sweep(splits, "slices of K", ax=axes[0]).set_title("Error")
plot_sweep(splits, "slices of K", y="time_us", ax=axes[1]).set_title(f"Time on the {chip.name}")
for ax in axes:
    ax.set_xticks(list(tilings), list(tilings))
plt.show()

# %% [markdown]
# ## Batch invariance
#
# The default tiling picks its split from the number of tiles, so a row's sum has another order when
# other rows join it. Here the same 16 rows lead batches of growing size. A split that is fixed
# whatever the batch keeps their bits.

# %%
inputs = streamk_jax.random_inputs(streamk_jax.Problem(1024, 256, K, "float16"))
rows, alone = [], {}
for m in (16, 256, 1024):
    for name, tiling in {"default": None, "always 4 slices": tilings[4]}.items():
        c = np.asarray(streamk_jax.matmul(inputs["a"][:m], inputs["b"], tiling=tiling))[:16]
        changed = 100 * np.mean(c != alone.setdefault(name, c))
        rows.append({"rows in the batch": m, "tiling": name, "changed": changed})
batches = pd.DataFrame(rows)
ax = plot_sweep(batches, "rows in the batch", y="changed", by="tiling")
ax.set(ylabel="fp16 values that change (%)", title="The first 16 rows, against running them alone")
plt.show()

# %% [markdown]
# ## HF32
#
# HF32 rounds fp32 operands to a short mantissa so that the cube runs faster. The second plot gives
# both operands other widths, which no chip has.

# %%
square = streamk_jax.Problem(1024, 512, 512, "float32")
modes = pd.DataFrame(
    sweep(kernel, streamk_jax.random_inputs(square), {"hf32": [False, True]}, chip=chip)
)
small = streamk_jax.random_inputs(streamk_jax.Problem(64, 64, 1024, "float32", hf32=True))
formats = {bits: (8, bits) for bits in (7, 10, 23)}
widths = sweep(kernel, small, {"site.[ab]": formats})
display(error_budget(kernel, small))

fig, axes = plt.subplots(1, 2, figsize=(9, 3.2))
axes[0].bar(["fp32", "HF32"], modes.time_us)
axes[0].bar_label(axes[0].containers[0], [f"nrmse {error:.1e}" for error in modes.nrmse])
axes[0].set(ylabel="modelled time (us)", title="1024 x 512 x 512")
axes[0].margins(y=0.15)
plot_sweep(widths, "site.[ab]", ax=axes[1]).set(xlabel="mantissa bits", title="Other widths")
plt.show()

# %% [markdown]
# ## Cast before or after LeakyReLU
#
# Casting first rounds a negative result three times: the sum, the slope, and their product. The
# overall error hides that, since negative results are small. Below about 6e-5 they are also fp16
# subnormals, whichever the order.

# %%
operands, rows = streamk_jax.random_inputs(streamk_jax.Problem(256, 128, 256, "float16")), []
for slope in (0.001, 0.01, 0.1, 0.3):
    truth = streamk_jax.FUSED_KERNEL.definition(**operands, negative_slope=slope)
    fused = functools.partial(streamk_jax.matmul_leaky_relu, **operands, negative_slope=slope)
    for order, first in {"cast first": True, "cast last": False}.items():
        y = np.asarray(fused(cast_first=first))
        errors = {"all": nrmse(y, truth), "negative": nrmse(y[truth < 0], truth[truth < 0])}
        rows.append({"slope": slope, "order": order} | errors)
casts = pd.DataFrame(rows)

fig, axes = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True)
for ax, part in zip(axes, ("all", "negative"), strict=True):
    plot_sweep(casts, "slope", y=part, by="order", ax=ax)
    ax.set(ylabel="nrmse against float64", title=f"{part.capitalize()} results")
plt.show()

# %% [markdown]
# ## Conclusion

# %%
whole, fastest = splits.iloc[0], splits.loc[splits.time_us.idxmin()]
changed = batches.groupby("tiling").changed.max()
by_order = casts.pivot(index="slope", columns="order")
worse = {x: by_order[x]["cast first"] / by_order[x]["cast last"] for x in ("all", "negative")}
print(
    f"The fastest split has {fastest['slices of K']} slices: {whole.time_us / fastest.time_us:.1f} "
    f"times the speed of none, with {fastest.nrmse / whole.nrmse:.2f} times its error.",
    f"The batch changes up to {changed['default']:.2f}% of a row's values under the default "
    f"tiling, and {changed['always 4 slices']:.2f}% under a fixed split.",
    f"HF32 runs at {modes.time_us[0] / modes.time_us[1]:.1f} times the speed of fp32, with "
    f"{modes.nrmse[1] / modes.nrmse[0]:,.0f} times its error.",
    f"Casting first multiplies the error of negative results by up to {worse['negative'].max():.1f}"
    f", and the overall error by up to {worse['all'].max():.2f}.",
    sep="\n",
)
