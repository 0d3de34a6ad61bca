"""A program written against the release keeps working."""

import re

import pytest

import bitwatch

from released_interface import RECORD, lines

RELEASED = set(RECORD.read_text().splitlines())
REFERENCES = [line for line in RELEASED if re.fullmatch(r"[\w.]+:\w+", line)]


@pytest.fixture(scope="module")
def today():
    return lines(REFERENCES)


def test_every_name_parameter_flag_and_key_is_still_there(today):
    assert sorted(line for line in RELEASED - today if " needs " not in line) == []
    assert {each.split(":")[1] for each in REFERENCES if each.startswith("bitwatch:")} <= set(bitwatch.__all__)


def test_nothing_that_was_released_needs_more_than_it_did(today):
    subjects = RELEASED | {line.partition(" takes ")[0] for line in RELEASED}
    assert sorted(line for line in today - RELEASED if " needs " in line and line.split(" needs ")[0] in subjects) == []
