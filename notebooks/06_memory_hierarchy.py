# %% [markdown]
# # The memory hierarchy: two revisions, a tail and a bug
#
# **Question.** The delta rule's first revision worked row by row in the unified buffer (UB). The
# second sends its products through GM, L1 and L0 to the cube, and reuses UB so tightly that it once
# overwrote its own data. What did the move buy, what does a partial chunk cost, and can that bug be
# found without running anything?
#
# GM is the chip's main memory, and L1 and L0 are the buffers in front of the cube (the matrix
# unit). Times are [modelled](../docs/kernels/hardware-model.md), and for this kernel they are
# [not calibrated](../docs/kernels/calibration.md): trust the counts and the order of the stages
# more than the microseconds.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython.display import display

import gdr_jax
from npu_model import check, estimate, execute, plot_timeline

plt.rcParams.update({"figure.dpi": 80, "figure.constrained_layout.use": True})


def program(tokens, heads=1, dim=128, **options):
    problem = gdr_jax.Problem((tokens,), heads, heads, key_dim=dim, value_dim=dim)
    return gdr_jax.build_program(problem, chip="310P3", **options)


# %% [markdown]
# ## The two revisions, for one chunk
#
# A lone chunk also loads and stores the state, which the first revision did one scalar at a time.

# %%
timings = {name: estimate(program(64, revision=name)) for name in ("vector-only", "batched")}
stage_us = pd.DataFrame({name: timing.stage_us for name, timing in timings.items()})
copied = pd.DataFrame({name: timing.bytes_per_path for name, timing in timings.items()}).fillna(0)

fig, axes = plt.subplots(1, 2, figsize=(10, 4))
stage_us.plot.barh(
    ax=axes[0], logx=True, xlabel="modelled time (us)", title="Critical path by stage"
)
(copied / 1024).plot.barh(ax=axes[1], xlabel="KiB", title="Bytes copied by path")
for ax in axes:
    ax.invert_yaxis()
plt.show()

# %% [markdown]
# On a timeline, the upper panel shows when each pipe is busy and the lower one what each UB buffer
# holds. Colours are stages. Mind the two time scales: a picture ends after 50,000 calls, so
# it shows only the start of the first revision.

# %%
for timing in timings.values():
    figure = plot_timeline(timing)
    figure.set(size_inches=(13, 9.5), dpi=68)
    display(figure)

# %% [markdown]
# ## The cost of a tail
#
# Only a full chunk of 64 tokens takes the cube. What is left over falls back on the row-by-row
# code.

# %%
lengths = [64, 65, 72, 96, 127, 128]
tail_us = pd.Series({tokens: estimate(program(tokens)).time_us for tokens in lengths})
fig, ax = plt.subplots(figsize=(6, 3.2))
ax.plot(tail_us.loc[:127], "o-", label="one chunk and a tail")
ax.axhline(tail_us[128], color="C1", linestyle="--", label="padded to two chunks")
ax.set(xlabel="tokens", ylabel="modelled time (us)", ylim=0, title="One head")
ax.legend()
plt.show()

# %% [markdown]
# ## The Cast bug
#
# A chunk's beta, for all heads, was widened from fp16 to fp32 onto itself. The early results land
# on values that have not been read yet. The checker sees that from the addresses alone.

# %%
HEADS, DIM = 16, 64
forms = {"cast in place": ["cast_in_place"], "repaired": []}
programs = {name: program(64, HEADS, DIM, bugs=bugs) for name, bugs in forms.items()}
errors = {name: [x for x in check(p) if x.severity == "error"] for name, p in programs.items()}
print(*errors["cast in place"], sep="\n")

# %% [markdown]
# The values lie token by token, so the damage hits the late tokens of every head. How many are
# spared depends on how far a chip reads ahead of its writes. The picture has the reference's
# assumption of five repeats of 64 values; the executor finishes each repeat before it starts the
# next.

# %%
inputs = gdr_jax.random_inputs(gdr_jax.Problem((64,), HEADS, HEADS, DIM, DIM))
beta = gdr_jax.KERNEL.run_stages(**inputs, names=["beta"], fault="cast_in_place")["beta"][0]
spoiled = np.asarray(beta) != inputs["beta"].T
assert spoiled.any()
fig, ax = plt.subplots(figsize=(7, 2.6))
ax.imshow(spoiled, cmap="Reds", vmax=1.3)
ax.set(xlabel="token", ylabel="head", title="Wrong values of beta (red)")
plt.show()

truth, _ = gdr_jax.KERNEL.definition(**inputs)
executed = {name: np.asarray(execute(p, inputs)["out"]) for name, p in programs.items()}
wrong = {name: np.mean(~np.isclose(out, truth, atol=1e-3)) for name, out in executed.items()}

# %% [markdown]
# ## Conclusion

# %%
old, new = timings.values()
saved = stage_us["vector-only"] - stage_us["batched"]
dearer = tail_us.index[tail_us > tail_us[128]] - 64
further = [estimate(program(128, revision=x)).time_us - timings[x].time_us for x in timings]
print(
    f"The second revision runs a lone chunk at {old.time_us / new.time_us:.1f} times the speed of "
    f"the first, saving most in {saved.idxmax()},",
    f"and a further chunk at {further[0] / further[1]:.1f} times.",
    f"It makes {new.program.counts().total():,} calls against {old.program.counts().total():,}, "
    f"and copies {copied['batched'].sum() / copied['vector-only'].sum():.0f} times the bytes.",
    f"A tail of 63 tokens costs {(tail_us[127] - tail_us[64]) / (tail_us[128] - tail_us[64]):.1f} "
    f"full chunks. Of the tails tried, padding is quicker from {dearer.min()} tokens on.",
    f"With the Cast bug the checker reports an error of the kind {errors['cast in place'][0].kind}."
    f" After the repair it reports {len(errors['repaired'])} errors.",
    f"Executed, the bug leaves {wrong['cast in place']:.0%} of the output off by over 0.001, and "
    f"the repair {wrong['repaired']:.0%}.",
    sep="\n",
)
