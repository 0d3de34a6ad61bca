"""What the report reads and writes, and `compare`."""

import re
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from bitwatch import UserError, accept_alerts, compare_runs, write_report
from bitwatch.dashboards.pages import front
from bitwatch.dashboards.report import CACHE, OWN_FILES
from bitwatch.probes.result import Finding
from bitwatch.tracking.alerts.messages import entries
from bitwatch.tracking.store import history
from bitwatch.tracking.store.client import Store, embedded_database
from bitwatch.tracking.store.runs import series_records

from page_support import HOSTILE, cell, figures, stored_night, strips, table_rows, timed_cell, words
from support import cli, strict_json

DAY = 86_400


def test_an_empty_store_gets_a_page_that_says_what_to_do(home):
    assert "bitwatch init" in write_report("out").read_text()
    assert not home.exists()
    assert cli("ui").returncode == cli("compare", "a", "b").returncode == 2


def test_versions_sort_as_versions():
    stored_night("n", [timed_cell(each, each, 1, 1) for each in ("1.100.0", "1.20.1", "my build", "1.9.0")])
    page, ordered = write_report().with_name("ort.html"), ["1.9.0", "1.20.1", "1.100.0", "my build"]
    assert figures(page)[0]["layout"]["yaxis"]["ticktext"] == table_rows(page, 1)[0][1:] == ordered


@pytest.mark.slow
def test_the_cache_reads_only_what_is_new_and_never_hides_a_change(monkeypatch):
    def old(name, days, status="identical"):
        return stored_night(name, [cell(status=status, finished_at=time.time() - days * DAY)]).results[0].run_id

    def check(runs_read):
        read.clear()
        assert history.read_history(store, Path("cache")) == series_records(store)
        assert len(read) == runs_read

    first, second, *_ = [old(f"n{days}", days) for days in (20, 15, 10, 5)]
    store, read, record_of = Store(), [], history.record_of
    monkeypatch.setattr(history, "record_of", lambda run: (read.append(run), record_of(run))[1])
    check(4)
    check(1)
    old("tonight", 0)
    check(2)
    old("uploaded late", 12, "mismatch")
    check(1 + 6)
    store.client.delete_run(first)
    old("and as many came late", 13, "crash")
    check(1 + 6)
    store.client.delete_run(second)
    check(1)
    store.client.restore_run(first)
    check(1 + 6)
    with closing(sqlite3.connect(embedded_database())) as database, database:
        database.execute("delete from runs where run_uuid = ?", [first])
    check(1 + 5)
    for damaged in ("", "[]", '{"of": 1}', Path("cache").read_text()[:-9]):
        Path("cache").write_text(damaged)
        check(5)
    monkeypatch.setattr(history, "TRUSTED_SECONDS", 0)
    check(5)


@pytest.mark.slow
def test_a_series_that_was_not_run_is_missing_on_every_page_and_one_that_left_is_not():
    timed = {"latency_ms": 1.0}
    stored_night("one", [cell("T2x2", family="grid", timings=timed), cell(probe="q"), cell(probe="r")], listed="pqr")
    stored_night("two", [cell(probe="q")], only=["q"], listed="pq")
    page = write_report()
    assert strips(page) == {"p / T2x2": "=∅", "q / c": "==", "r / c": "=."}
    assert "Not fully checked 2 checks: 1 not checked." in words(page)
    grids = page.with_name("grids.html")
    assert "Fastest" not in grids.read_text() and figures(grids)[0]["data"][1]["text"] == ["∅"]


@pytest.mark.slow
def test_a_label_that_is_used_again_shows_no_old_pass_as_the_latest():
    def night(label, status, only=()):
        cells = [cell("T2x2", status, family="grid", timings={"latency_ms": 1.0}), cell("e", status, "q", "pte")]
        stored_night(label, cells, only=only, listed="pq")

    night("Monday", "identical")
    night("Tuesday", "mismatch")
    night("Monday", "mismatch", only=["p"])
    page = write_report()
    assert re.findall('title="(.*?):', page.read_text())[:3] == ["Monday (2)", "Tuesday", "Monday"]
    assert strips(page) == {"p / T2x2": "=≠≠", "q / e": "=≠∅"}
    assert "Fastest" not in page.with_name("grids.html").read_text()
    for label, statuses in (("Monday", ["mismatch", None]), ("Monday (1)", ["identical"] * 2)):
        pairs = sorted(compare_runs("Tuesday", label).pairs, key=lambda pair: pair.name)
        assert [pair.b and pair.b.status for pair in pairs] == statuses
    assert re.search(r"∅ missing.*≠ mismatch", page.with_name("exports.html").read_text(), re.DOTALL)


@pytest.mark.slow
def test_a_release_that_was_not_run_tonight_and_a_fault_that_is_accepted_say_so():
    facts = {"candidate_version": "1.20.1"}
    [alert] = stored_night("one", [cell(facts=facts), cell("c", "crash", "q", facts=facts)], listed="pq").alerts
    accept_alerts(alert.id, by="a user")
    stored_night("two", [cell("c", "crash", "q", facts=facts)], only=["q"], listed="pq")
    assert "Accepted by a user on" in words(page := write_report())
    assert [row[1] for row in table_rows(page.with_name("ort.html"), 1)] == ["1.20.1", "∅ missing", "! crash accepted"]


def test_a_fact_that_an_unverified_night_never_learnt_is_no_change():
    stored_night("one", [cell(facts={"candidate_version": "1", "driver": "1"})])
    [alert] = stored_night("two", [cell(status="unverified", facts={"driver": "2"})]).alerts
    assert alert.changes == compare_runs("one", "two").pairs[0].changes == ["driver: 1 -> 2"]


