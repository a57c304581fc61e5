# %% [markdown]
# # Softmax: the order of the sum, and the choice of template
#
# **Question.** Over a long axis the 950's softmax adds its exponentials in folded bins of 128 and
# merges the bins as a tree. Is that more accurate than simpler sums as the length R grows, does the
# output notice, and for which shapes is each template fastest?

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

import softmax_jax
from npu_model import EXACT, error_budget, estimate, intermediates, plot_budget, plot_sweep
from npu_model.compare import nrmse

plt.rcParams.update({"figure.dpi": 80, "figure.constrained_layout.use": True})
kernel, rng = softmax_jax.KERNEL, np.random.default_rng(0)

# %% [markdown]
# ## Four sums
#
# All add the same fp32 exponentials, except the online sum: it saves a pass over x by rescaling its
# total whenever the running maximum grows. The error is the *nrmse*: the rms error divided by the
# rms of the true values.

# %%
rows = []
for r in (256, 4096, 65536):
    x = rng.normal(0, 2, (1, r, 32)).astype(np.float32)
    inputs = {"x": x, "axis": 1}
    tree = intermediates(
        kernel, inputs | {"template": "ara_recompute"}, names=["exponentials", "sum"]
    )
    online = intermediates(kernel, inputs | {"template": "ara_online"}, names=["sum"])
    terms = np.asarray(tree["exponentials"])
    sums = {
        "serial": np.cumsum(terms, axis=1, dtype=np.float32)[:, -1],
        "online": online["sum"],
        "pairwise": jax.jit(lambda terms: EXACT.tree_sum(terms, axis=1))(terms),
        "bin-fold tree": tree["sum"],
    }
    truth = np.exp(np.float64(x) - x.max(axis=1, keepdims=True)).sum(axis=1)
    rows += [{"R": r, "sum": name, "nrmse": nrmse(total, truth)} for name, total in sums.items()]
errors = pd.DataFrame(rows)
plot_sweep(errors, "R", by="sum").set_title("Error of the denominator")
plt.show()

# %% [markdown]
# ## Does the output notice?
#
# The budget counts every fp32 operation, so it shows the sum beside Exp, the division and the cast.

# %%
x = rng.normal(0, 2, (1, 16384, 32))
budgets = {
    dtype: error_budget(kernel, {"x": x.astype(dtype), "axis": 1})
    for dtype in ("float32", "float16")
}
fig, axes = plt.subplots(1, 2, figsize=(11, 3))
for ax, (dtype, budget) in zip(axes, budgets.items(), strict=True):
    plot_budget(budget, ax=ax).set_title(f"{dtype}: nrmse {budget.nrmse:.1e}")
plt.show()

# %% [markdown]
# ## Where each template wins
#
# A *template* is one of the vendor's six ways to lay out the work. Every problem holds 2^22 fp16
# values as [A1, R, A0]. The AR templates need a contiguous axis (A0 = 1). FullLoad keeps all of R
# in UB; Recompute reads x three times and Online twice. The table holds modelled microseconds. The
# map names the fastest, and how many times as long the vendor's own choice takes.
#
# **How far these times can be trusted.** They come from a model, and softmax is the kind of kernel
# that it predicts worst. On published softmax timings that it was not fitted to, its typical error
# is about half of the measured time, and one in ten is off by more than the whole of it. That is
# worse than a simple estimate from memory bandwidth.
# [Calibration](../docs/kernels/calibration.md) has the figures. So read each time as good to about
# a factor of two. A template that is several times slower here makes far more calls or copies, and
# is likely to lose on a chip too. A gap of less than a factor of two does not settle which is
# faster.

# %%
templates = ["ar_small_r", "ar_full_load", "ar_recompute"]
templates += ["ara_full_load", "ara_recompute", "ara_online"]
lengths, widths, rows = [8, 64, 512, 32768], [1, 16, 128], []
for r in lengths:
    for a0 in widths:
        shape = (2**22 // r // a0, r) + (a0,) * (a0 > 1)
        problem = softmax_jax.Problem(shape, 1, "float16")
        vendors = softmax_jax.default_tiling(problem).template
        for template in templates:
            try:
                tiling = softmax_jax.default_tiling(problem, template=template)
            except ValueError:  # the template cannot hold this shape
                continue
            timing = estimate(softmax_jax.build_program(problem, chip="950PR", tiling=tiling))
            place = {"R": r, "A0": a0, "template": template, "vendors": template == vendors}
            rows.append(place | {"time_us": timing.time_us})
times = pd.DataFrame(rows)
best = times.loc[times.groupby(["A0", "R"]).time_us.idxmin()].set_index(["A0", "R"])
best["slowdown"] = times[times.vendors].set_index(["A0", "R"]).time_us / best.time_us
by_shape = times.pivot(index=["A0", "R"], columns="template", values="time_us")
print(by_shape.to_string(float_format="{:.1f}".format, na_rep="-"))

# %%
colours = ListedColormap(plt.get_cmap("Set3").colors[: len(templates)])
fig, ax = plt.subplots(figsize=(8.5, 3))
winners = best.template.map(templates.index).unstack()
ax.imshow(winners, cmap=colours, vmin=-0.5, vmax=len(templates) - 0.5, aspect="auto")
for (a0, r), row in best.iterrows():
    note = f"{row.time_us:.0f} us\nvendor's: {row.slowdown:.2f}x"
    ax.text(lengths.index(r), widths.index(a0), note, ha="center", va="center", fontsize=9)
ax.set_xticks(range(len(lengths)), lengths)
ax.set_yticks(range(len(widths)), widths)
ax.set(xlabel="R", ylabel="A0", title="The fastest template on the 950PR, as modelled")
patches = [Patch(color=colours(n), label=name) for n, name in enumerate(templates)]
fig.legend(handles=patches, loc="outside right center")
plt.show()

# %% [markdown]
# ## Conclusion

# %%
table = errors.pivot(index="R", columns="sum", values="nrmse")
short, long = table.index[[0, -1]]
for name in table.loc[long].sort_values().index:
    first, last = table.loc[[short, long], name]
    print(f"The {name} sum's nrmse is {first:.1e} at R = {short:,} and {last:.1e} at R = {long:,}.")
for dtype, budget in budgets.items():
    share = budget.shares["bin_sums.add"] + budget.shares["sum.add"]
    print(f"In these 32 rows, the sum causes {share:.1%} of a {dtype} output's squared error.")
wins = ", ".join(f"{name} for {n}" for name, n in best.template.value_counts().items())
margins = by_shape.apply(lambda row: row.nsmallest(2).max() / row.min(), axis=1)
print(f"Of the {len(best)} shapes, the fastest modelled template is {wins}.")
print(
    f"Only for {(margins > 2).sum()} of them is it ahead of the next by more than a factor of two."
)
print(
    f"The vendor's choice is within 5% of the fastest for {(best.slowdown < 1.05).sum()} of "
    f"{len(best)} shapes, and takes {best.slowdown.max():.1f} times as long at worst."
)
