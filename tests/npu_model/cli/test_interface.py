"""What users and their scripts rely on: the help, the flags and the JSON keys."""

import re
import shlex

import pytest
import typer

from npu_model.cli import job, options
from npu_model.cli.app import app
from npu_model.cli.job import names_in
from tests.npu_model.cli.processes import outcome, start

COMMANDS = typer.main.get_command(app).commands
PROBLEM = "--size --inputs --case --chip --tiling --template --scheduler"
FLAGS = {
    "replay": f"{PROBLEM} --variant --arithmetic --execute --trace --plot",
    "estimate": f"{PROBLEM} --variant --trace --plot",
    "check": f"{PROBLEM} --variant --auto-sync",
    "tune": f"{PROBLEM} --variant --top --error --effort --exhaustive --trace --plot",
    "predict": "--chip --plot",
    "calibrate": "--chip --out",
    "diagnose": f"{PROBLEM} --arithmetic --observed --array --set --probe --plot",
    "golden": "--size --chip --tiling --template --scheduler --arithmetic --out --format --probe",
    "compare": "--benchmark --dtype --golden-dtype --shape --layout --row-pitch --standard",
    "chips": "",
    "self-check": "",
}
FORM = "kernel chip problem tiling variant"
TIME = "time_us range what_if calibrated"
KEYS = {
    "replay softmax": f"{FORM} {TIME} nrmse output_nrmse stage_nrmse error_budget arithmetic "
    "executed differing_from_reference estimate",
    "estimate softmax": f"{FORM} {TIME} launch_us core_time_us pipe_load limiting_pipe stage_us "
    "critical_pipe_us critical_path bytes_per_path l2_hit_rate buffer_use sensitivities",
    "check softmax": f"{FORM} errors warnings hazards",
    "tune softmax --template ara_online": "kernel chip problem variant candidates default misfits",
    "golden --probe --out probe": "kernel folder cases",
    "chips": "chips",
}


def test_the_commands_and_their_flags():
    found = {
        name: {flag for each in command.params for flag in each.opts if flag.startswith("--")}
        for name, command in COMMANDS.items()
    }
    assert found == {name: {*flags.split(), "--json"} for name, flags in FLAGS.items()}


@pytest.mark.parametrize("command", KEYS)
def test_json_keeps_its_keys(run_json, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    data = run_json(command)
    assert data["format_version"] == 1
    assert {*KEYS[command].split(), "notes"} - set(data) == set()


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_has_examples_that_make_sense(run, name):
    code, text, _ = run(f"{name} --help")
    examples = re.findall(r"^    npu-model (.*)", text, re.MULTILINE)
    assert (code, bool(examples)) == (0, True)
    for example in examples:
        command, *arguments = shlex.split(example)
        assert name in ("", command)
        given = COMMANDS[command].make_context(command, arguments).params
        if given.get("kernel"):
            prepared = job.prepare(given["kernel"], given["chip"], sizes=given["size"])
            listed = {
                key: [value] if isinstance(value := given.get(key), str) else value
                for key in ("variant", "template", "scheduler")
            }
            assert set(names_in(listed["variant"])) <= set(prepared.kernel.variants)
            assert prepared.configs(given["tiling"], listed.pop("variant"), **listed)


@pytest.mark.parametrize("name", job.KERNELS)
def test_help_names_every_variant(name):
    text = options.Variants.__metadata__[0].help
    assert [each for each in job.load_kernel(name).variants if each not in text] == []


@pytest.mark.parametrize("command", ["--help", "replay --help", "chips"])
def test_help_and_chips_need_no_large_import(command):
    blocked = "sys.modules.update(dict.fromkeys(['jax', 'numpy', 'matplotlib']))"
    code, out, lines = outcome(start(*command.split(), before=blocked))
    assert (code, lines, "npu-model" in out) == (0, [], True)
