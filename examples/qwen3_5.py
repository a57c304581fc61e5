"""Runs a whole Qwen3.5 text model from its Hugging Face folder, without torch.

It generates with a cache, fine-tunes on packed documents, and writes the folder back. The linear
layers are `GatedDeltaNet`s; the attention layers and the MLPs are written out here. It needs optax,
and tokenizers for text.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from gdr_jax.nnx import export_layer, load_layer

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
MOST_TEXT_BYTES = 2**28


class Sizes(NamedTuple):
    """What config.json says about the parts of the model outside the linear layers."""

    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_dim: int
    rotary_dim: int
    rope_theta: float
    epsilon: float
    attention_bias: bool
    tied: bool
    linear: tuple[bool, ...]  # for each layer
    stop_tokens: tuple[int, ...]


def read_sizes(folder):
    whole = json.loads((folder / "config.json").read_bytes())
    config = whole.get("text_config") or whole
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    every = config.get("full_attention_interval", 4)
    kinds = config.get("layer_types") or [
        "linear_attention" if (index + 1) % every else "full_attention"
        for index in range(config["num_hidden_layers"])
    ]
    for key, value, modelled in [
        ("model_type", config.get("model_type"), ("qwen3_5_text", "qwen3_5")),
        ("rope_type", rope.get("rope_type", rope.get("type", "default")), ("default",)),
        ("attn_output_gate", config.get("attn_output_gate", True), (True,)),
        ("attention_dropout", config.get("attention_dropout", 0), (0,)),
        ("quantization_config", whole.get("quantization_config") and "set", (None,)),
        *(("layer_types", kind, ("linear_attention", "full_attention")) for kind in kinds),
    ]:
        if value not in modelled:
            raise ValueError(f"this example needs {key}={modelled[0]!r}; got {value!r}")
    generation = folder / "generation_config.json"
    stops = json.loads(generation.read_bytes()) if generation.exists() else {}
    stops = (config | stops).get("eos_token_id")
    return Sizes(
        vocabulary=config["vocab_size"],
        hidden=config["hidden_size"],
        intermediate=config["intermediate_size"],
        heads=config["num_attention_heads"],
        key_heads=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        rotary_dim=int(config["head_dim"] * rope.get("partial_rotary_factor", 0.25)),
        rope_theta=rope.get("rope_theta", 10000.0),
        epsilon=config.get("rms_norm_eps", 1e-6),
        attention_bias=config.get("attention_bias", False),
        tied=(config | whole).get("tie_word_embeddings", False),
        linear=tuple(kind == "linear_attention" for kind in kinds),
        stop_tokens=() if stops is None else tuple(np.ravel(stops).tolist()),
    )


def block_shapes(sizes, linear):
    """The tensors of one block, other than those of its linear layer."""
    hidden, queries = sizes.hidden, sizes.heads * sizes.head_dim
    keys = sizes.key_heads * sizes.head_dim
    shapes = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (sizes.intermediate, hidden),
        "mlp.up_proj.weight": (sizes.intermediate, hidden),
        "mlp.down_proj.weight": (hidden, sizes.intermediate),
    }
    if linear:
        return shapes
    projections = {"q": (2 * queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
    for name, shape in (projections | {"o": (hidden, queries)}).items():
        shapes[f"self_attn.{name}_proj.weight"] = shape
        if sizes.attention_bias:
            shapes[f"self_attn.{name}_proj.bias"] = shape[:1]
    return shapes | {f"self_attn.{name}_norm.weight": (sizes.head_dim,) for name in "qk"}


def rms_norm(x, weight, epsilon):
    """Qwen3.5 stores each of these norms' scales with 1 subtracted."""
    wide = x.astype(jnp.float32)
    unit = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon)
    return (unit * (1 + weight.astype(jnp.float32))).astype(x.dtype)


def rotate(x, positions, sizes):
    """The rotary embedding. Qwen3.5's has three position axes, which are equal for text."""
    half = sizes.rotary_dim // 2
    frequencies = np.float32(sizes.rope_theta ** (-2 * np.arange(half) / sizes.rotary_dim))
    angles = positions[:, :, None, None] * frequencies
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


