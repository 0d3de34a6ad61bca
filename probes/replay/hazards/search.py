"""The search for a launch's hazards, which may take more than one run of it."""

from collections.abc import Callable

import numpy as np

from bitwatch.probes.replay.executor.program import Program
from bitwatch.probes.replay.hazards.detector import HazardCheck
from bitwatch.probes.replay.hazards.masking import Monitors, real_hazards
from bitwatch.probes.replay.hazards.synchronisation import MOST_RELEASES
from bitwatch.probes.replay.machine.faults import Site, Stop
from bitwatch.probes.replay.machine.memory import LaunchState
from bitwatch.probes.replay.records import Hazard

Outcome = tuple[LaunchState, Stop | None]
_SPARE_STEPS = 20_000


def find_hazards(
    program: Program, run: Callable[[Monitors], Outcome], rerun: Callable[[Monitors, float], Outcome]
) -> tuple[list[Hazard], Stop | None]:
    """`run` is the launch itself. `rerun` starts from the capture again, with a cap on its steps.

    Gives also why the launch or the search stopped, if either did.
    """
    check = HazardCheck(program, keeps_all_reads=False)
    state, stop = run(check.monitor)
    if check.must_start_again:
        check = HazardCheck(program, keeps_all_reads=True)
        state.notes |= rerun(check.monitor, np.inf)[0].notes
    check.shadows.clear()

    def changes_outcome(monitors: Monitors) -> bool:
        other, stopped = rerun(monitors, _SPARE_STEPS + 4 * max(state.most_steps, state.proven_steps))
        return stopped is not None or _differ(state, other)

    hazards = real_hazards(check.report, None if stop else changes_outcome)
    races = [each for each in hazards if each.kind == "race"]
    if races and check.words.releases > MOST_RELEASES:
        return [each for each in hazards if each not in races], stop or _undecided(races[0])
    return hazards, stop


def _differ(first: LaunchState, second: LaunchState) -> bool:
    ours, theirs = ([*each.memory.regions, *each.surfaces.values()] for each in (first, second))
    return any(
        (one.marks is not None or other.marks is not None) and not np.array_equal(one.data, other.data)
        for one, other in zip(ours, theirs, strict=True)
    )


def _undecided(race: Hazard) -> Stop:
    at = race.sites[-1]
    message = (
        f"The kernel makes over {MOST_RELEASES:,} releases, which is too many to tell whether PTX line {at.ptx_line} "
        "races. Run fewer --blocks, or use --hazards off."
    )
    return Stop("unsupported", message, Site(at.ptx_line, at.ptx, at.source_line, at.block, at.thread))
