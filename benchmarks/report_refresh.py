"""Refreshing the report of a year after one more night, against reading every run. Exits 1 if a target is missed."""

import argparse
import os
import random
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from bitwatch import Result, Status
from bitwatch.flows.suite import Suite
from bitwatch.tracking.alerts.events import Standing
from bitwatch.tracking.alerts.lifecycle import Judge
from bitwatch.tracking.alerts.log import AlertLog, save_memory
from bitwatch.tracking.alerts.memory import SuiteMemory
from bitwatch.tracking.store.client import Store, embedded_database
from bitwatch.tracking.store.records import Night, metrics_of

from costs import run
from tracking_cost import CELLS, copies, night, real_result

NIGHTS, DAY = 366, 86_400
MOST_SHARE, MOST_BYTES = 0.2, 1_000_000
READ_ALL = """from bitwatch.tracking.store.client import Store
store = Store()
print(len(store.search([store.experiment("cost")], "")))"""


def _night_of_the_year(result: Result, number: int) -> list[Result]:
    """A release every month, a fault for some nights in each, and two lasting slowdowns."""
    results = copies(result)
    for at, each in enumerate(results):
        each.facts = each.facts | {"candidate_version": f"1.{20 + number // 30}.0"}
        if at == number // 30 and number % 30 < 6:
            each.status, each.reason = Status.MISMATCH, "y: 20 of 432 elements differ, by up to 0.808."
        if at in (3, 17) and number > 12 * at + 114:
            each.timings = {name: value * (1 if "baseline" in name else 1.15) for name, value in each.timings.items()}
    return results


def store_a_year(store: Store, suite: Suite, result: Result) -> None:
    """Written in SQL as copies of one real run, which takes seconds where MLflow's client would take 20 minutes."""
    night(suite, result)
    memory, events = SuiteMemory(), []
    judge = Judge(Standing(), memory)
    with closing(sqlite3.connect(embedded_database())) as database, database:
        query = "select run_uuid from runs where experiment_id = ?"
        originals = [row[0] for row in database.execute(query, [store.experiment(suite.name)])]
        tables = {
            table: [row[1] for row in database.execute(f"pragma table_info({table})")]
            for table in ("runs", "tags", "params", "metrics", "latest_metrics")
        }
        for number in range(NIGHTS):
            when = time.time() - (NIGHTS - number) * DAY
            tonight = Night(suite=suite.name, label=time.strftime("%Y-%m-%d", time.gmtime(when)), started_at=when)
            for at, each in enumerate(_night_of_the_year(result, number)):
                each.run_id = each.id
                for table, columns in tables.items():
                    chosen = ", ".join("?1" if column == "run_uuid" else f'"{column}"' for column in columns)
                    query = f"insert into {table} select {chosen} from {table} where run_uuid = ?2"
                    database.execute(query, [each.id, originals[0]])
                query = "update runs set start_time = ?1, end_time = ?1 where run_uuid = ?2"
                database.execute(query, [int(1000 * when) + at, each.id])
                tags = {"result": each.id, "night": tonight.label, "cell": each.cell, "status": each.status.value}
                tags |= {"series": tonight.series_of(each), "reason": each.reason}
                for table, values in (
                    ("tags", {f"bitwatch.{key}": value for key, value in tags.items()}),
                    ("params", {"candidate_version": each.facts["candidate_version"]}),
                    ("latest_metrics", metrics_of(each)),
                ):
                    query = f"update {table} set value = ? where key = ? and run_uuid = ?"
                    database.executemany(query, [(value, key, each.id) for key, value in values.items()])
                events += judge.judge(tonight, each)
    for run_id in originals:
        store.client.delete_run(run_id)
    for number, event in enumerate(events):
        AlertLog(store).append(event, number, pending=False)
    save_memory(store, suite.name, memory)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="Work in this folder, and leave the store and the report there.")
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (parser.parse_args().keep or Path(scratch)).absolute()).mkdir(exist_ok=True)
        os.environ["BITWATCH_HOME"] = str(folder / "home")
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        suite, result = real_result(folder)
        store_a_year(Store(), suite, result)
        command = [sys.executable, "-m", "bitwatch", "report", "--out", "report"]
        first, refreshes = run(command, folder), []
        for _ in range(3):
            night(suite, _night_of_the_year(result, NIGHTS - 1)[0])
            refreshes.append(run(command, folder).cpu_seconds)
        everything = run([sys.executable, "-c", READ_ALL], folder)
        size = (folder / "report" / "index.html").stat().st_size
        files = [file for file in (folder / "report").rglob("*") if file.is_file()]
        copies_of_plotly = [file for file in files if b"plotly.js v" in file.read_bytes()]
    share = min(refreshes) / everything.cpu_seconds
    print(f"CPU time of whole processes, on {int(everything.output):,} runs of {CELLS} series.")
    print(f"Reading every run: {everything.cpu_seconds:.1f} s. The first report: {first.cpu_seconds:.1f} s")
    print(f"After one more night: {min(refreshes):.1f} s, which is {share:.2f} of reading (target {MOST_SHARE})")
    print(f"The front page: {size:,} bytes (target {MOST_BYTES:,}). Copies of plotly.js: {len(copies_of_plotly)}")
    return int(share > MOST_SHARE or size > MOST_BYTES or len(copies_of_plotly) != 1)


if __name__ == "__main__":
    sys.exit(main())
