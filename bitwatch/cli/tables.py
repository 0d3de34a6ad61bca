"""An outcome as text for people."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bitwatch.cli.family_lines import profile_lines, program_lines, replay_lines
from bitwatch.cli.tensor_lines import tensor_lines
from bitwatch.cli.terminal import print_json, printable
from bitwatch.flows.outcome import Outcome
from bitwatch.probes.result import Result
from bitwatch.probes.runtimes.speed import ratio_in_words
from bitwatch.tracking.alerts.messages import entries

_SUMMARIES = ("parts_verdict", "fastest")
COLOURS = {0: "green", 1: "bold red", 3: "yellow"}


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
    """The particulars first and the table last, where the eye lands."""
    for result in outcome.results:
        lines = [f"{result.probe} / {result.cell}: {result.status}. {result.reason}"]
        lines += program_lines(result) + replay_lines(result) if tensors else []
        lines += [
            f"  {finding.kind}: {finding.message}" for finding in result.findings if finding.kind not in _SUMMARIES
        ]
        lines += (
            _timing_lines(result)
            + failure_lines(result)
            + (profile_lines(result) + tensor_lines(result.comparisons) if tensors else [])
        )
        lines += [f"  {waiver.how} by {waiver.by} (alert {waiver.alert}): {waiver.why}" for waiver in result.waived]
        unsaid = [sentence for sentence in result.cause_in_words if not any(sentence in line for line in lines)]
        if unsaid and not any(alert.cause == result.cause_in_words for alert in outcome.alerts):
            lines += ["  cause:", *(f"    {sentence}" for sentence in unsaid)]
        print(printable("\n".join(lines)))
    for summary in outcome.summaries:
        print(printable(f"\n{summary.probe}: {summary.message}"))
    for entry in entries(outcome.alerts):
        print(printable(f"\n{entry}"))
    print_table(_table(outcome.results))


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
        differing = sum(each.differing for each in result.comparisons)
        elements = sum(each.elements for each in result.comparisons)
        row = [
            Text(printable(result.probe)),
            Text(printable(result.cell)),
            Text(result.status_in_words, COLOURS[result.exit_code]),
            Text(f"{differing:,} of {elements:,}" if result.comparisons else "-"),
        ]
        if "latency_ms" in (figures := result.timings):
            against = ratio_in_words(figures) if "latency_ratio" in figures else "-"
            row += [Text(f"{figures['latency_ms']:.3g} ms"), Text(against)]
        table.add_row(*row)
    return table


def _timing_lines(result: Result) -> list[str]:
    figures = result.timings
    return [
        f"  {role}: median {figures[f'{prefix}latency_ms']:.3g} ms, p90 {figures[f'{prefix}latency_p90_ms']:.3g} ms, "
        f"load {figures[f'{prefix}load_ms']:,.0f} ms, peak memory {figures[f'{prefix}peak_memory_mb']:,.0f} MB"
        for role, prefix in (("baseline", "baseline_"), ("candidate", ""))
        if "load_ms" in figures
    ]


def failure_lines(result: Result) -> list[str]:
    failure = result.details.get("failure")
    if not isinstance(failure, dict) or not failure["stderr_tail"]:
        return []
    tail = str(failure["stderr_tail"]).splitlines()[-8:]
    return [f"  the {failure['side']}'s standard error ends:", *(f"    {line[:300]}" for line in tail)]
