"""An outcome as text for people."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bitwatch.cli.case_lines import case_lines
from bitwatch.cli.family_lines import program_lines, replay_lines, sweep_lines
from bitwatch.cli.terminal import print_json, printable
from bitwatch.flows.outcome import Outcome
from bitwatch.probes.cases.effect import effect_in_words
from bitwatch.probes.errors import listing
from bitwatch.probes.result import Details, Result
from bitwatch.probes.runtimes.speed import ratio_in_words
from bitwatch.tracking.alerts.messages import entries

_SAID_ELSEWHERE = ("parts_verdict", "fastest", "cases")
COLOURS = {0: "green", 1: "bold red", 3: "yellow"}
_TIMINGS = {
    "ttft_ms": "first token {:.3g} ms",
    "tokens_per_s": "{:,.1f} tokens/s",
    "latency_ms": "median {:.3g} ms",
    "latency_p90_ms": "p90 {:.3g} ms",
    "load_ms": "load {:,.0f} ms",
    "peak_memory_mb": "peak memory {:,.0f} MB",
}


def finish(
    outcome: Outcome, as_json: bool, tensors: bool = False, show: Callable[[Outcome], None] | None = None
) -> NoReturn:
    if as_json:
        print_json(outcome.model_dump(mode="json"))
    elif show:
        show(outcome)
    else:
        print_outcome(outcome, tensors)
    for warning in outcome.warnings:
        typer.echo(f"warning: {printable(warning)}", err=True)
    raise typer.Exit(outcome.exit_code)


def print_outcome(outcome: Outcome, tensors: bool = False) -> None:
    """The verdict first, and a table of the cells last, where the eye lands after a long run."""
    if len(outcome.results) > 1:
        print(_tally(outcome.results))
    for result in outcome.results:
        is_in_alert = any(alert.cause == result.cause_in_words for alert in outcome.alerts)
        print(printable("\n".join(_result_lines(result, tensors, with_cause=not is_in_alert))))
    for summary in outcome.summaries:
        print(printable(f"\n{summary.probe}: {summary.message}"))
    for entry in entries(outcome.alerts):
        print(printable(f"\n{entry}"))
    print_table(_table(outcome.results))


def _tally(results: Sequence[Result]) -> str:
    worst_first = sorted(results, key=lambda each: (each.exit_code != 1, each.exit_code != 3, -each.status.severity))
    counts = Counter(result.status_in_words for result in worst_first)
    return f"{len(results):,} cells: {'; '.join(f'{count:,} {status}' for status, count in counts.items())}."


def _result_lines(result: Result, tensors: bool, with_cause: bool) -> list[str]:
    """The verdict, what it means, the worst case, the cause, and then the times."""
    details = Details.read(result.details)
    findings = [each for each in result.findings if each.kind not in _SAID_ELSEWHERE and each.message != result.reason]
    lines = [f"{result.probe} / {result.cell}: {result.status_in_words}. {result.reason}"]
    rounding = [f"  {each.kind}: {each.message}" for each in findings if each.kind == "rounding"]
    lines += rounding
    if effect := effect_in_words(result, after_rounding=any("top-1" in line for line in rounding)):
        lines.append(f"  {' '.join(effect)}")
    if tensors:
        lines += program_lines(result) + replay_lines(result)
    lines += [f"  {each.kind}: {each.message}" for each in findings if each.kind != "rounding"]
    lines += case_lines(result, details, tensors) + failure_lines(result)
    lines += [f"  {waiver.how} by {waiver.by} (alert {waiver.alert}): {waiver.why}" for waiver in result.waived]
    unsaid = [sentence for sentence in result.cause_in_words if not any(sentence in line for line in lines)]
    if unsaid and with_cause:
        lines += ["  cause:", *(f"    {sentence}" for sentence in unsaid)]
    return lines + _timing_lines(result) + sweep_lines(result) + (_profile_lines(details) if tensors else [])


def print_table(table: Table) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a log file has no edge to wrap at
    console.print(table)


def _table(results: Sequence[Result]) -> Table:
    timed = any("latency_ms" in result.timings for result in results)
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("Probe", "Cell", "Status", "Differing", *(("Median", "Against baseline") if timed else ())):
        table.add_column(heading, overflow="fold", no_wrap=heading == "Status")
    for result in results:
        row = [
            Text(printable(result.probe)),
            Text(printable(result.cell)),
            Text(result.status_in_words, COLOURS[result.exit_code]),
            Text(_differing(result)),
        ]
        if "latency_ms" in (figures := result.timings):
            against = ratio_in_words(figures) if "latency_ratio" in figures else "-"
            row += [Text(f"{figures['latency_ms']:.3g} ms"), Text(against)]
        table.add_row(*row)
    return table


def _differing(result: Result) -> str:
    """Of many cases only the worst have their comparisons kept, so a count of elements would fall short."""
    if result.measures.get("cases", 0) > len({each.feed for each in result.comparisons}) > 0:
        return f"{result.measures['cases_failed']:,.0f} of {result.measures['cases']:,.0f} cases fail"
    differing = sum(each.differing for each in result.comparisons)
    elements = sum(each.elements for each in result.comparisons)
    return f"{differing:,} of {elements:,}" if result.comparisons else "-"


def _timing_lines(result: Result) -> list[str]:
    lines, figures = [], result.timings
    for role, prefix in (("baseline", "baseline_"), ("candidate", "")):
        if f"{prefix}load_ms" in figures:
            said = [form.format(figures[prefix + key]) for key, form in _TIMINGS.items() if prefix + key in figures]
            lines.append(f"  {role}: {', '.join(said)}")
    return lines


def failure_lines(result: Result) -> list[str]:
    failure = Details.read(result.details).failure
    if not (failure and failure.stderr_tail):
        return []
    tail = failure.stderr_tail.splitlines()[-8:]
    return [f"  the {failure.side}'s standard error ends:", *(f"    {line[:300]}" for line in tail)]


def _profile_lines(details: Details) -> list[str]:
    lines = []
    for role, times in details.op_time_ms.items():
        nodes = [f"{sum(ops.values())} nodes on {where}" for where, ops in details.placement.get(role, {}).items()]
        slowest = listing((f"{op} {ms:.3g} ms" for op, ms in times.items()), most=3)
        if times:
            lines.append(f"  {role}: {f'{listing(nodes)}; ' if nodes else ''}profiled time by op: {slowest}")
    return lines
