"""Softmax and the matmuls on the command line: templates, schedulers and hand-overs."""

import pytest

from tests.datasets import data_path


def test_templates_are_set_side_by_side(run_json):
    result = run_json("estimate softmax --size shape=400x12,out_dtype=float32 --template all")
    assert (result["chip"], len(result["variants"])) == ("950PR", 6)
    alone = run_json("estimate softmax --size shape=400x12,out_dtype=float32 --template ara_online")
    assert alone == result["variants"]["ara_online"] | {
        "format_version": 1,
        "notes": result["notes"],
    }
    assert all(each["tiling"]["template"] == name for name, each in result["variants"].items())


@pytest.mark.slow
def test_replay_and_check_take_several_templates(run_json):
    options = "softmax --template ara_recompute,ara-online"
    replays = run_json(f"replay {options} --execute")["variants"]
    assert list(replays) == list(run_json(f"check {options}")["variants"])
    assert [r["differing_from_reference"] for r in replays.values()] == [{"y": 0}] * 2


@pytest.mark.slow
def test_a_vocabulary_sized_softmax_of_a_trained_model(run_json):
    result = run_json("replay softmax --inputs", data_path("real/softmax.npz"))
    assert result["tiling"]["r"] == 50257
    assert 1e-5 < result["nrmse"] < 5e-4


@pytest.mark.slow
@pytest.mark.parametrize("split", ["", "--scheduler stream_k --tiling single_core_k=768"])
def test_a_trained_models_matmul_whole_and_split(run_json, split):
    result = run_json(f"replay matmul {split} --inputs", data_path("real/matmul.npz"))
    assert ("sum" in result["estimate"]["stage_us"]) == bool(split)
    assert 1e-5 < result["nrmse"] < 5e-4


def test_schedulers_and_hand_overs_combine(run_json):
    command = "estimate matmul-leaky-relu --scheduler catlass,data_parallel --variant fused,unfused"
    variants = run_json(command)["variants"]
    assert variants["catlass unfused"]["launch_us"] > variants["catlass fused"]["launch_us"]
    assert len(variants) == 4


def test_a_wrong_hand_over_is_a_finding(run_json):
    result = run_json("check matmul-leaky-relu --variant mode-4", code=1)
    assert result["hazards"][0]["kind"] == "unsupported"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("estimate matmul --template ara_online", "matmul has no templates"),
        ("estimate matmul --scheduler fastest", "scheduler must be one of"),
        ("estimate matmul --tiling single_core_k=16", "single_core_k must be at least"),
        ("estimate matmul --chip 310P3 --size dtype=bfloat16", "310P3 lacks"),
        ("estimate softmax --template ara_full_load", "bytes of UB"),
        ("estimate softmax --tiling bin_size=129", "from 1 to 128"),
        ("estimate softmax --size axis=3", "axis"),
        ("estimate softmax --template all --plot x.png", "show one variant"),
    ],
)
def test_bad_choices_are_refused(refused, command, words):
    assert words in refused(command)
