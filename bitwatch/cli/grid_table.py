"""A sweep as text for people: what needs saying, a row for each candidate, and the recommendation last."""

from collections import defaultdict
from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from bitwatch.cli.tables import COLOURS, failure_lines, print_table
from bitwatch.cli.terminal import printable
from bitwatch.flows.outcome import Outcome
from bitwatch.probes.errors import listing
from bitwatch.probes.grid.details import GridDetails
from bitwatch.probes.result import Result, Status
from bitwatch.probes.runtimes.tenstorrent.placement import Placement, sizes_in_words


def print_sweep(outcome: Outcome) -> None:
    cells: dict[str, list[str]] = defaultdict(list)
    for result in outcome.results:
        if result.status is not Status.PLANNED and (result.cell == "base" or result.status is not Status.IDENTICAL):
            lines = [f"{result.status}. {result.reason}", *(f"  {each}" for each in result.cause_in_words[2:])]
            cells["\n".join(lines + failure_lines(result))].append(result.cell)
        for finding in result.findings:
            if finding.kind not in ("fastest", "grid"):  # the summary and the table show those
                cells[f"warning: {finding.message}"].append(result.cell)
    for text, names in cells.items():
        print(printable(f"{listing(names)}: {text}"))
    print_table(_table(outcome.results))
    for summary in outcome.summaries:
        print(printable(summary.message))


def _row(result: Result) -> dict[str, str]:
    details = GridDetails.read(result.details)
    shards = (details.slices[0].output or Placement()) if details.slices else details
    found = result.comparisons[0] if result.comparisons else None
    differing = details.chain.differing if details.chain else None
    return {
        "Differing": _shown(found and found.differing, ","),
        "Largest": _shown(found and found.max_abs_error, ".3g"),
        "Shard": sizes_in_words(shards.shard_shape),
        "Grid": sizes_in_words(shards.grid),
        "Major": (shards.orientation or "").removesuffix("_major"),
        "Slices": str(len(details.slices) or ""),
        "L1 bytes": _shown(details.peak_l1_bytes, ","),
        "DRAM ms": _shown(result.timings.get("latency_ms"), ".3g"),
        "Chain ms": _shown(result.timings.get("chain_latency_ms"), ".3g"),
        "Chain bits": "" if differing is None else f"{differing:,} differ" if differing else "same",
    }


def _shown(value: object, form: str) -> str:
    return "" if value is None else format(value, form)


def _table(results: Sequence[Result]) -> Table:
    table = Table("Cell", "Status", box=box.SIMPLE_HEAD, padding=(0, 1), collapse_padding=True)
    rows = [_row(result) for result in results]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    for result, row in zip(results, rows, strict=True):
        status = Text(result.status_in_words, COLOURS[result.exit_code])
        table.add_row(Text(printable(result.cell)), status, *(row[heading] or "-" for heading in headings))
    return table
