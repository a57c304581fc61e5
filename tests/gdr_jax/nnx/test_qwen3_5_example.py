"""The whole-model example, against transformers' logits and greedy tokens."""

import json
import shutil

import chex
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.datasets import data_path, load_arrays
from tests.gdr_jax.nnx.layers import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.unoptimised]
SHARDED, TIED = "tiny_qwen3_5", "tiny_qwen3_5_text"


@pytest.fixture(scope="module")
def example():
    from examples import qwen3_5

    return qwen3_5


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(data_path(f"qwen-layer/{TIED}"), tmp_path / "模型 one")


def stored(folder):
    return {path.name: load_file(path) for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize("name", [SHARDED, TIED])
def test_packed_rows_give_transformers_logits(example, name):
    data, model = (
        load_arrays("qwen-layer/tiny_logits.npz"),
        example.Qwen(data_path(f"qwen-layer/{name}")),
    )
    ids = np.int32([[1] * 70 + [2] * 70])
    logits = jax.jit(example.Qwen.__call__)(model, data["tokens"].reshape(1, 140), ids)
    logits = np.asarray(logits).reshape(2, 70, -1)
    # In float32, transformers is itself up to 9e-5 from its float64 run.
    np.testing.assert_allclose(logits, data[f"{name}/logits_f64"], atol=5e-5, rtol=0)
    assert_close(logits, data[f"{name}/logits"])


def test_generation_gives_transformers_tokens_from_prompts_of_unequal_length(example):
    data, model = (
        load_arrays("qwen-layer/tiny_logits.npz"),
        example.Qwen(data_path(f"qwen-layer/{TIED}")),
    )
    tokens, greedy = data["tokens"].tolist(), data[f"{TIED}/greedy"].tolist()
    first, second = example.generate(model, [tokens[0][:9], tokens[1][:9] + greedy[1][:3]], 9)
    assert (first, second) == (greedy[0][:9], greedy[1][3:])


def test_an_unchanged_model_is_written_back_as_it_came(example, tmp_path):
    source = data_path(f"qwen-layer/{SHARDED}")
    example.main([str(source), "--token-ids", "--save", str(tmp_path / "copy")])
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]
    assert {x.name for x in (tmp_path / "copy").iterdir()} == {x.name for x in source.iterdir()}
    chex.assert_trees_all_equal(stored(tmp_path / "copy"), stored(source), strict=True)
    for path in source.iterdir():
        assert (tmp_path / "copy" / path.name).stat().st_mode == path.stat().st_mode


def test_fine_tuning_on_text_lowers_the_loss_and_changes_every_stored_tensor(
    example, folder, tmp_path, capsys
):
    pytest.importorskip("tokenizers")
    letters = {letter: number for number, letter in enumerate("abcdefghijklmn \n")}
    tokenizer = {"version": "1.0", "model": {"type": "BPE", "vocab": letters, "merges": []}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    encode, decode = example.text_codec(folder, token_ids=False)
    assert (encode("cab"), decode([3])) == ([2, 0, 1], "d")
    text = tmp_path / "text.txt"
    text.write_bytes("b c d e f\r\n\r\ng h i\r\nj k\r\n \r\nl m n".encode("utf-8-sig"))
    assert example.read_documents(text) == ["b c d e f", "g h i\nj k", "l m n"]
    training = ["--steps", "40", "--length", "24", "--rate", "0.03"]
    example.main([str(folder), "--train", str(text), *training, "--save", str(tmp_path / "new")])
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 40
    assert losses[-1] < 0.2 * losses[0]
    new, old = stored(tmp_path / "new"), stored(folder)
    chex.assert_trees_all_equal_shapes_and_dtypes(new, old)
    assert not any(jax.tree.leaves(jax.tree.map(np.array_equal, new, old)))


@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        (
            {"rope_parameters": {"rope_type": "yarn"}},
            "--prompt 1",
            "rope_type='default'; got 'yarn'",
        ),
        ({"model_type": "qwen3_5_moe_text"}, "--prompt 1", "model_type"),
        ({"intermediate_size": 9}, "--prompt 1", "gate_proj.weight must have shape (9, 12)"),
        ({"attention_bias": False}, "--prompt 1", "proj.bias, which this example has no place"),
        ({}, "--prompt 16", "token ids from 0 to 15; got ids from 16 to 16"),
        ({}, "--save .", "needs a new folder"),
        ({}, "--prompt 1,2", "needs whole numbers between spaces; got '1,2'"),
    ],
)
def test_what_is_not_modelled_is_refused(example, folder, keys, arguments, message, capsys):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))
    with pytest.raises(SystemExit):
        example.main([str(folder), "--token-ids", *arguments.split()])
    assert message in capsys.readouterr().err


def test_a_models_name_is_not_taken_for_a_folder_without_a_tokenizer(example, capsys):
    with pytest.raises(SystemExit):
        example.main(["Qwen/Qwen3.5-0.8B", "--prompt", "The"])
    assert "is not a folder with a config.json" in capsys.readouterr().err


def test_an_mlx_export_is_refused_by_name(example, folder):
    path = folder / "model.safetensors"
    save_file(load_file(path), path, metadata={"format": "mlx"})
    with pytest.raises(ValueError, match="MLX export"):
        example.Qwen(folder)
