# %% [markdown]
# # A pretrained model on the 310P and on A2, and in 8-bit and 4-bit formats
#
# **Question.** What does each chip's arithmetic do to a real language model's logits and
# perplexity? What does each low-precision format do? And which layers cause the error?
#
# The model is [distilgpt2](https://huggingface.co/distilbert/distilgpt2), which has 6 blocks and
# 82 million parameters. The first cell downloads it (350 MB). If it cannot, the notebook stops
# there and says why. No NPU is used: `emulate` follows
# [stated assumptions](../docs/precision/numerics.md) about how the chips round.

# %%
import warnings
from unittest import SkipTest

warnings.filterwarnings("ignore", "IProgress not found")
from huggingface_hub import hf_hub_download, utils

utils.disable_progress_bars()
utils.logging.set_verbosity_error()
MODEL = "distilbert/distilgpt2"
try:
    weights_file = hf_hub_download(MODEL, "model.safetensors")
    tokenizer_file = hf_hub_download(MODEL, "tokenizer.json")
except OSError as error:
    raise SkipTest(f"{MODEL} could not be downloaded: {error}") from None

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from safetensors.numpy import load_file
from scipy.special import log_softmax
from tokenizers import Tokenizer

from npu_model import FLOAT32, Rounding, change_sites, emulate, error_budget
from npu_model.compare import nrmse

plt.rcParams.update({"figure.dpi": 80, "figure.constrained_layout.use": True})
BLOCKS, HEADS = 6, 12
stored = {name.removeprefix("transformer."): x for name, x in load_file(weights_file).items()}
per_block = [name[4:] for name in stored if name.startswith("h.0.") and name != "h.0.attn.bias"]
weights = {name: x for name, x in stored.items() if not name.startswith("h.")}
weights["h"] = {x: np.stack([stored[f"h.{n}.{x}"] for n in range(BLOCKS)]) for x in per_block}
weights = jax.device_put(weights)
del stored

# Written for this notebook, so the model cannot have learnt it by heart.
TEXT = (
    "The ferry to the island leaves twice a day in summer and once a day in winter. Most of the "
    "passengers are people who live there and have been to the mainland to see a doctor or to buy "
    "something that the village shop does not sell. The crossing takes about an hour. When the "
    "wind is from the west, the captain keeps close to the shore, and the trip takes longer.\n\n"
    "Last year the council asked whether a bridge would be cheaper than a new boat. The engineers "
    "said that it would cost forty million pounds and take six years to build. Some of the "
    "islanders were in favour, because their children could then come home from school every "
    "evening."
)
tokenizer = Tokenizer.from_file(tokenizer_file)
if hasattr(tokenizer, "compile"):  # from version 1 of tokenizers on
    tokenizer = tokenizer.compile()
tokens = np.int32(tokenizer.encode(TEXT).ids[:128])

# %% [markdown]
# ## The model, in plain JAX
#
# Nothing here comes from this library. The model runs in the type of its weights, except that the
# norms, the softmax and GELU work in fp32 inside, as a framework's fused operators do. The logits
# are left in fp32 for now. Each `jax.named_scope` gives a name to the roundings inside it.


# %%
def layer_norm(w, name, x):
    y = jax.nn.standardize(x.astype("float32"), epsilon=1e-5)
    return (y * w[f"{name}.weight"] + w[f"{name}.bias"]).astype(x.dtype)


def linear(w, name, scope, x):
    with jax.named_scope(f"linear/{scope}"):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def block(x, w):
    qkv = linear(w, "attn.c_attn", "qkv", layer_norm(w, "ln_1", x))
    q, k, v = qkv.reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
    with jax.named_scope("attention"):
        scores = (q @ k.mT).astype("float32") / q.shape[-1] ** 0.5
        attended = jax.nn.softmax(jnp.where(np.tri(len(x), dtype=bool), scores, -np.inf))
        mixed = (attended.astype(x.dtype) @ v).swapaxes(0, 1).reshape(x.shape)
    x += linear(w, "attn.c_proj", "out", mixed)
    hidden = linear(w, "mlp.c_fc", "up", layer_norm(w, "ln_2", x))
    x += linear(w, "mlp.c_proj", "down", jax.nn.gelu(hidden.astype("float32")).astype(x.dtype))
    return x, x


def embed(w, tokens):
    return w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]


def head(w, x):
    x = layer_norm(w, "ln_f", x)
    return jnp.matmul(x, w["wte.weight"].T, preferred_element_type="float32")


def gpt2(w, tokens):
    """The logits, and each block's output."""
    x, outputs = jax.lax.scan(block, embed(w, tokens), w["h"])
    return head(w, x), outputs


# %% [markdown]
# Every run is compared with plain fp32 in four ways.
#
# - **Perplexity** of the text. On a text this short it moves up or down by chance, so its change
#   comes with a standard error.
# - **KL divergence** from fp32's predicted distribution, in nats for each token. It uses all 50,257
#   probabilities at each position, so it is the steadier measure.
# - **Logit error**: the rms error over the rms value (nrmse), once each position's mean logit is
#   taken away. The softmax ignores that mean.
# - How often the **most likely token** is still the same.


