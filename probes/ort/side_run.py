"""Running one side once, in a fresh process, for its outputs and its profile."""

import dataclasses
import functools
import hashlib
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from bitwatch.probes.cases.stored import StoredTensors
from bitwatch.probes.errors import Failure
from bitwatch.probes.ort.placement import Placement
from bitwatch.probes.ort.profile import Profile, read_profile
from bitwatch.probes.ort.session import Session, Setup, start_session
from bitwatch.probes.ort.side import CPU

Outputs = StoredTensors


@dataclass
class SideRun:
    setup: Setup
    folder: Path
    outcomes: list[Outputs | Failure] = field(default_factory=list)
    """One for each feed."""
    facts: dict[str, str] = field(default_factory=dict)
    profile: Profile | None = None
    location: Path | None = None
    """The folder that onnxruntime was imported from."""

    @functools.cached_property
    def fingerprint(self) -> str | None:
        hashes = [outcome.sha256() for outcome in self.outcomes if not isinstance(outcome, Failure)]
        return hashlib.sha256("".join(hashes).encode()).hexdigest() if hashes else None

    @property
    def placement(self) -> Placement | None:
        provider = self.setup.side.execution_provider.name
        return Placement(provider, self.profile.nodes, self.setup.model.graph) if self.profile else None


def run_side(setup: Setup, feed_count: int, scratch: Path) -> SideRun:
    run = SideRun(setup, Path(tempfile.mkdtemp(dir=scratch)))
    try:
        with start_session(setup, run.folder) as session:
            run.facts = {
                "version": session.version,
                "build_info": session.build_info,
                "available_providers": ", ".join(session.available_providers),
            }
            run.location = Path(session.location)
            session.load(profile=run.folder / "profile")
            for number in range(feed_count):
                run.outcomes.append(_run_feed(session, number, run.folder))
            if not isinstance(run.outcomes[-1], Failure):
                session.time_calls(1)  # a warm call, for the time by op
            run.profile = read_profile(session.end_profile())
            session.release()
    except Failure as failure:
        # Outputs from a process that then failed are not trusted, and have no profile to say who computed them.
        run.outcomes = [failure] * feed_count
    if (placement := run.placement) and placement.provider != CPU and not placement.ran_a_node:
        idle = Failure(setup.role, "unavailable", f"ran no node on {placement.provider}")
        if placement.fell_back:
            idle = dataclasses.replace(idle, message=f"{idle.message}: {placement.fallback_in_words()}")
        run.outcomes = [outcome if isinstance(outcome, Failure) else idle for outcome in run.outcomes]
    return run


def _run_feed(session: Session, number: int, folder: Path) -> Outputs | Failure:
    try:
        session.feed(number)
        return session.run(folder / f"outputs-{number}")
    except Failure as failure:
        if failure.kind == "died":
            raise
        return failure
