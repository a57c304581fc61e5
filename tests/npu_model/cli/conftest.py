import json

import pytest

from npu_model.cli import main
from tests.npu_model.cli.screen import assert_fits

LONG_OUTPUT = {"--json", "--full", "--constants", "--all-standards", "--help"}


@pytest.fixture
def run(capsys):
    """Runs the command in this process: its exit code, standard output and standard error.

    Every report must fit a screen, unless an option asks for more.
    """

    def run(command, *more):
        code = main(arguments := [*command.split(), *map(str, more)])
        out, error = capsys.readouterr()
        if LONG_OUTPUT.isdisjoint(arguments):
            assert_fits(out)
        return code, out, error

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
