"""Trains a small byte-level language model of Gated DeltaNet layers on Python's own help texts.

It packs paragraphs into rows, compares its held-out loss with a bigram model's, saves and restores
itself with orbax, and decodes from the cache. It needs optax and orbax-checkpoint.
"""

import argparse
import tempfile
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

from gdr_jax.nnx import Config, GatedDeltaNet

VOCABULARY, START = 256, 0  # bytes; the zero byte comes before each document
ROWS, LENGTH, WIDTH, DEPTH = 8, 256, 96, 2
CONFIG = Config(WIDTH, 2, 4, 32, 24)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.mixer_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.mixer = GatedDeltaNet(CONFIG, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.RMSNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs),
            nnx.gelu,
            nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs),
        )

    def __call__(self, x, segment_ids):
        x += self.mixer(self.mixer_norm(x), segment_ids=segment_ids)
        return x + self.mlp(x)

    def extend(self, x, cache):
        y, cache = self.mixer.extend(self.mixer_norm(x), cache)
        return x + y + self.mlp(x + y), cache


class LanguageModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.List(Block(rngs) for _ in range(DEPTH))
        self.head = nnx.Sequential(
            nnx.RMSNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)
        )

    def __call__(self, tokens, segment_ids):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, segment_ids)
        return self.head(x)

    @nnx.jit
    def extend(self, tokens, caches):
        """The logits after the last token, and the new caches."""
        x, extended = self.embed(tokens), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = block.extend(x, cache)
            extended.append(cache)
        return self.head(x[:, -1]), extended


def load_documents():
    """Training and held-out paragraphs. Topics repeat each other, so each is kept only once."""
    paragraphs = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    documents = sorted(text.encode() for text in paragraphs if len(text) > 20)
    held_out = [text for text in documents if zlib.crc32(text) % 10 == 0]
    return [text for text in documents if zlib.crc32(text) % 10], held_out


def pack(documents):
    """Batches of `(inputs, targets, segment_ids)`. A row's end cuts a document in two."""
    targets = np.concatenate([list(text) for text in documents])
    inputs = np.concatenate([[START, *text[:-1]] for text in documents])
    ids = np.repeat(np.arange(1, len(documents) + 1), [len(text) for text in documents])
    stream = np.pad(np.int32([inputs, targets, ids]), ((0, 0), (0, -len(ids) % (ROWS * LENGTH))))
    return stream.reshape(3, -1, ROWS, LENGTH).swapaxes(0, 1)


def bigram_loss(training, held_out):
    """Nats for each byte, at the smoothing that suits the held-out text best."""
    counts = np.zeros((2, VOCABULARY, VOCABULARY))
    for table, documents in zip(counts, (training, held_out), strict=True):
        inputs, targets, ids = pack(documents).swapaxes(0, 1)
        np.add.at(table, (inputs, targets), ids > 0)
    smoothed = counts[0] + np.geomspace(1e-3, 1, 7)[:, None, None]
    losses = -np.log(smoothed / smoothed.sum(-1, keepdims=True))
    return (losses * counts[1]).sum((1, 2)).min() / counts[1].sum()


@nnx.jit
def summed_loss(model, batch):
    inputs, targets, ids = batch
    losses = optax.softmax_cross_entropy_with_integer_labels(model(inputs, ids), targets)
    return jnp.sum(losses, where=ids > 0)


def mean_loss(model, documents):
    total = sum(float(summed_loss(model, batch)) for batch in pack(documents))
    return total / sum(map(len, documents))


@nnx.jit
def train_step(model, optimizer, batch):
    loss, gradients = nnx.value_and_grad(lambda m: summed_loss(m, batch) / (ROWS * LENGTH))(model)
    optimizer.update(model, gradients)
    return loss


def shuffled_batches(documents):
    random = np.random.default_rng(0)
    while True:
        yield from pack([documents[index] for index in random.permutation(len(documents))])


def train(model, documents, steps):
    rate = optax.warmup_cosine_decay_schedule(0, 6e-3, steps // 10, steps)
    # Only matrices decay: A_log and dt_bias set how long each head remembers.
    adamw = optax.adamw(
        rate, weight_decay=0.1, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)
    )
    optimizer = nnx.Optimizer(
        model, optax.chain(optax.clip_by_global_norm(1), adamw), wrt=nnx.Param
    )
    for step, batch in zip(range(1, steps + 1), shuffled_batches(documents), strict=False):
        loss = train_step(model, optimizer, batch)
        if step % 50 == 0:
            print(f"step {step}: training loss {loss:.3f}", flush=True)


def save_and_restore(model, folder):
    graph, shapes = nnx.split(nnx.eval_shape(lambda: LanguageModel(nnx.Rngs(0))))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, nnx.state(model))
        checkpointer.wait_until_finished()
        return nnx.merge(graph, checkpointer.restore(folder, shapes))


def decode(model, prompt, count):
    """The prompt and the `count` likeliest bytes after it, one at a time."""
    caches = [block.mixer.init_cache(1) for block in model.blocks]
    text, new = list(prompt), [START, *prompt]
    for _ in range(count):
        logits, caches = model.extend(np.int32([new]), caches)
        new = [int(logits.argmax())]
        text += new
    return bytes(text)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="training steps (default 300)")
    parser.add_argument("--save", type=Path, help="a new folder to keep the checkpoint in")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error(f"--steps must be at least 1; got {options.steps}")
    if options.save and options.save.exists():
        parser.error(f"--save must name a new folder; {options.save} exists")

    training, held_out = load_documents()
    model = LanguageModel(nnx.Rngs(0))
    train(model, training, options.steps)
    with tempfile.TemporaryDirectory() as scratch:
        restored = save_and_restore(model, (options.save or Path(scratch, "model")).resolve())
    print(f"held-out loss, nats a byte: {mean_loss(restored, held_out):.3f}")
    print(f"a bigram model's: {bigram_loss(training, held_out):.3f}")
    print(decode(restored, b"The value of ", 80).decode(errors="replace"))
    return model, restored


if __name__ == "__main__":
    main()
