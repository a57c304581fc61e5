"""Runs the example: packed training with optax, an orbax checkpoint, and decoding."""

import chex
import numpy as np
import pytest
from flax import nnx


@pytest.mark.slow
def test_the_model_beats_bigrams_survives_a_checkpoint_and_decodes(tmp_path):
    from examples import language_model as example

    model, restored = example.main(["--steps", "150", "--save", str(tmp_path / "model")])
    chex.assert_trees_all_equal(nnx.state(restored), nnx.state(model))

    training, held_out = example.load_documents()
    assert not set(training) & set(held_out)
    assert example.mean_loss(restored, held_out) < 0.8 * example.bigram_loss(training, held_out)

    # Decoding from the cache picks the bytes that one pass over the whole text would.
    text = example.decode(restored, b"The value of ", 40)
    logits = restored(np.int32([[example.START, *text[:-1]]]), None)
    assert bytes(logits[0, -40:].argmax(-1).tolist()) == text[-40:]
