# %% [markdown]
# # Does a model that has to remember mind the 310P's arithmetic?
#
# **Question.** Random inputs show how a kernel rounds, but not whether a model minds. A model that
# looks only a few tokens back would not show it either, because its rounding errors fade as quickly
# as its memory. So this notebook trains a Gated DeltaNet layer on a task that needs memory. Does it
# still recall when the 310P's kernel computes the delta rule, or when its state has fewer bits?

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
from flax import nnx
from scipy.special import log_softmax

from gdr_jax.nnx import Config, GatedDeltaNet
from npu_model import get_chip, round_to_format

plt.rcParams.update({"figure.dpi": 80, "figure.constrained_layout.use": True})
rng = np.random.default_rng(0)

# %% [markdown]
# ## The task: associative recall
#
# A sequence starts with 16 pairs of a key and a value, which are drawn anew for each sequence. The
# rest is random filler, in which each key appears once more. There the model must name that key's
# value. There are 32 values, so a guess is right 3% of the time.

# %%
PAIRS, SYMBOLS, FILLERS = 16, 32, 8


def sequences(rows, length):
    """The tokens, the places where a key is asked for, and the right answers."""

    def distinct(count):
        return rng.random((rows, count)).argsort(axis=1)[:, :PAIRS]

    keys, values = distinct(SYMBOLS), rng.integers(SYMBOLS, size=(rows, PAIRS))
    tokens = 2 * SYMBOLS + rng.integers(FILLERS, size=(rows, length))
    tokens[:, : 2 * PAIRS] = np.dstack([keys, SYMBOLS + values]).reshape(rows, -1)
    places = 2 * PAIRS + distinct(length - 2 * PAIRS)
    np.put_along_axis(tokens, places, keys, axis=1)
    return np.int32(tokens), np.int32(places), np.int32(values)


# %% [markdown]
# ## Train in fp32
#
# The model is an embedding, one layer with one head, and a linear readout. Its short convolution
# sees two tokens, so anything older has to come through the state. The head has 64 channels, so
# that the 310P's kernel takes its path through the cube, and it starts with a slow decay.

# %%
WIDTH, STEPS, TRAINED_LENGTH, TESTED_LENGTH = 64, 160, 128, 1024


class Model(nnx.Module):
    def __init__(self, rngs):
        config = Config(WIDTH, 1, 1, 64, 64, linear_conv_kernel_dim=2, use_gate=False)
        slow = nnx.initializers.constant(-4)
        self.embedding = nnx.Param(jnp.float32(rng.normal(size=(2 * SYMBOLS + FILLERS, WIDTH))))
        self.layer = GatedDeltaNet(config, A_log_init=slow, dt_bias_init=slow, rngs=rngs)
        self.readout = nnx.Param(jnp.zeros((WIDTH, SYMBOLS)))

    def __call__(self, tokens, places, mix=GatedDeltaNet.__call__):
        y = mix(self.layer, self.embedding[tokens])
        return jnp.take_along_axis(y, places[..., None], axis=1) @ self.readout[...]


# With "rbg" keys, the initialisers compile far sooner than with the default kind.
graph, weights = nnx.split(Model(nnx.Rngs(jax.random.key(0, impl="rbg"))))
optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-2, STEPS // 10, STEPS))


@jax.jit
def train_step(weights, moments, tokens, places, answers):
    def loss_of(weights):
        logits = nnx.merge(graph, weights)(tokens, places)
        return optax.softmax_cross_entropy_with_integer_labels(logits, answers).mean()

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    updates, moments = optimizer.update(gradients, moments)
    return optax.apply_updates(weights, updates), moments, loss


moments, losses = jax.jit(optimizer.init)(weights), []
for _ in range(STEPS):
    weights, moments, loss = train_step(weights, moments, *sequences(16, TRAINED_LENGTH))
    losses.append(float(loss))
model = nnx.merge(graph, weights)

fig, ax = plt.subplots(figsize=(6, 3))
ax.semilogy(losses)
ax.set(xlabel="step", ylabel="loss (nats an answer)", title="Training on 128 tokens")
plt.show()