class Block(nnx.Module):
    """A linear layer or an attention layer, and then an MLP."""

    def __init__(self, sizes, weights, linear_attn):
        self.sizes = sizes
        self.weights = nnx.Dict({name: nnx.Param(x) for name, x in weights.items()})
        self.linear_attn = linear_attn

    def project(self, name, x):
        y = jnp.matmul(
            x, self.weights[f"{name}.weight"][...].T.astype(x.dtype), precision="highest"
        )
        has_bias = self.sizes.attention_bias and name.startswith("self_attn")
        return y + self.weights[f"{name}.bias"][...].astype(x.dtype) if has_bias else y

    def norm(self, name, x):
        return rms_norm(x, self.weights[f"{name}.weight"][...], self.sizes.epsilon)

    def attend(self, x, positions, visible, cache=None, start=None):
        """`visible` is [B, T, keys]. With a cache, the new keys and values go in at `start`."""
        sizes, tokens = self.sizes, x.shape[:2]
        q = self.project("self_attn.q_proj", x).reshape(*tokens, sizes.heads, 2, sizes.head_dim)
        k, v = (
            self.project(f"self_attn.{name}_proj", x).reshape(*tokens, -1, sizes.head_dim)
            for name in "kv"
        )
        q, gate = q[..., 0, :], q[..., 1, :]
        q = rotate(self.norm("self_attn.q_norm", q), positions, sizes)
        k = rotate(self.norm("self_attn.k_norm", k), positions, sizes)
        if cache is not None:
            k, v = cache = tuple(
                jax.lax.dynamic_update_slice_in_dim(old, new, start, axis=1)
                for old, new in zip(cache, (k, v), strict=True)
            )
        with jax.default_matmul_precision("highest"):
            out = jax.nn.dot_product_attention(q, k, v, mask=visible[:, None])
        out = (out * jax.nn.sigmoid(gate)).reshape(*tokens, -1)
        return self.project("self_attn.o_proj", out), cache

    def add_mlp(self, x):
        y = self.norm("post_attention_layernorm", x)
        y = jax.nn.silu(self.project("mlp.gate_proj", y)) * self.project("mlp.up_proj", y)
        return x + self.project("mlp.down_proj", y)

    def __call__(self, x, segment_ids):
        y = self.norm("input_layernorm", x)
        if self.linear_attn is not None:
            return self.add_mlp(x + self.linear_attn(y, segment_ids=segment_ids))
        # Attention sees only differences of positions, so they need not restart with a document.
        positions = jnp.arange(x.shape[1])[None]
        visible = jnp.tril(segment_ids[:, :, None] == segment_ids[:, None])
        return self.add_mlp(x + self.attend(y, positions, visible)[0])


class ModelCache(NamedTuple):
    layers: list  # a linear layer's Cache, or an attention layer's keys and values
    filled: jax.Array  # [B, capacity]: the slots that hold a token
    used: jax.Array  # the number of slots taken, by tokens or by padding


