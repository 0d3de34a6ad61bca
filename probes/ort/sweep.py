"""A time for each size of a sweep."""

from collections.abc import Mapping

from bitwatch.probes.ort.records import OrtDetails
from bitwatch.probes.result import Finding, Result, as_json
from bitwatch.probes.runtimes import speed


def add_sweep(result: Result, timed: Mapping[int, list[speed.Pair]], limit: float | None) -> int:
    """`timed` is by the case's number. Returns that of the size at which the candidate does worst."""
    feeds = OrtDetails.read(result.details).feeds
    figures = {number: speed.timings(pairs) for number, pairs in timed.items() if pairs}
    for number, own in figures.items():
        feed = feeds[number]
        feed.latency_ms, feed.baseline_latency_ms = own["latency_ms"], own["baseline_latency_ms"]
        feed.latency_ratio = own["latency_ratio"]
        feed.latency_ratio_low, feed.latency_ratio_high = own["latency_ratio_low"], own["latency_ratio_high"]
        # The last size gives the result's own timings, which have been held to the limit.
        if limit and number < max(timed) and (too_slow := speed.is_too_slow(timed[number], limit)) is not False:
            measured = f"At {feed.name}, the candidate's time against the baseline's is {speed.ratio_in_words(own)}"
            if too_slow:
                result.too_slow = True
                result.findings.append(Finding(kind="slowdown", message=f"{measured}: over max_slowdown = {limit:g}."))
            else:
                result.speed_unverified = True
                message = f"{measured}, which leaves max_slowdown = {limit:g} inconclusive. Try a quieter machine."
                result.findings.append(Finding(kind="timing", message=message))
    result.details |= as_json(OrtDetails(feeds=feeds))
    return max(figures, key=lambda number: figures[number]["latency_ratio"], default=-1)
