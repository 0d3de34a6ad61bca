"""The shards that really came out: as details, as words, and as a likely cause."""

from collections.abc import Iterator
from typing import Any

from pydantic import JsonValue

from bitwatch.probes.grid.candidates import Candidate
from bitwatch.probes.grid.trial import Trial
from bitwatch.probes.result import Finding
from bitwatch.probes.runtimes.tenstorrent.target import Target

_PLACEMENT = ("memory", "sharding", "shard_shape", "grid", "cores", "orientation")


def details(trial: Trial, is_sliced: bool) -> dict[str, Any]:
    """A sliced conv's output lies in DRAM, and has no shards of its own."""
    found = {key: (trial.placement or {}).get(key) for key in _PLACEMENT}
    if trial.convs:
        found |= {"slices": trial.convs} if is_sliced else {"input": trial.convs[0]["input"]}
    return found | {"peak_l1_bytes": trial.peak_l1_bytes}


def in_words(trial: Trial) -> str:
    placement, count = trial.placement or {}, len(trial.convs)
    shards = placement if "grid" in placement else trial.convs[0]["output"] if count else None
    parts = [] if "grid" in placement else [f"in {count} slice{'s' * (count > 1)}" if count else "through DRAM"]
    if shards:
        parts.append(f"with output shards of {shards['shard_shape']} on {_named(shards['grid'])}")
        parts.append(shards["orientation"].replace("_", " "))
    if trial.peak_l1_bytes is not None:
        parts.append(f"and {trial.peak_l1_bytes:,} bytes of L1 a core")
    return ", ".join(parts)


def findings(candidate: Candidate, trial: Trial, target: Target) -> Iterator[Finding]:
    if trial.placement is None:
        return
    came_out = trial.placement.get("grid")
    if candidate.grid and came_out and tuple(came_out) != candidate.grid:
        yield Finding(kind="grid", message=f"It asks for {_named(candidate.grid)}, and came out on {_named(came_out)}.")
    grids = [each for each in (candidate.grid, came_out, *(shards["grid"] for shards in _all_shards(trial))) if each]
    if (board := target.board) and grids:
        needed = [max(sides) for sides in zip(*grids, strict=True)]
        if not board.leaves_free(needed):
            there = "Expect it not to fit there" if candidate.grid else "ttnn will choose another grid there"
            message = (
                f"It takes {_named(needed)} cores, but a stock {board.name} leaves only {_named(board.free_cores)}"
            )
            yield Finding(kind="stock_card", message=f"{message} free. {there}.")


def cause_of_difference(trial: Trial, base: Trial) -> dict[str, JsonValue]:
    ours, theirs = _channels_a_shard(trial), _channels_a_shard(base)
    summary: list[JsonValue] = [f"It ran {in_words(trial)}.", f"base ran {in_words(base)}."]
    if not ours or not theirs or ours == theirs:
        return {"summary": summary}
    summary.append(
        f"The likely cause: a core holds {ours} input channels where base's holds {theirs}, so products are summed "
        "in other groups, and round differently."
    )
    return {"summary": summary, "input_channels_a_core": [theirs, ours], "key": f"channels {theirs} to {ours}"}


def _all_shards(trial: Trial) -> list[dict[str, Any]]:
    return [shards for conv in trial.convs for shards in conv.values() if shards]


def _channels_a_shard(trial: Trial) -> int | None:
    shards = trial.convs[0]["input"] if trial.convs else None
    return shards and shards["shard_shape"][1]


def _named(grid: Any) -> str:
    return "x".join(map(str, grid))
