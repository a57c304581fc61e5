"""The help. `test_released.py` holds the flags and the JSON keys."""

import re
import shlex

import pytest
import typer

from npu_model.cli import job, options
from npu_model.cli.app import app
from npu_model.cli.job import names_in
from tests.npu_model.cli.processes import outcome, start

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_has_examples_that_make_sense(run, name):
    code, text, _ = run(f"{name} --help")
    examples = re.findall(r"^    npu-model (.*)", text, re.MULTILINE)
    assert (code, bool(examples)) == (0, True)
    for example in examples:
        command, *arguments = shlex.split(example)
        assert name in ("", command)
        given = COMMANDS[command].make_context(command, arguments).params
        # Not the --kernel of a timing table, nor a function of the reader's own.
        if given.get("kernel") and "size" in given and not given["kernel"].startswith("golden:"):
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
