# %% [markdown]
# # Where the delta rule's error comes from
#
# **Question.** The cube takes only fp16 operands. The kernel splits each left operand into a high
# part and a residual, and rounds each right operand once. Which roundings make the error, what does
# the split buy, and how does the error move with the data?

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gdr_jax
from npu_model import change_sites, error_budget, estimate, plot_budget, plot_sweep, sweep
from npu_model.compare import nrmse

plt.rcParams.update({"figure.dpi": 80, "figure.constrained_layout.use": True})
kernel = gdr_jax.KERNEL
problem = gdr_jax.Problem(lengths=(1024,), key_heads=1, value_heads=1, key_dim=128, value_dim=128)


def make(decay=0.01, key_correlation=0.5):
    return gdr_jax.random_inputs(problem, decay=decay, key_correlation=key_correlation)


# %% [markdown]
# ## The budget
#
# `error_budget` predicts how much of the error each *site* (a named rounding) causes. The error is
# the nrmse: the rms error divided by the rms of the true values. A site such as
# `Vn` is a cast of that operand, and `T.lo` is the cast of a residual. The fp32 operations are
# sites too, but this budget leaves them out: the measurement below shows whether they matter.

# %%
inputs = make()
budget = error_budget(kernel, inputs, casts_only=True, cotangents=1)
plot_budget(budget)
plt.show()

# %% [markdown]
# ## Test the prediction, and the split
#
# Leave the four right operands unrounded, and measure the error that remains. Dropping the
# residuals instead shows what the split buys.

# %%
top, right = next(iter(budget.shares)), ["Kg", "Vb", "S", "Vn"]
truth, _ = kernel.definition(**inputs)
forms = {
    "as it is": {},
    "right operands in fp32": {"arithmetic": change_sites(dict.fromkeys(right, "float32"))},
    "no residuals": {"variant": gdr_jax.Variant(split=False)},
}
outputs = {name: gdr_jax.reference(**inputs, **form)[0] for name, form in forms.items()}
measured = {name: nrmse(out, truth) for name, out in outputs.items()}
predicted = [budget.nrmse, budget.without(*right)]

fig, (left, ax) = plt.subplots(1, 2, figsize=(10, 3.3))
left.barh(list(measured), list(measured.values()), label="measured")
left.plot(predicted, range(2), "kD", label="predicted")
left.set(xlabel="nrmse against float64", title="Changing the kernel")
left.ticklabel_format(axis="x", scilimits=(0, 0))
left.invert_yaxis()
left.legend(loc="center right")

sizes = 2.0 ** np.arange(-16, 9)
x = np.float32(sizes[:, None] * np.random.default_rng(0).uniform(1, 2, 4096))
hi, lo = map(np.float64, gdr_jax.stages.hi_lo_split(x))
bits = {
    label: np.array([-np.log2(nrmse(*pair)) for pair in zip(kept, x, strict=True)])
    for label, kept in {"hi + residual": hi + lo, "hi alone": hi}.items()
}
for label, kept in bits.items():
    ax.semilogx(sizes, kept, ".-", label=label)
ax.set(xlabel="size of the value", ylabel="-log2(nrmse)", title="A small residual is subnormal")
ax.legend()
plt.show()

# %% [markdown]
# ## Length, decay and key correlation
#
# The rule is causal, so the first tokens of one long run are a shorter run. `decay` is the mean of
# -g, and the correlation is the mean cosine between keys.

# %%
rows = []
for decay in (0, 0.01, 1):
    long = make(decay)
    out, exact = np.asarray(gdr_jax.reference(**long)[0]), kernel.definition(**long)[0]
    rows += [
        {"tokens": n, "decay": decay, "nrmse": nrmse(out[:n], exact[:n])}
        for n in (64, 128, 256, 512, 1024)
    ]
by_length = pd.DataFrame(rows)
by_decay = sweep(kernel, make, {"decay": [1e-4, 1e-3, 0.01, 0.1, 1, 10]})
by_keys = sweep(kernel, make, {"key_correlation": [0, 0.3, 0.6, 0.9, 0.99]})

fig, axes = plt.subplots(1, 3, figsize=(11, 3.2))
plot_sweep(by_length, "tokens", by="decay", ax=axes[0])
plot_sweep(by_decay, "decay", ax=axes[1])
plot_sweep(by_keys, "key_correlation", ax=axes[2])
plt.show()

# %% [markdown]
# ## What would a fix cost?
#
# The kernel's first revision kept everything in fp32 on the vector unit, so it has none of these
# casts but the last. Its time is an upper bound on the price of removing them.

# %%
time_us = {
    name: estimate(gdr_jax.build_program(problem, chip="310P3", revision=name)).time_us
    for name in ("repaired", "vector-only")
}

# %% [markdown]
# ## Conclusion

# %%
error, gain = measured["as it is"], bits["hi + residual"] - bits["hi alone"]
growth = by_length.groupby("decay").nrmse.agg(lambda x: x.iloc[-1] / x.iloc[0])
decays = pd.DataFrame(by_decay).set_index("decay").nrmse
keys = pd.DataFrame(by_keys).set_index("key_correlation").nrmse
print(
    f"The casts predict an nrmse of {budget.nrmse:.2e}, and {error:.2e} is measured.",
    f"The right operands cause {sum(budget.shares[site] for site in right):.0%} of the "
    "squared error,",
    f"and the output's own cast {budget.shares['out']:.0%}.",
    f"The largest single site is {top}, with {budget.shares[top]:.0%}.",
    f"Without residuals the error is {measured['no residuals'] / error:.1f} times as large. The "
    f"residual adds {gain[sizes == 1][0]:.0f} bits to values near 1, and "
    f"{gain[sizes == 2**-10][0]:.0f} near 0.001.",
    f"From 64 to 1,024 tokens the error changes by a factor of {growth.min():.2f} to "
    f"{growth.max():.2f}. It varies {decays.max() / decays.min():.1f}-fold with decay",
    f"and {keys.max() / keys.min():.1f}-fold with key correlation, and is worst at a correlation "
    f"of {keys.idxmax()}.",
    f"Unrounded right operands leave {measured['right operands in fp32'] / error:.0%} of the "
    f"error, where the budget predicts {budget.without(*right) / budget.nrmse:.0%}.",
    f"The fp32 revision takes {time_us['vector-only'] / time_us['repaired']:.1f} times the "
    "modelled time.",
    sep="\n",
)
