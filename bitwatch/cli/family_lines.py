"""What only some families' results hold, as text for people. Each function gives no lines for the others."""

from bitwatch.probes.replay.records import ReplayDetails
from bitwatch.probes.result import Result


def replay_lines(result: Result) -> list[str]:
    lines = []
    for record in ReplayDetails.read(result.details).watch:
        lines.append("  line {}, block {},{},{}, thread {},{},{}".format(record.line, *record.block, *record.thread))
        for name, readings in record.registers.items():
            values = "  ".join(f"{kind} {value}" for kind, value in readings.items() if kind != "bits")
            lines.append(f"    {name} = {readings['bits']}  {values}")
    if "simulation_ms" in result.timings:
        work = f"{result.measures['statements']:,.0f} statements"
        lines.append(f"  simulated {work} in {result.timings['simulation_ms'] / 1000:.2f} s")
    return lines


def program_lines(result: Result) -> list[str]:
    sides = result.details.get("summary") if result.family == "pte" else None
    if not isinstance(sides, dict):
        return []
    from bitwatch.probes.pte.diff.summary import SideSummary, summary_lines

    return [
        f"  {line}" for role, side in sides.items() for line in summary_lines(role, SideSummary.model_validate(side))
    ]
