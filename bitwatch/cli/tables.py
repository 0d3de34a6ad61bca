"""An outcome as text for people."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bitwatch.cli.family_lines import program_lines, replay_lines
from bitwatch.cli.terminal import print_json, printable
from bitwatch.flows.outcome import Outcome
from bitwatch.probes.errors import listing
from bitwatch.probes.result import Comparison, Details, Result
from bitwatch.probes.runtimes.speed import ratio_in_words
from bitwatch.tracking.alerts.messages import entries

_SUMMARIES = ("parts_verdict", "fastest")
COLOURS = {0: "green", 1: "bold red", 3: "yellow"}
MOST_TENSORS = 20
MOST_IN_FULL = 3  # a decoder has two outputs a layer, which would bury the verdict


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
            + (_profile_lines(result) + tensor_lines(result.comparisons) if tensors else [])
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
    failure = Details.read(result.details).failure
    if not (failure and failure.stderr_tail):
        return []
    tail = failure.stderr_tail.splitlines()[-8:]
    return [f"  the {failure.side}'s standard error ends:", *(f"    {line[:300]}" for line in tail)]


def _profile_lines(result: Result) -> list[str]:
    details, lines = Details.read(result.details), []
    for role, times in details.op_time_ms.items():
        nodes = [f"{sum(ops.values())} nodes on {where}" for where, ops in details.placement.get(role, {}).items()]
        slowest = listing((f"{op} {ms:.3g} ms" for op, ms in times.items()), most=3)
        if times:
            lines.append(f"  {role}: {f'{listing(nodes)}; ' if nodes else ''}profiled time by op: {slowest}")
    return lines


def tensor_lines(comparisons: Sequence[Comparison]) -> list[str]:
    worst_first = sorted(comparisons, key=lambda each: -each.status.severity)
    lines = [line for each in worst_first[:MOST_IN_FULL] for line in _one_tensor(each)]
    lines += [_one_tensor(each)[0] for each in worst_first[MOST_IN_FULL:MOST_TENSORS]]
    if len(comparisons) > MOST_TENSORS:
        lines.append(f"  and {len(comparisons) - MOST_TENSORS} more, none of them worse; --json has all")
    return lines


def _one_tensor(each: Comparison) -> list[str]:
    kind = f"{each.dtype} {each.shape}" if each.dtype else f"{each.candidate_dtype} {each.candidate_shape}"
    lines = [f"  {each.label}, {kind}: {each.status}, {each.reason}"]
    if each.differing and each.ulp_histogram:
        bins = ", ".join(f"{ulp if ulp < 9 else 'above 8'}: {n:,}" for ulp, n in enumerate(each.ulp_histogram) if n)
        lines += [
            f"    bits flipped {each.bits_flipped:,}; NaN mismatches {each.nan_mismatches:,}; "
            f"infinity mismatches {each.inf_mismatches:,}; worst element at {each.worst_index}",
            f"    largest error {_number(each.max_abs_error)} absolute, {_number(each.max_rel_error)} relative; "
            f"cosine {_number(each.cosine, 9)}; mean magnitude {_number(each.baseline_mean_abs)} "
            f"against {_number(each.candidate_mean_abs)}",
            f"    elements by ULP distance: {bins or 'none'}",
        ]
    return lines


def _number(value: float | None, digits: int = 4) -> str:
    return "undefined" if value is None else f"{value:.{digits}g}"
