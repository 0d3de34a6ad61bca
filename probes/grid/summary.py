"""What a sweep recommends."""

from collections.abc import Sequence

from bitwatch.probes.errors import listing
from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.grid.details import GridDetails
from bitwatch.probes.result import Result, Status, Summary


def summaries(results: Sequence[Result]) -> list[Summary]:
    """One for each ttnn that has something to recommend."""
    by_side, found = grouped(results, lambda each: each.cell_parts.get("runtime")), []
    for some in by_side.values():
        if summary := _fastest(some) or _untimed(some):
            if len(by_side) > 1:
                summary.message = f"On ttnn {some[0].facts.get('candidate_version')}: {summary.message}"
            found.append(summary)
    return found


def _fastest(results: Sequence[Result]) -> Summary | None:
    timed = [each for each in results if each.status is Status.IDENTICAL and "latency_ms" in each.timings]
    if not timed:
        return None
    best = min(timed, key=lambda each: each.timings["latency_ms"])
    message = f"The fastest candidate with the bits of base is {best.cell}: {best.timings['latency_ms']:.3g} ms a call"
    if best.cell != "base" and (ratio := best.timings.get("latency_ratio")):
        message += f", {ratio:.2f} of base's time"
    chains = [
        each for each in timed if "chain_latency_ms" in each.timings and each.measures.get("chain_differing") == 0
    ]
    chain = min(chains, key=lambda each: each.timings["chain_latency_ms"], default=None)
    if chain:
        message += f". As an L1 chain it is {chain.cell}: {chain.timings['chain_latency_ms']:.3g} ms"
    config = GridDetails.read(best.details).config
    return Summary(
        probe=best.probe,
        kind="fastest",
        message=f"{message}. For {best.cell}:\n{config}",
        cells=[best.cell],
        details={"cell": best.cell, "config": config, "chain_cell": chain and chain.cell},
    )


def _untimed(results: Sequence[Result]) -> Summary | None:
    if same := [each.cell for each in results if each.status is Status.IDENTICAL]:
        kind, cells = "identical", same
        message = f"These have the bits of base: {listing(same, 24)}. None was timed, so none is named the fastest."
    elif planned := [each for each in results if each.status is Status.PLANNED]:
        kind, cells = "plan", [each.cell for each in planned]
        tight = sum(any(finding.kind == "stock_card" for finding in each.findings) for each in planned)
        message = f"{len(planned)} of {len(results)} candidates fit the mock device"
        if tight:
            message += f", {tight} of them on more cores than a stock card leaves free"
        message += ". Their bits and times need a card."
    else:
        return None
    return Summary(probe=results[0].probe, kind=kind, message=message, cells=[], details={"cells": list(cells)})
