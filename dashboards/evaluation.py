"""How a run's input cases fared: the worst of them, and what each side wrote."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from bitwatch.dashboards.blocks import Badge, Block, Heading, Line, Quote, Table, Text
from bitwatch.probes.cases.effect import (
    effect_in_words,
    has_changed,
    parting_in_words,
    percent,
    shared_start,
    worst_texts_first,
)
from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.result import CaseRow, Details, Result, Status, TextPair

FEW, MOST_OPEN, MOST_ROWS = 3, 10, 100
MOST_LETTERS = 2000

Row = TypeVar("Row")


def evaluation_blocks(result: Result) -> Iterator[Block]:
    details = Details.read(result.details)
    if effect := effect_in_words(result):
        yield Text(" ".join(effect))
    if dataset := details.dataset:
        about = f"Cases: {dataset.cases:,}, from {listing(dataset.sources)} (SHA-256 {dataset.sha256[:8]})."
        yield Text(about, "quiet")
    if details.texts:
        yield Heading("Generated texts, worst first", 3)
        yield from _folded(worst_texts_first(details.texts), _texts_table, "texts.json")
    if cases := [case for case in details.cases if case.status is not Status.IDENTICAL]:
        yield Heading("Worst cases", 3)
        yield from _folded(cases, _cases_table, "cases.json")


def worst_few(result: Result) -> Table | None:
    """For a page that many series share: the texts that changed, or else the cases that do not pass."""
    details = Details.read(result.details)
    if texts := [pair for pair in worst_texts_first(details.texts) if has_changed(pair)]:
        return _texts_table(texts[:FEW])
    cases = [case for case in details.cases if not case.status.agrees]
    return _cases_table(cases[:FEW]) if cases and result.measures.get("cases", 0) > 1 else None


def _folded(rows: Sequence[Row], table: Callable[[Sequence[Row]], Table], file: str) -> Iterator[Block]:
    yield table(rows[:MOST_OPEN])
    if later := rows[MOST_OPEN:MOST_ROWS]:
        yield replace(table(later), folded_as=f"The next {len(later)}")
    if len(rows) > MOST_ROWS:
        yield Text(f"There are more in the run's {file}.", "quiet")


def _cases_table(cases: Sequence[CaseRow]) -> Table:
    has_text = any(case.text is not None for case in cases)
    rows: list[list[Line]] = [
        [
            one_line(case.name, 100),
            Badge(case.status.value),
            *([Quote(_cut(case.text or ""))] if has_text else []),
            one_line(case.output or "", 100),
            _number(case.max_abs_error, 3),
            _number(case.cosine, 7),
            one_line(case.reason),
        ]
        for case in cases
    ]
    text = ["Text"] if has_text else []
    return Table(("Case", "Status", *text, "Worst output", "Its error", "Its cosine", "Reason"), rows)


def _texts_table(texts: Sequence[TextPair]) -> Table:
    rows: list[list[Line]] = []
    for pair in texts:
        shared = shared_start(pair)
        start = shared if len(shared) <= MOST_LETTERS else "…" + shared[-MOST_LETTERS:]
        sides = [Quote(start, _cut(text.removeprefix(shared))) for text in (pair.baseline, pair.candidate)]
        agreement = "" if pair.top1_agreement is None else percent(pair.top1_agreement)
        rows.append([Quote(_cut(pair.prompt)), *sides, parting_in_words(pair), _number(pair.kl_mean, 2), agreement])
    return Table(("Prompt", "Baseline", "Candidate", "Change", "Mean KL", "Top-1"), rows)


def _cut(text: str) -> str:
    return text if len(text) <= MOST_LETTERS else text[:MOST_LETTERS] + "…"


def _number(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}g}"