# %%
def centred(logits):
    return logits - logits.mean(-1, keepdims=True)


def token_losses(log_p):
    return -np.float64(log_p[np.arange(len(tokens) - 1), tokens[1:]])


plain, block_outputs = map(np.asarray, jax.jit(gpt2)(weights, tokens))
plain_log_p = log_softmax(plain, axis=-1)
perplexity = np.exp(token_losses(plain_log_p).mean())
print(f"{len(tokens)} tokens, perplexity {perplexity:.3f} in fp32, mean logit {plain.mean():.0f}")
# transformers 5.27.1 gives this. Its logits and these differed by at most 0.0003.
assert abs(perplexity - 31.2047) < 0.005


def score(logits):
    logits = np.float32(logits)
    log_p = log_softmax(logits, axis=-1)
    change = token_losses(log_p) - token_losses(plain_log_p)
    return {
        "perplexity": np.exp(token_losses(log_p).mean()),
        "change %": 100 * np.expm1(change.mean()),
        "+- %": 100 * change.std() / len(change) ** 0.5,
        "KL": (np.exp(plain_log_p) * (plain_log_p - log_p)).sum(-1, dtype=float).mean(),
        "logit error": nrmse(centred(logits), centred(plain)),
        "same top %": 100 * np.mean(logits.argmax(-1) == plain.argmax(-1)),
    }


def table_of(scores):
    table, small = pd.DataFrame(scores).T, dict.fromkeys(["KL", "logit error"], "{:.1e}".format)
    print(table.to_string(formatters=small, float_format="{:.2f}".format))
    return table


# %% [markdown]
# ## The chips
#
# `emulate` runs the same function with a chip's order of summation, its casts, and its exp and
# division. The 910B3 is an A2 chip. The 310P has no bf16. Each run is scored twice: with its
# logits stored in the model's own type, as is usual, and with them kept in fp32.


# %%
@jax.jit(static_argnums=1)
def cast(weights, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), weights)


runs, scores = {}, {}
for chip, dtype in [("310P3", "float16"), ("910B3", "float16"), ("910B3", "bfloat16")]:
    logits = runs[chip, dtype] = emulate(gpt2, chip=chip)(cast(weights, dtype), tokens)[0]
    scores[f"{chip} {dtype}"] = score(logits.astype(dtype))
    scores[f"{chip} {dtype}, fp32 logits"] = score(logits)
chips = table_of(scores)
apart = np.sum(np.asarray(runs["310P3", "float16"]) != np.asarray(runs["910B3", "float16"]))
print(f"In fp16, {apart:,} of the {plain.size:,} logits differ between the two chips.")

# %% [markdown]
# Both chips are assumed to add a product's terms in the same way, so in fp16 they are expected to
# agree closely. They part ways when a value overflows fp16: A2 gives infinity, and the 310P gives
# 65,504. The model above avoids that because its norms work in fp32. Here is a norm that is written
# in fp16 throughout, on the third block's output.


# %%
def careless_norm(x):
    x -= x.mean(-1, keepdims=True)
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True))


x = block_outputs[2]
right, overflowing = np.asarray(jax.jit(careless_norm)(x)), np.flatnonzero(abs(x).max(-1) > 256)
place = np.unravel_index(abs(x).argmax(), x.shape)
careless = {
    chip: np.asarray(emulate(careless_norm, chip=chip)(np.float16(x)))[place]
    for chip in ("310P3", "910B3")
}
print(f"Tokens with a value whose square overflows fp16: {overflowing.tolist()}.")
print(f"The largest value is {x[place]:.0f}, and its norm should be {right[place]:.1f}.")
print(*(f"The {chip} gives {y:.1f}." for chip, y in careless.items()))

# %% [markdown]
# ## The formats
#
# Now both operands of the 24 linear layers are rounded to a smaller format: the activations (the
# site `a`) and the weights (the site `b`). Everything else stays in fp32, so the error is the
# format's alone. Values are simply rounded to nearest, with no calibration or retraining.
#
# "By row" means one scale for each token's activations and one for each output channel's weights.
# The MX formats have one power-of-two scale for each 32 values. OCP's rule for choosing it can clip
# the largest of them, and the other rule rounds the scale up so that nothing is clipped.

# %%
INT8 = Rounding("int8", block="row")
formats = {
    "int8 by row": INT8,
    "fp8 e4m3 by row": Rounding("float8_e4m3fn", block="row"),
    "HiF8, no scale": "hifloat8",
    "MXFP8, OCP's scale": "mxfp8_e4m3",
    "MXFP8, scale rounded up": Rounding("mxfp8_e4m3", scale="round_up"),
    "MXFP4, OCP's scale": "mxfp4_e2m1",
}


def score_with(changes):
    arithmetic = change_sites(changes, arithmetic=FLOAT32)
    return score(emulate(gpt2, arithmetic=arithmetic)(weights, tokens)[0])


by_format = table_of({name: score_with({"linear/*.[ab]": x}) for name, x in formats.items()})