# %% [markdown]
# ## Test on longer sequences
#
# The test sequences are new, and eight times as long. The same weights are run in several ways.
#
# - **310P.** A layer that has an `arithmetic` runs the bit-exact reference of the 310P's kernel.
# - **State lost.** The sequence is cut into pieces of 64 tokens that each start from nothing. This
#   is the control: if the model did well here, the task would not be testing its memory.
# - **Decoding** one token at a time, with the state rounded to scaled fp8 after each. This
#   shows whether the test can notice rounding at all.

# %%
tokens, places, answers = sequences(16, TESTED_LENGTH)


def on_the_310p(layer, x):
    layer = nnx.clone(layer)
    layer.arithmetic = get_chip("310P3").arithmetic
    return layer(x)


def in_pieces(layer, x):
    return layer(x.reshape(-1, 64, WIDTH)).reshape(x.shape)


def decoded_with_fp8(layer, x):
    def step(cache, token):
        y, cache = layer.extend(token[:, None], cache)
        state = round_to_format(cache.state, "float8_e4m3fn", block=(64, 64))
        return cache._replace(state=state), y[:, 0]

    return jax.lax.scan(step, layer.init_cache(len(x)), x.swapaxes(0, 1))[1].swapaxes(0, 1)


ways = {
    "fp32": GatedDeltaNet.__call__,
    "310P": on_the_310p,
    "state lost every 64 tokens": in_pieces,
    "decoding with an fp8 state": decoded_with_fp8,
}
run, tables = nnx.jit(Model.__call__, static_argnums=3), {}
for name, mix in ways.items():
    log_p = log_softmax(np.float64(run(model, tokens, places, mix)), axis=-1)
    loss = -np.take_along_axis(log_p, answers[..., None], axis=-1)
    columns = {"place": places, "right": log_p.argmax(-1) == answers, "loss": loss}
    tables[name] = pd.DataFrame({column: x.ravel() for column, x in columns.items()})

results = pd.DataFrame(
    {
        name: {
            "right %": 100 * table.right.mean(),
            "loss": table.loss.mean(),
            "largest change in one loss": abs(table.loss - tables["fp32"].loss).max(),
        }
        for name, table in tables.items()
    }
).T
print(results.to_string(float_format="{:.4g}".format))

# %%
fig, axes = plt.subplots(1, 2, figsize=(10, 3.6))
for (name, table), marker in zip(tables.items(), "o+sd", strict=True):
    table = table.assign(change=abs(table.loss - tables["fp32"].loss))
    means = table.groupby(table.place // 128).mean()
    axes[0].plot(means.place, 100 * means.right, marker=marker, label=name)
    axes[1].semilogy(means.place, means.change.where(means.change > 0), marker=marker)
axes[0].set(xlabel="place of the question", ylabel="right answers (%)", title="Recall")
axes[1].set(xlabel="place of the question", ylabel="nats", title="Mean change in the loss")
fig.legend(loc="outside lower center", ncols=4)
plt.show()

# %% [markdown]
# ## Conclusion
#
# This is one small model on one task. [Notebook 10](10_long_decoding.ipynb) follows the error of a
# rounded state for much longer.

# %%
far = {name: table.right[table.place > 512].mean() for name, table in tables.items()}
changed = {name: (table.right != tables["fp32"].right).sum() for name, table in tables.items()}
largest = results["largest change in one loss"]
assert far["fp32"] > 0.8 > 0.1 > far["state lost every 64 tokens"], "the task must need memory"
print(
    f"The model does remember. Beyond token 512 it gets {far['fp32']:.0%} of the answers right, "
    f"and {far['state lost every 64 tokens']:.0%} if its state is lost.",
    *(
        f"{phrase}, {changed[name]} of the {answers.size} answers change between right and wrong, "
        f"and no answer's loss moves by more than {largest[name]:.2g} nats."
        for name, phrase in {
            "310P": "With the 310P's kernel",
            "decoding with an fp8 state": "With an fp8 state",
        }.items()
    ),
    sep="\n",
)
