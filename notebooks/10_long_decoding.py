# %% [markdown]
# # Which format can a delta-rule state have over 32,000 decoded tokens?
#
# **Question.** A server keeps one state matrix for each head of each sequence, and rewrites it
# after every token. A smaller format would save memory and bandwidth, but the state is then rounded
# 32,000 times. Which formats survive that?

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gdr_jax
from npu_model import Rounding
from npu_model.compare import nrmse

plt.rcParams.update({"figure.dpi": 80, "figure.constrained_layout.use": True})

# %% [markdown]
# ## Heads that really remember
#
# A head forgets in two ways. Each token multiplies the state by the decay exp(g), and each write
# erases about beta / Dk of what was there. With beta near 0.5 and Dk = 128, a head forgets within
# some 256 tokens however slow its decay is, and rounding errors are forgotten just as quickly.
#
# So these heads have both a slow decay and a small mean beta, chosen for a memory of 100, 1,000 or
# 10,000 tokens. A *steady* head writes a little at every token. A *selective* head writes with
# beta = 1 at a few tokens, and only decays in between. The heads are small (Dk = 32, Dv = 8), to
# keep the run short. The inputs are random, and do not come from a trained model.

# %%
TOKENS, DK, DV, LAST = 32_000, 32, 8, 4000
heads = pd.MultiIndex.from_product(
    [["steady", "selective"], [100, 1000, 10_000]], names=["head", "memory"]
)
kinds, memories = (heads.get_level_values(name).to_numpy() for name in heads.names)
problem, rng = gdr_jax.Problem((TOKENS,), len(heads), len(heads), DK, DV), np.random.default_rng(0)
inputs = gdr_jax.random_inputs(problem, key_correlation=0, state_size=0)

# Half of the forgetting comes from the decay, and half from being overwritten.
rate, shape = 0.5 / memories, inputs["g"].shape
inputs["g"] = np.float32(-rate * rng.uniform(0, 2, shape))
steady, selective = DK * rate * rng.uniform(0, 2, shape), rng.random(shape) < DK * rate
inputs["beta"] = np.float16(np.where(kinds == "steady", steady, selective))
truth, _ = gdr_jax.KERNEL.definition(**inputs)

# %% [markdown]
# To check the memories, start from a random state and write only zeros. The output is then what
# is left of that state. A head's memory is the number of tokens after which 1/e of it remains.


# %%
def decode(inputs, state_type):
    """The plain recurrence in fp32, with the state rounded after each token."""
    variant = gdr_jax.Variant(state_type=state_type, state_every="token")
    return np.float64(gdr_jax.reference(**inputs, variant=variant)[0])


start = np.float16(rng.normal(0, 100, inputs["initial_state"].shape))
echo = decode(inputs | {"initial_state": start, "value": 0 * inputs["value"]}, "float32")
left = np.sqrt(np.mean(echo**2, axis=-1)) / (100 * inputs["scale"])
# A single query is a noisy probe, so count the tokens at which more than 1/e is left.
remembered = pd.Series((left > 1 / np.e).sum(axis=0), heads)
print(remembered.unstack().to_string())
assert (remembered > 0.8 * memories).all()

# %% [markdown]
# ## Decode with each format
#
# Only the stored state has the format: each step is computed in fp32. The error is that of the
# output against float64, as rms error over rms value (nrmse). The output itself is fp16, which
# alone costs 2e-4. Stochastic rounding goes up or down at random, so that it is right on average.
# The int8 state has a scale for each of its columns.

# %%
key = jax.random.key(0)
formats = {
    "fp32": "float32",
    "fp16": "float16",
    "fp16, stochastic": Rounding("float16", mode="stochastic", key=key),
    "bf16": "bfloat16",
    "int8": Rounding("int8", block="row", axis=-2),
    "HiF8": "hifloat8",
}
outputs = {name: decode(inputs, state_type) for name, state_type in formats.items()}

# %% [markdown]
# A server could also keep the latest tokens aside, and fold them into the stored state 64 at a
# time. That is the chunked kernel, with its state rounded after each chunk.

# %%
chunked = gdr_jax.Variant(state_type="bfloat16", split=False)
outputs["bf16, every 64 tokens"] = np.float64(gdr_jax.reference(**inputs, variant=chunked)[0])


def errors_in(span):
    return pd.DataFrame(
        {
            name: [nrmse(out[span, head], truth[span, head]) for head in range(len(heads))]
            for name, out in outputs.items()
        },
        heads,
    )


errors = errors_in(slice(-LAST, None))
print(f"nrmse over the last {LAST:,} tokens", errors.T.to_string(float_format="%.1e"), sep="\n")

# %%
edges = np.geomspace(32, TOKENS, 13).astype(int)
growth = pd.concat({end: errors_in(slice(end * 3 // 4, end)) for end in edges}, names=["token"])
growth = growth.where(growth > 0)  # A selective head is empty until its first write.
fig, axes = plt.subplots(2, 3, figsize=(11, 5.6), sharex=True, sharey=True)
for ax, (kind, memory) in zip(axes.flat, heads, strict=True):
    lines = ax.loglog(edges, growth.xs((kind, memory), level=heads.names), ".-")
    ax.set_title(f"{kind}, memory of {memory:,}")
    ax.grid(alpha=0.3)
fig.supxlabel("tokens decoded")
fig.supylabel("nrmse of the output")
fig.legend(lines, outputs, loc="outside right center")
plt.show()

# %% [markdown]
# ## Why a selective head suffers more
#
# Between two writes, a selective head only multiplies its state by a number just below 1. If that
# changes a value by less than half the gap to its neighbour in the format, rounding to nearest
# gives the old value back, and the decay is lost. The output then comes out too large. The table
# gives its rms over that of the true output, for the heads with the longest memory. Stochastic
# rounding keeps the decay on average. So does int8, because the decay goes into its fp32 scales.

# %%
longest = memories == memories.max()
sizes = pd.DataFrame(
    {name: out[-LAST:, longest].std(axis=(0, 2)) for name, out in outputs.items()}, kinds[longest]
).div(truth[-LAST:, longest].std(axis=(0, 2)), axis=0)
print(sizes.T.to_string(float_format="%.2f"))

# %% [markdown]
# ## Conclusion
#
# The limit of 1% below is a choice made for this notebook. How much error a model tolerates has to
# be measured on that model, as [notebook 08](08_training.ipynb) does.

# %%
LIMIT = 0.01
worst = errors.groupby("memory").max()
print(f"After {TOKENS:,} tokens, these formats keep both kinds of head within {LIMIT:.0%}:")
for memory, row in worst.iterrows():
    print(f"  for a memory of {memory:,} tokens: {'; '.join(row.index[row < LIMIT])}")
slow, eight_bits = errors.xs(memories.max(), level="memory"), ["int8", "HiF8"]
print(
    f"With the longest memory, fp16 is off by {slow['fp16']['steady']:.1%} in a steady head and by "
    f"{slow['fp16']['selective']:.0%} in a selective one,",
    f"whose output is {sizes['fp16']['selective']:.2f} times as large as it should be. Stochastic "
    f"rounding brings that head's error to {slow['fp16, stochastic']['selective']:.1%}.",
    f"bf16 is off by up to {slow['bf16'].max():.0%} there, or by "
    f"{slow['bf16, every 64 tokens'].max():.1%} if it is rounded only every 64 tokens.",
    f"Even with the shortest memory, the better 8-bit format is off by up to "
    f"{worst[eight_bits].iloc[0].min():.1%}.",
    sep="\n",
)
