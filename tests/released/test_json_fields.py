"""Each command's JSON holds every field that the release's did, on the same input and with the same verdicts."""

import contextlib

import pytest

from released_interface import RECORD as INTERFACE
from released_json import ALONE, ELSEWHERE, IN_TURN, assert_as_released, documents, lay_out
from support import cli

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("files")):
        lay_out()
    return folder


@pytest.mark.parametrize("name", ALONE)
def test_a_command_by_itself(name, files, monkeypatch):
    monkeypatch.chdir(files)
    [(_, document)] = documents({name: ALONE[name]}, cli)
    assert_as_released(name, document)


def test_the_commands_of_a_suite(files, monkeypatch):
    monkeypatch.chdir(files)
    for name, document in documents(IN_TURN, cli):
        assert_as_released(name, document)


def test_no_command_with_json_is_left_out():
    lines = INTERFACE.read_text().splitlines()
    commands = [
        line.removeprefix("$ bitwatch ").removesuffix("takes --json") for line in lines if "takes --json" in line
    ]
    pinned = [f"{line} " for line in (ALONE | IN_TURN | ELSEWHERE).values()]
    assert commands and [each for each in commands if not any(line.startswith(each) for line in pinned)] == []