# %%
fig, ax = plt.subplots(figsize=(7.5, 4.2))
for label, table in {"a chip's arithmetic": chips, "linear layers in a format": by_format}.items():
    ax.bar_label(ax.barh(table.index, table.KL, label=label), fmt="%.1e", padding=3)
ax.set(xscale="log", xlabel="KL divergence from fp32 (nats a token)")
ax.margins(x=0.2)
ax.invert_yaxis()
ax.legend(loc="upper right")
plt.show()

# %% [markdown]
# ## Which layers matter
#
# `error_budget` predicts each rounding's share of the squared logit error, from one run and its
# derivative. Here it does so for int8 by row. The blocks of a `scan` share their names, so this
# version of the model uses a Python loop and a scope for each block. `qkv` and `out` are the
# attention's projections, and `up` and `down` are the MLP's.


# %%
def gpt2_by_block(w, tokens):
    x = embed(w, tokens)
    for n in range(BLOCKS):
        with jax.named_scope(str(n)):
            x, _ = block(x, {name: stacked[n] for name, stacked in w["h"].items()})
    return centred(head(w, x))


budget = error_budget(
    gpt2_by_block,
    {"w": weights, "tokens": tokens},
    arithmetic=change_sites({"*/linear/*.[ab]": INT8}, arithmetic=FLOAT32),
    casts_only=True,
    cotangents=1,
)
sites = pd.DataFrame(budget.rows())
sites = sites.join(sites.site.str.extract(r"(?P<block>\d)/linear/(?P<layer>\w+)\.(?P<operand>.)"))

fig, axes = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True)
for ax, (operand, title) in zip(axes, {"a": "Activations", "b": "Weights"}.items(), strict=True):
    grid = sites[sites.operand == operand].pivot(index="layer", columns="block", values="share")
    grid = grid.loc[["qkv", "out", "up", "down"]]
    ax.imshow(grid, cmap="Oranges", vmin=0, vmax=1.4 * sites.share.max(), aspect="auto")
    for (row, column), share in np.ndenumerate(grid):
        ax.text(column, row, f"{share:.1%}", ha="center", va="center")
    ax.set_yticks(range(len(grid)), grid.index)
    ax.set(xlabel="block", title=f"{title}: {grid.sum(axis=None):.0%} of the squared error")
plt.show()

# %% [markdown]
# A prediction should be tested. Take the layer and operand with the largest share over all blocks,
# give it fp16 in place of int8, and measure again.

# %%
shares = sites.groupby(["layer", "operand"]).share.sum()
worst = "linear/{}.{}".format(*shares.idxmax())
spared = score_with({"linear/*.[ab]": INT8, worst: "float16"})
tested = pd.DataFrame(
    {
        "predicted": [budget.nrmse, budget.without(f"*/{worst}")],
        "measured": [by_format["logit error"]["int8 by row"], spared["logit error"]],
    },
    index=["int8 by row", f"with {worst} in fp16"],
)
print(tested.to_string(float_format="{:.4f}".format))
assert np.allclose(tested.predicted, tested.measured, rtol=0.15)

# %% [markdown]
# ## Conclusion
#
# These figures are for one small model and one short text.

# %%
kl, half = chips.KL, chips.loc[["310P3 float16", "910B3 float16"]]
gain = {x: kl[f"910B3 {x}"] / kl[f"910B3 {x}, fp32 logits"] for x in ("float16", "bfloat16")}
ranked, by_block = by_format.KL.sort_values(), sites.groupby("block").share.sum()
print(
    f"In fp16, neither chip moves the perplexity by more than {half['change %'].abs().max():.2f}%.",
    f"The KL divergence is {kl['310P3 float16']:.1e} on the 310P and {kl['910B3 float16']:.1e} "
    f"on A2, and {apart:,} logits differ between them.",
    f"In bf16 the divergence is {kl['910B3 bfloat16'] / kl['910B3 float16']:.0f} times as large, "
    f"and the most likely token changes at {100 - chips['same top %']['910B3 bfloat16']:.0f}% of "
    "the positions.",
    f"The mean logit is {plain.mean():.0f}, where 16-bit values are far apart. Keeping them in "
    f"fp32 divides the divergence by {gain['float16']:.0f} in fp16 and by {gain['bfloat16']:.0f} "
    "in bf16.",
    f"A norm written in fp16 overflows: where {right[place]:.1f} is right, the 310P gives "
    f"{careless['310P3']:.1f} and A2 gives {careless['910B3']:.1f}.",
    "The formats of the linear layers, from the least divergence to the most:",
    *(
        f"  {name}: KL {x:.1e}, perplexity {by_format['change %'][name]:+.1f}% "
        f"+- {by_format['+- %'][name]:.1f}%"
        for name, x in ranked.items()
    ),
    f"With int8 by row, each block causes between {by_block.min():.0%} and {by_block.max():.0%} of "
    f"the squared error, and the activations cause {shares.xs('a', level='operand').sum():.0%}.",
    f"The operand that matters most is {worst}, with {shares.max():.0%} over all blocks.",
    f"Keeping that operand in fp16 lowers the divergence from {ranked['int8 by row']:.1e} to "
    f"{spared['KL']:.1e}.",
    sep="\n",
)
