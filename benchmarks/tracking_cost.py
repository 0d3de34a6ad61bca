"""CPU time of storing and judging one cell, in a new store and in an old one. Exits 1 if a target is missed."""

import os
import random
import sqlite3
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from bitwatch import Result, Status
from bitwatch.flows.jobs import LocalExecutor, run_here
from bitwatch.flows.night import run_night
from bitwatch.flows.suite import Suite, load_suite
from bitwatch.probes.family import Job, JobOutcome
from bitwatch.tracking.alerts.events import Standing
from bitwatch.tracking.alerts.lifecycle import Judge
from bitwatch.tracking.alerts.log import AlertLog, load_memory, save_memory
from bitwatch.tracking.alerts.speed_rules import MOST_TIMINGS
from bitwatch.tracking.store.client import Store, embedded_database
from bitwatch.tracking.store.records import Night, metrics_of

CELLS, NIGHTS, STORED_RUNS, PAST_ALERTS, CASES = 30, 5, 10_000, 100, 200
MOST_MS, MOST_GROWTH = 150, 2


def real_result(folder: Path, keys: str = "") -> tuple[Suite, Result]:
    """One timed cell of a real model, with its profiles, to be stored again and again."""
    model = resources.files("bitwatch.flows") / "data" / "pad_maxpool.onnx"
    probe = f'[[probe]]\nname = "p"\nfamily = "ort"\nmodel = "{model}"\nbaseline = "1.19.2"\ncandidates = ["1.32.0"]\n'
    (folder / "cost.toml").write_text(probe + keys)
    suite = load_suite(folder / "cost.toml")

    def keep(result: Result) -> None:
        for name, file in result.attachments.items():
            result.attachments[name] = file.rename(folder / name)

    return suite, run_here(suite.jobs()[0], keep).results[0]


def result_of_many_cases(folder: Path) -> Result:
    """The same model on an evaluation set, which adds a dataset, a table and a comparison a case."""
    (folder / "cases").mkdir(parents=True)
    generator = np.random.default_rng(0)
    with np.load(str(resources.files("bitwatch.flows") / "data" / "pad_maxpool.npz")) as given:
        for number in range(CASES):
            case = {name: generator.standard_normal(each.shape).astype(each.dtype) for name, each in given.items()}
            np.savez(folder / "cases" / str(number), **case)
    result = real_result(folder, 'inputs = "cases"\n')[1]
    assert result.measures["cases"] == CASES, result.reason
    return result


def copies(result: Result) -> list[Result]:
    def noisy() -> dict[str, float]:
        return {name: value * random.gauss(1, 0.02) for name, value in result.timings.items()}

    return [
        result.model_copy(
            update={"cell": f"c{n}", "id": uuid.uuid4().hex, "finished_at": time.time(), "timings": noisy()}
        )
        for n in range(CELLS)
    ]


def cpu_ms_a_cell(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return 1000 * (time.process_time() - start) / CELLS

    return statistics.median(once() for _ in range(NIGHTS))


def night(suite: Suite, result: Result) -> None:
    """All that a night does but run the model: outbox, upload, judging and memory."""

    def job(_: Job[Any], keep: Callable[[Result], None], _archive: object) -> JobOutcome:
        results = copies(result)
        for each in results:
            keep(each)
        return JobOutcome(results, [], True)

    outcome = run_night(suite, Night(suite=suite.name), [], LocalExecutor(job))
    assert not outcome.warnings and all(each.run_id for each in outcome.results), outcome.warnings


def bare_runs(store: Store, result: Result) -> None:
    """The floor: the same params and metrics, with no artifact and no alerts."""
    from mlflow.entities import Metric, Param

    for _ in range(CELLS):
        run_id = store.client.create_run(store.experiment("floor")).info.run_id
        metrics = [Metric(key, value, 0, 0) for key, value in metrics_of(result).items()]
        store.client.log_batch(run_id, metrics, [Param(*fact) for fact in result.facts.items()])
        store.client.set_terminated(run_id)


def age(store: Store, suite: Suite, result: Result) -> int:
    """A full timing history, past alerts, and the suite's runs copied in SQL until there are enough."""
    memory, log = load_memory(store, suite.name, []), AlertLog(store)
    judge, events = Judge(Standing(), memory), []
    for number in range(MOST_TIMINGS - 2 * NIGHTS - 1):
        results = copies(result)
        if number < PAST_ALERTS:
            results[number % CELLS].status = Status.MISMATCH
        events += [event for each in results for event in judge.judge(Night(suite=suite.name), each)]
    for number, event in enumerate(events):
        log.append(event, number, pending=False)
    save_memory(store, suite.name, memory)
    with closing(sqlite3.connect(embedded_database())) as database, database:
        query = "select run_uuid from runs where experiment_id = ?"
        originals = [row[0] for row in database.execute(query, [store.experiment(suite.name)])]
        for number in range(STORED_RUNS - len(originals)):
            for table in ("runs", "tags", "params", "metrics", "latest_metrics"):
                columns = [row[1] for row in database.execute(f"pragma table_info({table})")]
                chosen = ", ".join(f"'{number:032x}'" if column == "run_uuid" else f'"{column}"' for column in columns)
                original = originals[number % len(originals)]
                database.execute(f"insert into {table} select {chosen} from {table} where run_uuid = ?", [original])
    return len(events)


def main() -> int:
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["BITWATCH_HOME"] = str(Path(scratch, "home"))
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        suite, result = real_result(Path(scratch))
        store = Store()
        night(suite, result)  # imports, and the first use of each table
        floor, new = cpu_ms_a_cell(lambda: bare_runs(store, result)), cpu_ms_a_cell(lambda: night(suite, result))
        events = age(store, suite, result)
        old = cpu_ms_a_cell(lambda: night(suite, result))
        os.environ["BITWATCH_HOME"] = str(Path(scratch, "another home"))
        evaluated = result_of_many_cases(Path(scratch, "set"))
        many = cpu_ms_a_cell(lambda: night(suite, evaluated))
    print(f"CPU ms a cell, as the median of {NIGHTS} nights of {CELLS} cells. A bare MLflow run takes {floor:.0f}.")
    print(f"A new store: {new:.0f} (target {MOST_MS}), which is {new / floor:.1f} times the bare run")
    print(f"{STORED_RUNS:,} runs and {events} alert events: {old:.0f}, {old / new:.2f} times (target {MOST_GROWTH})")
    print(f"A new store, {CASES} cases a cell: {many:.0f} (target {MOST_MS}), {many / floor:.1f} times the bare run")
    return int(max(new, many) > MOST_MS or old > MOST_GROWTH * new)


if __name__ == "__main__":
    sys.exit(main())
