import json

import pytest

from npu_model.cli import main


@pytest.fixture
def run(capsys):
    """Runs the command in this process: its exit code, standard output and standard error."""

    def run(command, *more):
        code = main([*command.split(), *map(str, more)])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def run_json(run):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def run_json(command, *more, code=0):
        result = run(command, *more, "--json")
        assert result[0] == code, result[2]
        return json.loads(result[1], parse_constant=refuse)

    return run_json


@pytest.fixture
def refused(run):
    """The one line with which a command is refused."""

    def refused(command, *more):
        code, out, error = run(command, *more)
        assert (code, out, error.count("\n")) == (2, "", 1), error
        return error

    return refused
