"""`keys_given` passes on only the options that are named as a key, so a misnamed one would silently do nothing."""

import ast
import inspect

import pytest

from bitwatch.cli import grid, ort, pte, replay, stages, weights
from bitwatch.cli.options import _LIMITS
from bitwatch.probes.family import family_named

COMMANDS = {
    "grid": grid.grid,
    "ort": ort.ort,
    "pte": pte.diff,
    "replay": replay.replay,
    "stages": stages.stages,
    "weights": weights.weights,
}


def ignored_options(command, keys):
    [function] = ast.parse(inspect.getsource(command)).body
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    read = {node.id for node in nodes if isinstance(node, ast.Name)}
    read |= {node.value for node in nodes if isinstance(node, ast.Constant)}  # as further keys for `keys_given`
    translated = [*(_LIMITS if "tolerance" in keys else ()), *(["no_timing"] if "timing" in keys else ())]
    return set(inspect.signature(command).parameters) - {*keys, *read, *translated}


@pytest.mark.parametrize("family", COMMANDS)
def test_every_option_is_a_key_or_is_read_by_its_command(family):
    ignored = ignored_options(COMMANDS[family], family_named(family).spec.model_fields)
    assert ignored == ({"no_timing"} if family == "stages" else set())  # whose help says so


def test_a_key_that_is_renamed_leaves_its_option_ignored():
    keys = set(family_named("weights").spec.model_fields) - {"tied"}
    assert ignored_options(weights.weights, keys) == {"tied"}
