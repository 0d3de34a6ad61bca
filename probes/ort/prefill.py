"""A generated KV cache from the baseline's own prefill. Random values are unlike any that a model meets."""

import contextlib
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bitwatch.probes.cases.case import Case
from bitwatch.probes.cases.stored import Spool, Stored, StoredTensors
from bitwatch.probes.errors import Failure, UserError
from bitwatch.probes.ort.dimensions import Role, role_of
from bitwatch.probes.ort.feeds import Feeds
from bitwatch.probes.ort.graph import Graph
from bitwatch.probes.ort.session import OrtSession, Setup
from bitwatch.probes.result import Finding

_TENSE = re.compile(r"(past|present)(_key_values?)?|^(new|next|updated|in|out|input|output)_|_(new|in|out)$")
Caches = dict[int, dict[str, Stored]]


def cache_outputs(graph: Graph) -> dict[str, str]:
    """For each input that is a cache, the output that holds its next value."""
    outputs = {_stem(name): name for name in graph.outputs}
    caches = [name for name, port in graph.inputs.items() if role_of(port) in (Role.CACHE, Role.CROSS_CACHE)]
    return {name: outputs[_stem(name)] for name in caches if _stem(name) in outputs}


def _stem(name: str) -> str:
    return re.sub(r"[\W_]+", " ", _TENSE.sub("", name.lower())).strip()


class Prefills:
    """For one job, in which cells with the same inputs share one prefill."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._done: dict[tuple[str, str], Caches | None] = {}

    def filled(self, feeds: Feeds, baseline: Setup) -> Feeds:
        if not feeds.prefills or not cache_outputs(baseline.model.graph):
            return feeds
        if (key := (baseline.model.sha256, feeds.key)) not in self._done:
            self._done[key] = self._run(feeds, baseline)
        if (caches := self._done[key]) is not None:
            try:
                return _with_caches(feeds, caches)
            except UserError:  # the candidate's type cannot hold them
                pass
        message = "The baseline could not fill the KV cache itself, so the cache holds random values."
        return replace(feeds, findings=[*feeds.findings, Finding(kind="inputs", message=message)])

    def _run(self, feeds: Feeds, baseline: Setup) -> Caches | None:
        """None unless each of the cell's own cases gets its cache. A variant may go without."""
        sources, caches = cache_outputs(baseline.model.graph), Caches()
        # If the cell's own cases fail too, its verdict says how.
        with contextlib.suppress(Failure), OrtSession(baseline, self._scratch) as session:
            session.load(profile=None)
            for number, calls in feeds.prefills.items():
                with contextlib.suppress(Failure):
                    if _can_stand_in(cache := _prefill(session, calls, sources), feeds.baseline[number]):
                        caches[number] = cache
        return caches if feeds.prefills.keys() - caches.keys() <= feeds.added.keys() else None


def _prefill(session: OrtSession, calls: Sequence[StoredTensors], sources: Mapping[str, str]) -> dict[str, Stored]:
    cache: dict[str, Stored] = {}
    for call in calls:
        session.feed(StoredTensors(call.files | cache))
        outputs = session.run("filling its KV cache").files
        # After its first call, a merged decoder gives the encoder's keys and values back empty.
        cache |= {name: outputs[output] for name, output in sources.items() if all(outputs[output].shape)}
    return cache


def _can_stand_in(cache: Mapping[str, Stored], case: StoredTensors) -> bool:
    """A cache of NaN would make both sides' outputs NaN, and so hide any difference."""
    return bool(cache) and all(
        name in case and each.shape == case.files[name].shape and np.isfinite(each.read()).all()
        for name, each in cache.items()
    )


def _with_caches(feeds: Feeds, caches: Caches) -> Feeds:
    filled = replace(feeds, baseline=Spool(feeds.folder), candidate=Spool(feeds.folder), prefills={})
    # No model meets a random cache.
    filled.added = {
        at: "edge" if at in feeds.prefills and at not in caches else kind for at, kind in feeds.added.items()
    }
    for number, (left, right) in enumerate(zip(feeds.baseline, feeds.candidate, strict=True)):
        own = feeds.stored(Case(StoredTensors(caches.get(number, {}))))
        filled.baseline.append(StoredTensors(left.files | own[0].files))
        filled.candidate.append(StoredTensors(right.files | own[1].files))
    # Of how they were made, not of their bits: a new baseline release must not read as new inputs.
    if caches.keys() - feeds.added.keys():
        filled.sha256 = hashlib.sha256(f"{feeds.sha256} prefilled".encode()).hexdigest()
    return filled
