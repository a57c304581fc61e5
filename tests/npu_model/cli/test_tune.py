import json

import pytest

SOFTMAX = "tune softmax --size shape=2,64 --size axis=1"


def test_the_winner_takes_the_time_that_estimate_gives_it(run_json, tmp_path):
    result = run_json(SOFTMAX, "--top", 2, "--trace", trace := tmp_path / "trace.json")
    best, second = result["candidates"]
    fields = ",".join(f"{key}={value}" for key, value in best["tiling"].items())
    again = run_json(SOFTMAX.replace("tune", "estimate"), "--tiling", fields)
    assert best["time_us"] == again["time_us"] <= second["time_us"]
    assert result["ranked"] == result["simulated"] > 2
    assert json.loads(trace.read_text())["traceEvents"]


def test_fields_can_be_held_fixed(run_json):
    found = run_json(f"{SOFTMAX} --template ara_recompute --tiling bin_size=64 --error")
    held = {(c["tiling"]["template"], c["tiling"]["bin_size"]) for c in found["candidates"]}
    assert held == {("ara_recompute", 64)}
    assert all(1e-5 < each["nrmse"] < 1e-3 for each in found["candidates"])


def test_a_users_kernel_with_its_error(run):
    code, out, _ = run("tune examples.rmsnorm:KERNEL --error --exhaustive --full")
    assert code == 0
    assert all(word in out for word in ("rmsnorm on the 310P3", "nrmse", "pipe", "UB"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "tune gdr --size tokens=64,heads=1,key_dim=64,value_dim=80",
        "tune matmul --size m=16,n=64,k=512",
        "tune matmul-leaky-relu --size m=16,n=64,k=512 --variant unfused",
    ],
)
def test_each_kernel_has_a_choice(run_json, command):
    result = run_json(command)
    times = [candidate["time_us"] for candidate in result["candidates"]]
    assert times == sorted(times)
    assert times[0] <= result["default"]["time_us"]
    assert times[0] < times[-1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{SOFTMAX} --error --case folded_bins", "leave out --inputs and --case"),
        (f"{SOFTMAX} --tiling cores=999", "no such tiling fits"),
        (f"{SOFTMAX} --top 0", "--top"),
        (f"{SOFTMAX} --variant fused", "has no variants"),
        ("tune matmul --chip 310P3 --size dtype=bfloat16", "lacks"),
        ("tune gdr --size key_dim=1000", "bytes of UB"),
    ],
)
def test_bad_input_is_refused(refused, command, message):
    assert message in refused(command)
