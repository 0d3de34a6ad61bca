"""A night's summary. It has no script, so that MLflow's UI shows it without a copy of plotly.js for every night."""

import itertools
from collections import Counter
from collections.abc import Sequence

from bitwatch.dashboards.alerts import cause_lines, reproducer_in_mlflow, reproducer_run
from bitwatch.dashboards.blocks import AlertCard, Badge, Block, Heading, Line, Page, Piece, Table, Text
from bitwatch.dashboards.evaluation import worst_few
from bitwatch.dashboards.render import render
from bitwatch.dashboards.runs import speed_of, versions_of
from bitwatch.dashboards.theme import state_of, urgency
from bitwatch.probes.cases.effect import effect_in_words
from bitwatch.probes.errors import one_line
from bitwatch.probes.result import Result, Summary
from bitwatch.tracking.alerts.events import BAD_NEWS, AlertEvent
from bitwatch.tracking.store.records import Night, short_cell
from bitwatch.tracking.store.ui import run_page

MOST_WITH_CASES = 10


def night_page(
    night: Night, experiment: str, results: Sequence[Result], summaries: Sequence[Summary], events: Sequence[AlertEvent]
) -> str:
    def link(run_id: str | None) -> str | None:
        return run_page(experiment, run_id) if run_id else None

    def card(event: AlertEvent) -> AlertCard:
        run_id = reproducer_run(event)
        lines = cause_lines(event.cause, event.reason, reproducer_in_mlflow(experiment, run_id) if run_id else None)
        return AlertCard(event, lines, state="open" if event.event in BAD_NEWS else "over", run=link(event.run_id))

    ordered = sorted(results, key=lambda result: -urgency(state_of(result)))
    rows: list[list[Line]] = [
        [
            f"{result.probe} / {short_cell(result.cell)}",
            [Badge(state_of(result), link(result.run_id)), *(f" {waiver.how}" for waiver in result.waived)],
            versions_of(result.facts),
            speed_of(result.timings),
            " ".join([one_line(result.reason), *effect_in_words(result)]),
        ]
        for result in ordered
    ]
    blocks: list[Block] = [tally(list(map(state_of, ordered)))]
    if events:
        blocks += [Heading("Alerts of this night"), *map(card, events)]
    blocks += [Heading("Cells"), Table(("Cell", "Status", "Versions", "Time", "Reason"), rows)]
    blocks += [
        Text(f"{summary.probe}: {summary.message}", "code" if "\n" in summary.message else "") for summary in summaries
    ]
    worst = ((result, table) for result in ordered if (table := worst_few(result)))
    for result, table in itertools.islice(worst, MOST_WITH_CASES):
        blocks += [Heading(f"The worst of {result.probe} / {result.cell}", 3), table]
    return render(Page("summary.html", f"{night.suite}, night {night.label}", blocks))


def tally(states: Sequence[str]) -> Text:
    counts = Counter(sorted(states, key=lambda state: -urgency(state)))
    pieces: list[Piece] = [
        piece for state, count in counts.items() for piece in (Badge(state, None, f"{count} {state}"), " ")
    ]
    return Text(pieces, "legend")
