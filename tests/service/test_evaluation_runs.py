"""Datasets, tables, registered models and durations, as MLflow holds them and as the report shows them."""

import html
import json
import re
import shutil
import time
from pathlib import Path

import mlflow.data
import pytest
from mlflow import MlflowClient

from bitwatch import compare_runs, run_suite, write_report
from bitwatch.flows.jobs import job_context
from bitwatch.tracking.store import runs
from bitwatch.tracking.store.client import Store
from bitwatch.tracking.store.history import read_history
from bitwatch.tracking.store.records import NIGHTS_EXPERIMENT

from evaluation_support import WORST_FIRST, evaluated
from page_support import HOSTILE, cell, stored_night
from support import CASES, GOOD, probe_table, save_model, write_suite

BUILD = "ORT Build Info: git-branch=HEAD, git-commit-id=ffceed9d44, build type=Release, cmake cxx flags: " + "-O3 " * 60


def series_text():
    [page] = write_report().parent.glob("series/*.html")
    return page.read_text()


def refuse(*_, **__):
    raise ConnectionError("down")


def test_an_upload_that_is_tried_again_has_its_dataset_and_each_row_once(monkeypatch):
    result = evaluated(timings={"ttft_ms": 5.0, "tokens_per_s": 40.0})
    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "set_terminated", refuse)
        assert "wait in" in stored_night("n1", [result]).warnings[0]
    assert stored_night("n2", [cell()]).warnings == []

    store = Store()
    [run] = store.search_named(["nightly"], "tags.`bitwatch.night` = 'n1' and dataset.name = 'prompts.txt'")
    [given] = run.inputs.dataset_inputs
    assert (run.info.status, given.dataset.digest, given.tags[0].value) == ("FINISHED", "0123abcd", "eval")
    assert mlflow.data.get_source(given).uri == "data/prompts.txt"
    assert json.loads(given.dataset.profile)["num_rows"] == 4
    assert run.data.metrics == result.measures | result.timings
    listed = json.loads(run.data.tags["mlflow.loggedArtifacts"])  # the evaluation view opens the first
    assert listed == [{"path": "texts.json", "type": "table"}, {"path": "cases.json", "type": "table"}]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)  # load_table reads it
    texts, cases = (store.client.load_table(run.info.experiment_id, name) for name in ("texts.json", "cases.json"))
    assert list(texts["prompt"]) == WORST_FIRST
    assert list(texts.iloc[1][["baseline", "candidate", "changed"]]) == [" one", " two", True]
    assert list(cases["case"]) == ["line 4", "line 2", "line 1"]
    assert list(cases.iloc[0][["status", "text", "max_abs_error"]]) == ["mismatch", HOSTILE, 2.5]


@pytest.mark.slow
def test_build_info_is_short_and_only_another_build_is_a_change(monkeypatch):
    def night(label, build):
        return stored_night(label, [cell(facts={"candidate_build_info": build})])

    with monkeypatch.context() as patch:  # as the first release stored it, with one upload left half done
        patch.setattr(runs, "params_of", dict)
        night("long", BUILD)
        patch.setattr(MlflowClient, "log_text", refuse)
        assert night("cut short", BUILD).warnings
    outcome = night("short", BUILD)
    assert (outcome.warnings, outcome.alerts) == ([], [])
    param = Store().client.get_run(outcome.results[0].run_id).data.params["candidate_build_info"]
    assert len(param) <= 100 and "git-commit-id=ffceed9d44, build type=Release" in param
    [pair] = compare_runs("long", "short").pairs
    assert (pair.changes, pair.b.facts["candidate_build_info"]) == ([], BUILD)
    page = series_text()
    assert "What changed" not in page and BUILD in page

    night("other flags", BUILD + "-ffast-math")
    assert len(compare_runs("short", "other flags").pairs[0].changes) == 1


def test_a_run_that_took_days_belongs_to_the_time_at_which_it_ended():
    now = time.time()
    stored_night("n", [cell(started_at=now - 3 * 24 * 3600, finished_at=now)])
    for _ in range(2):  # the second time from the cache
        [record] = read_history(Store(), Path("cache"))
        assert record.finished_at == pytest.approx(now, abs=0.001)


