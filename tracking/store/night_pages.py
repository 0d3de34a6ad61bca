"""Each night's summary in MLflow: a run with one HTML artifact, apart from the runs that are cells."""

from collections import Counter
from collections.abc import Sequence

from mlflow.entities import Metric

from bitwatch.probes.result import FORMAT, Result
from bitwatch.tracking.store.client import Store, storable
from bitwatch.tracking.store.records import NIGHTS_EXPERIMENT, Night
from bitwatch.tracking.store.runs import MAX_RUN_NAME_LENGTH

FILE, _TAG = "summary.html", "bitwatch.summary_of"


def log_night_page(store: Store, night: Night, results: Sequence[Result], page: str) -> None:
    """A night that is gathered again replaces its page."""
    experiment, when = store.experiment(NIGHTS_EXPERIMENT), int(1000 * night.started_at)
    earlier = store.search([experiment], f"tags.`{_TAG}` = '{night.id}'", most=1)
    tags = {_TAG: night.id, "bitwatch.format": str(FORMAT)}
    name = storable(f"{night.suite} / {night.label}", MAX_RUN_NAME_LENGTH)
    counts = Counter(result.status.value for result in results)
    with store.failing_clearly():
        run_id = (earlier[0] if earlier else store.client.create_run(experiment, when, tags, name)).info.run_id
        store.client.log_batch(run_id, [Metric(f"cells.{status}", count, when, 0) for status, count in counts.items()])
        store.client.log_text(run_id, page, FILE)
        store.client.set_terminated(run_id)
