"""What only some families' results hold, as text for people. Each function gives no lines for the others."""

from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.result import Result

MOST_BLOCKS_SHOWN = 32


def replay_lines(result: Result) -> list[str]:
    if result.family != "replay":
        return []
    from bitwatch.probes.replay.records import ReplayDetails

    lines, details = [], ReplayDetails.read(result.details)
    for each in details.blocks[:MOST_BLOCKS_SHOWN]:
        counts = f"{each.differing:,} of {each.elements:,} elements differ, by up to {each.max_ulp:,} ULP"
        said = f"{each.status}, {counts if each.differing else f'{each.elements:,} elements'}"
        lines.append("  block {},{},{}: {}".format(*each.block, said if each.status else "stores nothing"))
    if len(details.blocks) > MOST_BLOCKS_SHOWN:
        lines.append("  No other block is worse. --json lists more.")
    for record in details.watch:
        lines.append("  line {}, block {},{},{}, thread {},{},{}".format(record.line, *record.block, *record.thread))
        if record.hit > 1:
            lines[-1] += f", hit {record.hit:,}"
        for name, readings in record.registers.items():
            values = "  ".join(f"{kind} {value}" for kind, value in readings.items() if kind != "bits")
            lines.append(f"    {name} = {readings['bits']}  {values}")
    if "simulation_ms" in result.timings:
        work = f"{result.measures['statements']:,.0f} statements"
        lines.append(f"  simulated {work} in {result.timings['simulation_ms'] / 1000:.2f} s")
    return lines


def sweep_lines(result: Result) -> list[str]:
    if result.family != "ort":
        return []
    from bitwatch.probes.ort.records import OrtDetails

    return [
        f"  at {one_line(feed.name, 100)}: {feed.latency_ms:.3g} ms, against the baseline's "
        f"{feed.baseline_latency_ms:.3g} ms ({feed.latency_ratio:.2f}x)"
        for feed in OrtDetails.read(result.details).feeds
        if feed.latency_ms and feed.baseline_latency_ms and feed.latency_ratio
    ]


def program_lines(result: Result) -> list[str]:
    if result.family != "pte":
        return []
    from bitwatch.probes.pte.details import PteDetails

    lines = []
    for role, side in PteDetails.read(result.details).summary.items():
        calls = f"{side.delegate_calls:,} delegate call{'' if side.delegate_calls == 1 else 's'}"
        lines.append(
            f"  {role}: {side.ops:,} ops, {side.delegated_ops:,} of them in {calls}; "
            f"{side.constants_in_other:,} of {side.constants:,} constants are byte-identical in the other"
        )
        if side.op_types_only_here:
            names = (one_line(name, 100) for name in side.op_types_only_here)
            lines.append(f"    op types only here: {listing(names, 20)}")
        lines += [f"    signature only here: {one_line(text, 200)}" for text in side.signatures_only_here[:6]]
        if len(side.signatures_only_here) > 6:
            lines[-1] += f" (and {len(side.signatures_only_here) - 6} more)"
    return lines
