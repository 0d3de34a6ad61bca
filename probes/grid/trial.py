"""Measuring one candidate: its output, its shards, its time and its L1."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from bitwatch.probes.errors import Failure
from bitwatch.probes.grid.candidates import Candidate
from bitwatch.probes.grid.config import config_source
from bitwatch.probes.grid.session import Refusal, Session
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.runtimes.host_lock import host_lock

# A layout does not suit the device if ttnn says one of these, nor the conv if an op or a tensor's layout refuses its
# arguments. Any other error, such as one from the compiler or from dispatch, is a fault.
_NO_ROOM = re.compile("Out of Memory|beyond max L1 size|clash with L1 buffers|Invalid shard grid", re.IGNORECASE)
_CHECKS_OF_ARGUMENTS = re.compile(r"/operations/|/tensor/(\w+/)*\w*(layout|spec)\w*\.cpp")


@dataclass
class Trial:
    """From DRAM to DRAM, or as a chain in L1. It keeps what was measured before a failure."""

    placement: dict[str, Any] | None = None
    """None if the conv never ran."""
    output: Array | None = None
    replays_ms: list[float] = field(default_factory=list)
    peak_l1_bytes: int | None = None
    convs: list[dict[str, Any]] = field(default_factory=list)
    """The shards of each slice's input and output."""
    misfit: str | None = None
    failure: Failure | None = None
    gaps: dict[str, str] = field(default_factory=dict)
    """Why it has no `timing` or no `l1`."""

    @property
    def latency_ms(self) -> float | None:
        return min(self.replays_ms, default=None)


def run_trial(session: Session, candidate: Candidate, chained: bool = False, timed: bool = True) -> Trial:
    trial = Trial()
    try:
        session.open()
        try:
            _compute(session, candidate, chained, trial)
        except Refusal as refusal:
            if not (_NO_ROOM.search(refusal.reason) or _CHECKS_OF_ARGUMENTS.search(refusal.check)):
                raise
            trial.misfit = refusal.reason
        else:
            _measure(session, trial, timed)
        session.ask("releasing its tensors", "release")
    except Failure as failure:
        trial.failure = failure
    if trial.failure:
        session.close()
    return trial


def _compute(session: Session, candidate: Candidate, chained: bool, trial: Trial) -> None:
    file = session.folder / "output.npy" if session.target.computes else None
    config = config_source(session.spec, candidate)
    doing = "running the chain" if chained else "running the conv"
    reply = session.ask(doing, "compute", config=config, chained=chained, file=file and str(file))
    trial.placement, trial.output = reply["placement"], _read(file, session.spec.dtype) if file else None


def _measure(session: Session, trial: Trial, timed: bool) -> None:
    if timed and session.spec.timing and session.target.gives_times:
        try:
            with host_lock():
                trial.replays_ms = session.ask("timing it", "trace", calls=session.spec.trace_calls)["ms"]
        except Refusal as refusal:
            trial.gaps["timing"] = refusal.reason
    try:
        reply = session.ask("measuring its memory", "memory_use")
        trial.peak_l1_bytes, trial.convs = reply["peak"], reply["convs"]
    except Refusal as refusal:
        trial.gaps["l1"] = refusal.reason
    if session.target.computes:
        session.ask("running it on a blank input", "scrub")


def _read(file: Path, dtype: str) -> Array:
    """In the device's type, so that ULPs are its own. Every bfloat8_b is a bfloat16."""
    values: Array = np.load(file)
    file.unlink()
    if dtype == "float32" or (values.view(np.uint32) & 0xFFFF).any():
        return values
    upper_halves: Array = (values.view(np.uint32) >> 16).astype(np.uint16).view(ml_dtypes.bfloat16)
    return upper_halves
