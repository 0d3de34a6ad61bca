"""The report and the MLflow UI, in a real browser."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from bitwatch import Result, Status, run_suite, write_report
from bitwatch.dashboards.figures import timings_by_version
from bitwatch.probes.runtimes.server import free_port
from bitwatch.tracking.recorder import recording
from bitwatch.tracking.records import Night
from bitwatch.tracking.runs import series_records
from bitwatch.tracking.store import Store

from support import BAD, COMMAND, GOOD, cli, probe_table, write_suite

pytestmark = pytest.mark.slow
HOSTILE = '<b>x</b><a href="//a">y</a></script><img src=x onerror=alert(1)>'


@pytest.fixture
def page():
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Chromium on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        page.outside = []
        # Requests that would leave the machine are noted and never sent.
        page.route(
            lambda url: not url.startswith(("file:", "http://127.0.0.1:", "data:", "blob:")),
            lambda route: (page.outside.append(route.request.url), route.abort()),
        )
        yield page


def test_the_report_draws_both_charts_offline_and_keeps_names_as_text(page):
    for night, version in (("2026-01-01", GOOD), ("2026-01-02", BAD)):
        probes = [probe_table(HOSTILE, [f"{version},name=next"], timing=True)]
        probes += [probe_table("absent", model="absent.onnx")] * (version == BAD)
        run_suite(write_suite(*probes, explain="bisect = false"), night=night)
    errors = []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", errors.append)
    done = cli("report", "--out", "the report é")
    page.goto(Path(done.stdout.strip()).as_uri())

    status_map, timings = page.locator(".js-plotly-plot").all()
    assert sorted(status_map.locator(".heatmap-label text").all_text_contents()) == sorted("=≠·?")
    assert sorted(status_map.locator(".xtick text").all_text_contents()) == ["2026-01-01", "2026-01-02"]
    assert any(label.startswith(HOSTILE) for label in status_map.locator(".ytick text").all_text_contents())
    assert timings.locator(".xtick text").all_text_contents() == [GOOD, BAD]
    expect(timings.locator(".scatterlayer .point")).to_have_count(2)
    expect(page.locator(".alert")).to_contain_text(f"mismatch in {HOSTILE} / next")
    expect(page.locator(".alert")).to_contain_text(f"{GOOD} -> {BAD}")
    expect(page.locator(".alert .cause")).to_contain_text("Disabling Pad_Fusion")
    expect(page.locator("img, b, svg a, [data-title*=loud]")).to_have_count(0)
    assert (errors, page.outside) == ([], [])


def test_versions_sort_as_versions():
    times = {f"{side}latency{kind}_ms": 1.0 for side in ("", "baseline_") for kind in ("", "_p90")}
    with recording(Night(suite="s")) as recorder:
        for version in ("1.100.0", "1.20.1", "my build", "1.9.0"):
            facts = {"baseline_version": "1.20.1", "candidate_version": version}
            recorder.keep(
                Result(
                    probe="p", family="ort", cell=version, status=Status.CLOSE, reason="", facts=facts, timings=times
                )
            )
        recorder.finish()
    assert timings_by_version(series_records(Store())).data[0].x == ("1.9.0", "1.20.1", "1.100.0", "my build")


def test_an_empty_store_gets_a_page_that_says_what_to_do(home):
    assert "bitwatch init" in write_report("out").read_text()
    assert not home.exists()
    assert cli("ui").returncode == 2


def test_ui_opens_on_the_list_of_runs(page):
    run_suite(write_suite(probe_table(candidates=[GOOD, BAD])))
    port = free_port()
    with subprocess.Popen([*COMMAND, "ui", "--no-browser", f"--port={port}"], stdout=subprocess.PIPE, text=True) as ui:
        try:
            page.goto(ui.stdout.readline().strip())
            for name in (f"identical: pad / {GOOD}", f"mismatch: pad / {BAD}"):
                expect(page.get_by_text(name).first).to_be_visible(timeout=60_000)
            assert "Choose another with --port" in cli("ui", f"--port={port}").stderr
        finally:
            ui.terminate()
    assert free_port(port) == port