class Qwen(nnx.Module):
    """The text model in a folder. Its vision tower, if it has one, is not read."""

    def __init__(self, folder, *, dtype="float32", param_dtype="float32"):
        self.folder, self.dtype = Path(folder).expanduser(), jnp.dtype(dtype)
        self.sizes = sizes = read_sizes(self.folder)
        files = find_tensors(self.folder)
        embeddings = [name for name in files if name.endswith(EMBEDDING) and "mtp" not in name]
        if len(embeddings) != 1:
            raise ValueError(f"{folder} must hold one {EMBEDDING}; got {len(embeddings)}")
        self.prefix = prefix = embeddings[0].removesuffix(EMBEDDING)

        def read(name, shape):
            if name not in files:
                raise ValueError(f"{folder} lacks {name}")
            with safe_open(files.pop(name), "numpy") as file:
                tensor = file.get_tensor(name)
            if tensor.shape != shape:
                raise ValueError(f"{name} must have shape {shape}; got {tensor.shape}")
            return jnp.asarray(tensor, param_dtype)

        self.blocks = nnx.List()
        for index, linear in enumerate(sizes.linear):
            shapes = block_shapes(sizes, linear)
            weights = {x: read(f"{prefix}layers.{index}.{x}", shapes[x]) for x in shapes}
            layer = (
                load_layer(folder, index, dtype=dtype, param_dtype=param_dtype) if linear else None
            )
            self.blocks.append(Block(sizes, weights, layer))
        table = (sizes.vocabulary, sizes.hidden)
        self.embedding = nnx.Param(read(prefix + EMBEDDING, table))
        self.final_norm = nnx.Param(read(prefix + "norm.weight", (sizes.hidden,)))
        head = read(HEAD, table) if HEAD in files or not sizes.tied else None
        tied = sizes.tied and (head is None or np.array_equal(head, self.embedding[...]))
        self.head = None if tied else nnx.Param(head)
        if unread := [
            x for x in files if x.startswith(f"{prefix}layers") and "linear_attn" not in x
        ]:
            raise ValueError(f"{folder} holds {unread[0]}, which this example has no place for")

    def embed(self, tokens):
        return self.embedding[...][tokens].astype(self.dtype)

    def logits(self, x):
        x = rms_norm(x, self.final_norm[...], self.sizes.epsilon)
        head = (self.embedding if self.head is None else self.head)[...].astype(x.dtype)
        return jnp.matmul(x, head.T, precision="highest", preferred_element_type=jnp.float32)

    def __call__(self, tokens, segment_ids=None):
        """The logits [B, T, vocabulary]. Each document of a row has its own id, and padding 0."""
        x = self.embed(tokens)
        segment_ids = jnp.ones(x.shape[:2], int) if segment_ids is None else segment_ids
        for block in self.blocks:
            x = jax.checkpoint(Block.__call__)(block, x, segment_ids)
        return self.logits(x)

    def init_cache(self, rows, capacity):
        shape = (rows, capacity, self.sizes.key_heads, self.sizes.head_dim)
        layers = [
            (jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype))
            if block.linear_attn is None
            else block.linear_attn.init_cache(rows)
            for block in self.blocks
        ]
        return ModelCache(layers, jnp.zeros((rows, capacity), bool), jnp.int32(0))

    @jax.jit(donate_argnames="cache")
    def extend(self, tokens, mask, cache):
        """The logits after each row's last token, and the cache that takes the old one's place."""
        start, length = cache.used, tokens.shape[1]
        positions = cache.filled.sum(1, keepdims=True) + mask.cumsum(1) - 1
        filled = jax.lax.dynamic_update_slice_in_dim(cache.filled, mask, start, axis=1)
        earlier = jnp.arange(filled.shape[1]) <= start + jnp.arange(length)[:, None]
        x, layers = self.embed(tokens), []
        for block, own in zip(self.blocks, cache.layers, strict=True):
            y = block.norm("input_layernorm", x)
            if block.linear_attn is None:
                y, own = block.attend(y, positions, filled[:, None] & earlier, own, start)
            else:
                y, own = block.linear_attn.extend(y, own, mask=mask)
            x = block.add_mlp(x + y)
            layers.append(own)
        return self.logits(x[:, -1]), ModelCache(layers, filled, start + length)

    def tensors(self):
        """The parameters under the checkpoint's names."""
        found = {
            self.prefix + EMBEDDING: self.embedding[...],
            self.prefix + "norm.weight": self.final_norm[...],
            HEAD: (self.embedding if self.head is None else self.head)[...],
        }
        for index, block in enumerate(self.blocks):
            found |= {f"{self.prefix}layers.{index}.{n}": x[...] for n, x in block.weights.items()}
            found |= {} if block.linear_attn is None else export_layer(block.linear_attn)
        return found


def find_tensors(folder):
    """The file of each tensor."""
    index, names = folder / "model.safetensors.index.json", {"model.safetensors"}
    if index.exists() and not (folder / "model.safetensors").exists():
        names = set(json.loads(index.read_bytes())["weight_map"].values())
    files = {}
    for name in sorted(names):
        if Path(name).name != name:
            raise ValueError(f"{index} must name files of its own folder; got {name!r}")
        with safe_open(folder / name, "numpy") as file:
            files |= dict.fromkeys(file.keys(), folder / name)
            is_mlx = (file.metadata() or {}).get("format") == "mlx"
        if is_mlx or any(x.startswith("language_model.model.") for x in files):
            raise ValueError(f"{folder} is an MLX export, whose norms differ; load its source")
    return files


