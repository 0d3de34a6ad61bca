"""The language model that `bitwatch demo` shows."""

import pytest
from typer.testing import CliRunner
from zoo.recipe.samples import THINGS, VERBS

import bitwatch
from bitwatch.cli import app
from bitwatch.flows.demo import Demo, check_language_model
from bitwatch.flows.outcome import Outcome


@pytest.mark.slow
def test_it_passes_the_upgrade_and_its_texts_are_shown(monkeypatch):
    outcome = check_language_model()
    [result] = outcome.results
    assert result.status == "close"
    assert "MatMulNBits" in result.details["op_types"]
    stories = [pair["prompt"] + pair[side] for pair in result.details["texts"] for side in ("baseline", "candidate")]
    assert len(stories) == 6
    assert all(any(f"{verb} {thing}" in story for verb in VERBS for thing in THINGS) for story in stories), stories

    shown = Demo(nights=[Outcome(results=[])], notes=[], suite="s", report="r", ui="u", language_model=outcome)
    monkeypatch.setattr(bitwatch, "run_demo", lambda: shown)
    printed = CliRunner().invoke(app, ["demo"]).stdout
    assert any(f'candidate: "{pair["candidate"]}"' in printed for pair in result.details["texts"])
