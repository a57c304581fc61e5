# %% [markdown]
# # The delta rule's three algorithm choices
#
# **Question.** A chunk needs the running sum G of its log decays, the decay exp(G_i - G_j) between
# each pair of tokens, and the inverse of a triangular matrix. Each has a tempting other form. Which
# of those are safe? Errors are given as *nrmse*: the rms error divided by the rms of the true
# values.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from gdr_jax import stages
from npu_model import EXACT, plot_sweep
from npu_model.compare import nrmse

plt.rcParams.update({"figure.dpi": 80, "figure.constrained_layout.use": True})
rng, CHUNK = np.random.default_rng(0), 64

# %% [markdown]
# ## Hillis-Steele against a serial sum
#
# The scan adds whole vectors in 6 rounds, where the serial sum takes 63 steps. Fewer roundings
# reach each G. But the kernel uses *differences* of G: serial neighbours share all roundings but
# one, which then cancel, while the scan builds each G on its own.

# %%
g = -rng.uniform(0, 2, (2000, CHUNK)).astype(np.float32)
true_sums, rows = np.cumsum(np.float64(g), axis=1), []
for method in ("hillis_steele", "serial"):
    error = np.float64(stages.prefix_sum(g, method=method)) - true_sums
    of_sum, of_step = (np.sqrt(np.mean(x**2, axis=0)) for x in (error[:, 1:], np.diff(error)))
    rows += [
        {"method": method, "token": i + 1, "G": of_sum[i], "step": of_step[i]}
        for i in range(CHUNK - 1)
    ]
scans = pd.DataFrame(rows)

fig, axes = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True)
for ax, (column, title) in zip(axes, {"G": "G[i]", "step": "G[i] - G[i - 1]"}.items(), strict=True):
    for method, part in scans.groupby("method"):
        ax.plot(part.token, part[column], label=method)
    ax.set(xlabel="token i", ylabel="rms error", title=f"{title}, with g about -1")
    ax.legend()
plt.show()

# %% [markdown]
# ## Why exp(G_i) exp(-G_j) overflows
#
# The product needs 128 exponentials in place of 4096. But -G_j is positive, and fp32 ends at
# exp(88.7); fp16, which the cube would need, ends at exp(11.1). The difference is never positive
# below the diagonal, so it can only fade to 0.

# %%
lower, rows = np.tri(CHUNK, dtype=bool), []
for total in (1, 2, 5, 10, 12, 20, 40, 80, 87, 90, 120, 200, 400):
    sums = np.linspace(0, -total, CHUNK, dtype=np.float32)
    up, down = EXACT.exponential(-sums)[None], EXACT.exponential(sums)[:, None]
    forms = {
        "exp(G_i - G_j)": stages.decay_matrix(sums),
        "two fp32 factors": EXACT.mul(down, up),
        "two fp16 factors": EXACT.mul(*(EXACT.round_to(x, "float16") for x in (down, up))),
    }
    truth = np.exp((np.float64(sums)[:, None] - sums)[lower])
    for form, decay in forms.items():
        values = np.asarray(decay)[lower]
        lost = np.mean(~np.isfinite(values))
        rows.append({"-G[63]": total, "form": form, "nrmse": nrmse(values, truth), "lost": lost})
decays = pd.DataFrame(rows)

fig, axes = plt.subplots(1, 2, figsize=(9, 3.2))
plot_sweep(decays, "-G[63]", by="form", ax=axes[0]).set_title("Error while finite")
for form, part in decays.groupby("form", sort=False):
    axes[1].semilogx(part["-G[63]"], 100 * part.lost, ".-", label=form)
axes[1].set(xlabel="-G[63]", ylabel="entries that are inf or NaN (%)", title="Overflow")
axes[1].legend()
plt.show()

# %% [markdown]
# ## The inverse: blocks, substitution and repeated squaring
#
# T = (I - A)^-1, where A holds -beta k_i . k_j below its diagonal. A is nilpotent, so
# T = (I + A)(I + A^2)(I + A^4)...(I + A^32) exactly, which is all matrix products. With correlated
# keys, though, those powers are huge, and must cancel to leave a T of size 1.


# %%
def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def by_squaring(a):
    t, largest = EXACT.add(np.eye(CHUNK), a), 0
    for _ in range(5):
        a = EXACT.matmul_add(0, a, a, operands="float32")
        t, largest = EXACT.matmul_add(t, t, a, operands="float32"), max(largest, abs(a).max())
    return t, float(largest)


rows, powers = [], {}
for correlation in (0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9):
    shared, own = (unit(rng.standard_normal((8, n, 128))) for n in (1, CHUNK))
    keys = unit(correlation**0.5 * shared + (1 - correlation) ** 0.5 * own)
    a = np.float32(np.tril(-0.9 * keys @ keys.mT, -1))
    squared, powers[correlation] = by_squaring(a)
    forms = {
        "substitution, fp32": stages.row_inverse(a),
        "blocked, hi + residual": stages.block_inverse(a),
        "blocked, plain fp16": stages.block_inverse(a, split=False),
        "repeated squaring, fp32": squared,
    }
    truth = np.linalg.inv(np.eye(CHUNK) - a)
    rows += [
        {"key correlation": correlation, "inverse": form, "nrmse": nrmse(t, truth)}
        for form, t in forms.items()
    ]
inverses = pd.DataFrame(rows)

fig, axes = plt.subplots(1, 2, figsize=(9, 3.4))
plot_sweep(inverses, "key correlation", by="inverse", ax=axes[0]).set_title("Error of T")
axes[1].semilogy(list(powers), list(powers.values()), "o-")
axes[1].set(xlabel="key correlation", ylabel="largest entry", title="The powers of A")
plt.show()

# %% [markdown]
# ## Conclusion

# %%
rms = scans.groupby("method")[["G", "step"]].agg(lambda x: np.sqrt(np.mean(x**2)))
ratio = rms.loc["hillis_steele"] / rms.loc["serial"]
print(
    f"Against a serial sum, the scan has {ratio['G']:.2f} times the error in G and "
    f"{ratio['step']:.2f} times in neighbours' differences."
)
for form, part in decays.groupby("form", sort=False):
    broken = part[part.lost > 0]["-G[63]"]
    verdict = f"overflows once -G reaches {broken.min()}" if len(broken) else "never overflows"
    print(f"The decay as {form} {verdict}.")
for form, part in inverses.groupby("inverse", sort=False):
    print(
        f"The inverse ({form}) has an nrmse of {part.nrmse.iloc[0]:.0e} with random keys, and "
        f"{part.nrmse.max():.0e} at worst."
    )