def test_a_plan_maps_l1():
    facts = {"target": "mock"}
    fits = cell("T3x2", "planned", family="grid", facts=facts, measures={"peak_l1_bytes": 512 * 1024})
    stored_night("n", [fits, cell("T2x2", "infeasible", family="grid"), cell("all", "unverified", family="grid")])
    grids = write_report().with_name("grids.html")
    assert "Peak L1 a core (KiB), transposed" in grids.read_text() and "no bits were compared" in grids.read_text()
    assert figures(grids)[0]["data"][0]["z"] == [[None, 512]]


def test_a_wide_sweep_shares_a_row_but_for_its_problems_and_marks_what_a_stock_card_lacks(monkeypatch):
    monkeypatch.setattr(front, "MOST_ROWS", 3)
    wide = cell("T3x1", "planned", family="grid", findings=[Finding(kind="stock_card", message="It is too wide.")])
    others = {"T1x1": "planned", "T2x1": "infeasible", "T2x2": "crash"}
    stored_night("n", [*(cell(name, status, family="grid") for name, status in others.items()), wide])
    assert strips(page := write_report()) == {"p / 3 quiet cells": "p", "p / T2x2": "!"}
    assert len(table_rows(page)) == 1 + 3
    assert sorted(figures(page.with_name("grids.html"))[0]["data"][1]["text"]) == sorted(["", "/", "!", "†"])


@pytest.mark.slow
def test_lost_files_a_strange_status_and_deleted_runs_cost_only_themselves(home):
    outcome = stored_night("n", [cell(), cell("s", "mismatch", family="stages"), cell("unknown", family="unheard of")])
    Path("out").mkdir()
    for name in ("grids", "index"):
        Path(f"out/{name}.html").write_text("the user's own")
    assert write_report("out").with_name("stages.html").exists()
    shutil.rmtree(home / "artifacts")
    Store().client.set_tag(outcome.results[2].run_id, "bitwatch.status", "splendid")
    assert strips(write_report("out")) == {"p / c": "=", "p / s": "≠", "p / unknown": "?"}
    assert all("cannot be read" in file.read_text() for file in Path("out/series").iterdir())
    Store().client.delete_run(outcome.results[1].run_id)
    assert "mismatch in p / s" in write_report("out").read_text()
    assert not Path("out/stages.html").exists() and len(list(Path("out/series").iterdir())) == 2
    assert [file.read_text() for file in [Path("out/grids.html"), *Path("out").glob("*.before-*")]] == [
        "the user's own"
    ] * 2


def test_only_pages_are_served():
    assert OWN_FILES.fullmatch("series/0123456789abcdef.html") and OWN_FILES.fullmatch("grids.html")
    assert not any(map(OWN_FILES.fullmatch, (CACHE, "series/", "series/../mlflow.db", "notes.html")))


def test_a_message_links_to_its_page(monkeypatch):
    [alert] = stored_night("n", [cell(status="crash")]).alerts
    assert "series/" not in entries([alert])[0]
    monkeypatch.setenv("BITWATCH_REPORT_URL", "https://admin:s3cret@reports.example/bitwatch/")
    assert f"\nhttps://reports.example/bitwatch/{alert.page}" in entries([alert])[0]
    path, _, anchor = alert.page.partition("#")
    assert f'id="{anchor}"' in (write_report().parent / path).read_text()


@pytest.mark.slow
def test_compare():
    def timed(name, version, ms, status="identical"):
        conv = {"baseline_ms": 1, "candidate_ms": ms, "ratio": ms, "low": ms, "high": ms}
        fields = {"details": {"paired_op_times": {"Conv": conv}}, "fingerprints": {"candidate": status}}
        return timed_cell(name, version, ms, ms, status, **fields)

    odd = f'it\'s "100%" {HOSTILE}'
    old = stored_night(odd, [timed("steady", "1", 1), timed("c", "1", 2), cell("gone")]).results
    new = stored_night("20270131", [timed("steady", "1", 1), timed("c", "2", 3, "mismatch")]).results
    found = compare_runs(odd, "20270131")
    assert [(pair.name, pair.b and pair.b.status, pair.changes, pair.same_outputs) for pair in found.pairs] == [
        ("p / c", "mismatch", ["candidate_version: 1 -> 2"], False),
        ("p / gone", None, [], None),
        ("p / steady", "identical", [], True),
    ]
    assert [each["x"] for each in figures(found.page)[1]["data"]] == [[1.5]]
    [pair] = compare_runs(found.pairs[0].a.link, "20270131").pairs
    assert (pair.a.run_id, pair.b.run_id) == (old[1].run_id, new[1].run_id)

    done = cli("compare", old[0].run_id[:10], new[1].run_id, "--out", "two runs.html")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert done.returncode == 0 and ["latency_ms", "1", "3"] in rows
    assert ["Conv", "3.00x", "(2.27", "to", "3.97),", "slower"] in rows
    assert "p / steady and p / c" in Path("two runs.html").read_text()

    stored_night("20270131", [cell()], suite="other")
    for names, said in (
        ((odd, "20270131"), "--suite: nightly, other"),
        (("", odd), "neither"),
        (("2027%", odd), "20270131"),
    ):
        with pytest.raises(UserError, match=said):
            compare_runs(*names)
    assert len(strict_json(cli("compare", odd, "20270131", "--suite", "nightly", "--json").stdout)["pairs"]) == 3


def test_a_slow_cell_is_not_hidden_by_a_pass_of_the_same_release():
    facts = {"candidate_version": "1.20.1"}
    stored_night("n", [cell("a", too_slow=True, facts=facts), cell("b", "close", facts=facts)])
    assert table_rows(write_report().with_name("ort.html"), 1)[1][1] == "S too slow"
