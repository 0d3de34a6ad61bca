"""What alerts and accepted baselines still need, which pruning must leave."""

import contextlib
from dataclasses import dataclass, field

from pydantic import ValidationError

from bitwatch.probes.files.ordering import grouped
from bitwatch.tracking.alerts.events import AlertEvent, Standing, accepted_news
from bitwatch.tracking.alerts.log import AlertLog, load_memory
from bitwatch.tracking.store.client import Store, StoreError
from bitwatch.tracking.store.recorder import Entry, waiting_entries
from bitwatch.tracking.store.runs import FIRST_KEPT, UNJUDGED, read_result

ACCEPTANCES_KEPT = 2
"""Of a series, so that the latest can still be undone."""


@dataclass
class Needs:
    store: Store
    alerts: list[AlertEvent]
    """The news of those that are open, accepted or muted."""
    accepted: list[AlertEvent]
    run_ids: set[str] = field(default_factory=set)
    result_ids: set[str] = field(default_factory=set)

    def is_reproducer_needed(self, name: str) -> bool:
        is_named = any(name in sentence for news in self.alerts for sentence in news.cause)
        return is_named or any(name.endswith(f"-{result_id[:8]}") for result_id in self.result_ids)

    def releases(self) -> set[str]:
        """Those that it takes to run the alerts' reproducers."""
        found = set[str]()
        for run_id in filter(None, (news.run_id for news in self.alerts)):
            with contextlib.suppress(StoreError):
                facts = read_result(self.store, run_id).facts
                found |= {value for key, value in facts.items() if key.endswith("_version")}
        return found

    def kept_files(self) -> set[str]:
        """The hashes of those that are a baseline, or may become one. Raises StoreError rather than miss any."""
        store, run_ids = self.store, {news.run_id for news in (*self.alerts, *self.accepted) if news.run_id}
        for condition in (FIRST_KEPT, UNJUDGED):
            run_ids |= {run.info.run_id for run in store.search(store.all_experiments(), condition)}
        results = [read_result(store, run_id) for run_id in run_ids]
        for file in waiting_entries():
            with contextlib.suppress(FileNotFoundError, ValidationError):
                results.append(Entry.model_validate_json(file.read_bytes()).result)
        return {sha256 for result in results for sha256 in result.kept_files.values()}


def read_needs(store: Store) -> Needs:
    events = [logged.event for logged in AlertLog(store).read()]
    by_topic = grouped(accepted_news(events), lambda news: (news.series, news.topic))
    accepted = [news for each in by_topic.values() for news in each[-ACCEPTANCES_KEPT:]]
    needs = Needs(store, [alert.news for alert in Standing(events).standing], accepted)
    for news in needs.alerts:
        needs.run_ids |= set(filter(None, (news.run_id, news.explained_in)))
        needs.result_ids |= {news.result_id} if news.result_id else set()
    for suite in store.experiment_names():
        for series in load_memory(store, suite, []).series.values():
            needs.result_ids.update(series.judged[-1:])
            for topic in series.topics.values():
                for outputs in filter(None, (topic.latest_outputs, *topic.accepted_outputs.values())):
                    needs.run_ids.update(outputs.run_ids)
    return needs