def check_tokens(model, tokens):
    """JAX would clamp an index that is out of range."""
    if not len(tokens) or not 0 <= min(tokens) <= max(tokens) < model.sizes.vocabulary:
        came = f"ids from {min(tokens)} to {max(tokens)}" if len(tokens) else "none"
        raise ValueError(f"expected token ids from 0 to {model.sizes.vocabulary - 1}; got {came}")


def generate(model, prompts, count):
    """For each prompt, the likeliest next tokens: `count` of them, or up to a stop token."""
    length = max(map(len, prompts))
    tokens, mask = (
        np.zeros((len(prompts), length), np.int32),
        np.zeros((len(prompts), length), bool),
    )
    for row, prompt in enumerate(prompts):  # padded on the left, so that all end together
        check_tokens(model, prompt)
        tokens[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt, True
    cache, running = model.init_cache(len(prompts), length + count), np.ones(len(prompts), bool)
    results = [[] for _ in prompts]
    for _ in range(count):
        logits, cache = model.extend(tokens, mask, cache)
        chosen = np.int32(np.asarray(logits).argmax(-1))
        for row in np.flatnonzero(running):
            results[row].append(int(chosen[row]))
        running = running & ~np.isin(chosen, model.sizes.stop_tokens)
        if not running.any():
            break
        tokens, mask = chosen[:, None], running[:, None]
    return results


def pack(documents, rows, length):
    """Batches of `(inputs, targets, segment_ids)`. A row's end cuts a document in two."""
    inputs = np.concatenate([tokens[:-1] for tokens in documents])
    targets = np.concatenate([tokens[1:] for tokens in documents])
    ids = np.repeat(np.arange(1, len(documents) + 1), [len(tokens) - 1 for tokens in documents])
    stream = np.pad(np.int32([inputs, targets, ids]), ((0, 0), (0, -len(ids) % (rows * length))))
    return stream.reshape(3, -1, rows, length).swapaxes(0, 1)


def mean_loss(model, batch):
    inputs, targets, ids = batch
    losses = optax.softmax_cross_entropy_with_integer_labels(model(inputs, ids), targets)
    return jnp.mean(losses, where=ids > 0)


@nnx.jit(donate_argnums=(0, 1))  # so that the weights and Adam's moments are not held twice
def train_step(model, optimizer, batch):
    loss, gradients = nnx.value_and_grad(mean_loss)(model, batch)
    optimizer.update(model, gradients)
    return loss


def fine_tune(model, documents, *, steps, rows=1, length=512, rate=1e-5):
    """Trains every parameter in place with Adam, and returns each step's loss."""
    documents = [tokens for tokens in documents if len(tokens) > 1]
    if not documents:
        raise ValueError("expected a document of at least two tokens; got none")
    for tokens in documents:
        check_tokens(model, tokens)
    adam = optax.chain(optax.clip_by_global_norm(1), optax.adam(rate))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    random, losses = np.random.default_rng(0), []
    while len(losses) < steps:
        shuffled = [documents[index] for index in random.permutation(len(documents))]
        for batch in pack(shuffled, rows, length)[: steps - len(losses)]:
            losses.append(float(train_step(model, optimizer, batch)))
            print(f"step {len(losses)}: loss {losses[-1]:.4f}", flush=True)
    return losses


def check_target(target, source):
    if target.exists() or not target.parent.is_dir():
        raise ValueError(f"the model needs a new folder inside an existing one; got {target}")
    if source.resolve() in target.resolve().parents:
        raise ValueError(f"the new folder must lie outside {source}; got {target}")


def save(model, target):
    """Writes the folder again, in the same files and types. A failure leaves no folder."""
    target, tensors = Path(target).expanduser(), model.tensors()
    check_target(target, model.folder)
    # Weights in any other file would be the old ones.
    weights = shutil.ignore_patterns(".*", "*.safetensors", "*.bin", "*.gguf", "*.bin.index.json")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        draft = Path(scratch, "model")
        shutil.copytree(model.folder, draft, ignore=weights)
        draft.chmod(draft.stat().st_mode | 0o700)  # the source may be read-only
        for path in sorted(set(find_tensors(model.folder).values())):
            merged = {
                name: np.ascontiguousarray(tensors[name], old.dtype) if name in tensors else old
                for name, old in load_file(path).items()
            }
            save_file(merged, draft / path.name, metadata={"format": "pt"})
            shutil.copymode(path, draft / path.name)  # save_file lets only the owner read it
        draft.rename(target)


def read_documents(path):
    """The paragraphs of a UTF-8 file. Blank lines separate them."""
    if (size := path.stat().st_size) > MOST_TEXT_BYTES:
        raise ValueError(f"{path} must hold at most {MOST_TEXT_BYTES} bytes; got {size}")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be UTF-8 text: {error}") from None
    if "\0" in text:
        raise ValueError(f"{path} must be UTF-8 text; got zero bytes, as in UTF-16")
    return [part.strip() for part in re.split(r"\n\s*\n", text) if part.strip()]


def parse_token_ids(text):
    words = text.split()
    if wrong := [word for word in words if not word.isdecimal()]:
        raise ValueError(f"--token-ids needs whole numbers between spaces; got {wrong[0][:40]!r}")
    return [int(word) for word in words]


def text_codec(folder, token_ids):
    """The functions from text to tokens and back."""
    if token_ids:
        return parse_token_ids, lambda ids: " ".join(map(str, ids))
    if not (folder / "tokenizer.json").is_file():
        raise ValueError(f"{folder} has no tokenizer.json; add it, or pass --token-ids")
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from version 1 on; transformers still installs 0.x
        compiled = tokenizer.compile()
        return lambda text: compiled.encode(text).ids, compiled.decode
    return lambda text: tokenizer.encode(text).ids, tokenizer.decode


def run(options):
    for name in ("new_tokens", "steps", "rows", "length", "rate"):
        if not 0 < (value := getattr(options, name)) < np.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be above 0; got {value}")
    if not (options.folder / "config.json").is_file():
        raise ValueError(
            f"{options.folder} is not a folder with a config.json. This example downloads "
            f"nothing; to get a model, run `hf download NAME --local-dir FOLDER`"
        )
    if options.save:
        check_target(options.save, options.folder)
    elif options.train:
        print("Without --save FOLDER, the trained weights will not be kept.", file=sys.stderr)
    encode, decode = text_codec(options.folder, options.token_ids)
    prompts = [encode(text) for text in options.prompt]
    documents = [encode(text) for text in read_documents(options.train)] if options.train else None
    # Small updates would be lost in 16-bit parameters.
    narrow = options.dtype != "float32" and not options.train
    model = Qwen(options.folder, dtype=options.dtype, param_dtype=None if narrow else "float32")
    for prompt in prompts:
        check_tokens(model, prompt)
    if documents is not None:
        sizes = {name: getattr(options, name) for name in ("steps", "rows", "length", "rate")}
        fine_tune(model, [[*x, *model.sizes.stop_tokens[:1]] for x in documents], **sizes)
    if options.save:
        save(model, options.save)
    for tokens in generate(model, prompts, options.new_tokens) if prompts else ():
        print(decode(tokens))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="a local folder with config.json and the safetensors files")
    add("--prompt", action="append", default=[], help="text to continue; may be repeated")
    add("--new-tokens", type=int, default=32, help="the most tokens to generate (default 32)")
    add("--train", type=Path, help="a UTF-8 file to fine-tune on; a blank line ends a document")
    add("--steps", type=int, default=100, help="training steps (default 100)")
    add("--rows", type=int, default=1, help="rows in a batch (default 1)")
    add("--length", type=int, default=512, help="tokens in a row (default 512)")
    add("--rate", type=float, default=1e-5, help="the learning rate (default 1e-5)")
    add("--save", type=Path, help="a new folder to write the model to")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="activations' type")
    add("--token-ids", action="store_true", help="read and print token ids in place of text")
    options = parser.parse_args(arguments)
    if not (options.prompt or options.train or options.save):
        parser.error("give at least one of --prompt, --train and --save")
    try:
        run(options)
    except KeyError as error:
        parser.error(f"a JSON file in {options.folder} lacks the key {error}")
    except json.JSONDecodeError as error:
        parser.error(f"a JSON file in {options.folder} is damaged: {error}")
    except (OSError, ValueError, SafetensorError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