@pytest.fixture
def registry(monkeypatch):
    """Two versions of `my pad`: the first a logged model, and the second plain artifacts."""
    store = Store()
    client, experiment = store.client, store.experiment("exports")
    Path("logged").mkdir()
    shutil.copy(CASES / "pad_maxpool" / "model.onnx", "logged")
    logged = client.create_logged_model(experiment, "pad").model_id
    client.log_model_artifacts(logged, "logged")
    client.create_registered_model("my pad")
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", store.uri)
        client.create_model_version("my pad", f"models:/{logged}")
    Path("plain").mkdir()
    save_model("g (float[2] x) => (float[2] y) { y = Neg(x) }", "plain/model.onnx")
    client.create_model_version("my pad", Path("plain").absolute().as_uri())
    client.set_registered_model_alias("my pad", "best", 1)
    return client, logged


def test_an_alias_that_moves_does_not_change_the_model_within_a_job(registry):
    client, _ = registry
    with job_context() as context:
        context.fetch_artifact("models:/my pad@best", Path("first"))
        client.set_registered_model_alias("my pad", "best", 2)
        again = context.fetch_artifact("models:/my pad@best/model.onnx", Path("again"))
    assert again.read_bytes() == Path("logged/model.onnx").read_bytes()
    with job_context() as context:
        context.fetch_artifact("models:/my pad/latest", Path("later"))
        assert context.resolved == {"models:/my pad/latest": "models:/my pad/2"}


@pytest.mark.slow
def test_a_run_has_its_duration_and_links_to_the_version_of_each_alias(registry):
    client, logged = registry
    client.set_registered_model_alias("my pad", "best-yet", 2)
    sides = [GOOD, f"{GOOD},model=models:/my pad@best-yet"]
    began = time.time()
    outcome = run_suite(write_suite(probe_table(candidates=sides, model="models:/my pad@best", inputs=None)))
    first, second = (client.get_run(each.run_id) for each in outcome.results)
    assert 1000 * began < first.info.start_time < first.info.end_time - 50 < second.info.start_time - 49
    assert first.info.end_time <= second.info.start_time <= second.info.end_time < 1000 * time.time()

    assert (first.data.params["model"], first.data.params["model_resolved"]) == (
        "models:/my pad@best",
        "models:/my pad/1",
    )
    assert "candidate_resolved" not in first.data.params
    assert second.data.params["candidate_resolved"] == "models:/my pad/2"
    assert first.data.tags["bitwatch.model.registered_version"] == "1"
    assert first.data.tags["mlflow.note.content"] == "model: [my pad, version 1](#/models/my%20pad/versions/1)"
    assert [each.model_id for each in first.inputs.model_inputs] == [logged]
    pages = "".join(page.read_text() for page in write_report().parent.glob("series/*.html"))
    assert '/#/models/my%20pad/versions/2">my pad, version 2</a>' in pages


def test_the_report_shows_texts_worst_first_with_where_they_part_and_the_worst_cases():
    feeds = [
        {"name": f"length={size}", "shapes": {}, "latency_ms": ms, "baseline_latency_ms": 1, "latency_ratio": ms}
        | {"latency_ratio_low": ms - 0.1, "latency_ratio_high": ms + 0.1}
        for size, ms in ((8, 1.0), (64, 3.0))
    ]
    result = evaluated()
    result.details["feeds"] = feeds
    stored_night("n", [result])
    page = series_text()
    assert "3 of 4 generated texts changed. Top-1 agreement is 99.9%." in page and "<img" not in page
    quotes = [html.unescape(each) for each in re.findall(r'<bdi class="quote">(.*?)</bdi>', page, re.DOTALL)]
    assert quotes[:12:3] == WORST_FIRST
    assert quotes[7:9] == [" a <mark>cat</mark>", " a <mark>dog</mark>"] and "at token 2, a near tie" in page
    assert quotes[12:] == [HOSTILE, "A tie"]  # the cases that differ
    for text in (page, write_report().with_name("ort.html").read_text()):
        assert (
            "length=64, 3 ms\\u003cbr\\u003e3.00x (2.90 to 3.10), slower" in text and "<mark>Paris.\nIt</mark>" in text
        )
    [summary] = Store().search_named([NIGHTS_EXPERIMENT], "")
    assert b"<mark>Paris." in Store().read_file(summary.info.run_id, runs.SUMMARY_FILE)
