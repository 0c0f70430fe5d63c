"""`tilegrad train`."""

import json

import pytest

from tilegrad.cli import main


@pytest.fixture
def train(capsys):
    """Runs the command, and returns its line of JSON."""

    def run(*args):
        assert main(["train", "--json", *map(str, args)]) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return run


def test_the_plain_command_learns_the_digits(train):
    assert train()["test_accuracy"] >= 0.97
