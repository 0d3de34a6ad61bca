"""The baseline `accepted`: the outputs that a series last accepted, kept with their inputs in one zip file.

It moves only when someone accepts an alert. Were a passing night to move it, small steps could add up unseen.
"""

import hashlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from bitwatch.probes.cases.stored import Spool, Stored, StoredTensors
from bitwatch.probes.errors import Failure, Unavailable, UserError, listing
from bitwatch.probes.files.accepted import Series, nothing_accepted
from bitwatch.probes.files.local import link_or_copy, sha256_of
from bitwatch.probes.numerics.verdict import Verdict
from bitwatch.probes.ort.dimensions import fits
from bitwatch.probes.ort.feeds import Feeds
from bitwatch.probes.ort.graph import Graph
from bitwatch.probes.ort.other_sides.base import GivenRun, OtherSide
from bitwatch.probes.ort.rounding.pins import may_be_rounding, rounds_coarsely
from bitwatch.probes.ort.session import Kind, Setup
from bitwatch.probes.ort.side import Runtimes
from bitwatch.probes.ort.side_run import SideRun, run_side
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.result import Finding, Result, Status
from bitwatch.probes.runtimes.sides import ACCEPTED

FORMAT = 1
_FILE, _INDEX, _CASES = "outputs.zip", "index.json", "cases.jsonl"
KeptCase = tuple[str | None, Kind | None, StoredTensors, StoredTensors]
_NO_OUTPUTS = Failure("baseline", "unavailable", "has no accepted outputs for this case")


@dataclass(frozen=True)
class Record:
    """What a night kept. Its tensors' files are named by their content."""

    sha256: str
    facts: dict[str, str]
    """Of the side that made the outputs."""
    generated_with: str | None
    names: list[str | None]
    inputs: Spool[StoredTensors]
    outputs: Spool[StoredTensors]
    added: dict[int, Kind] = field(default_factory=dict)


class AcceptedOutputs(OtherSide):
    def __init__(self, series: Series | None, spec: OrtSpec, feeds: Feeds, runtimes: Runtimes, scratch: Path) -> None:
        """`self.feeds` are then the cases to run: tonight's, and after them any accepted ones that vouch for those."""
        self._series, self._runtimes, self._folder = series, runtimes, Path(tempfile.mkdtemp(dir=scratch))
        self._generated_with = None if feeds.dataset else _generator_keys(spec)
        files = (series and series.last_accepted("For outputs that you have stored, write outputs=PATH.")) or {}
        self.record = record = _read(files[_FILE], self._folder, feeds.folder) if _FILE in files else None
        self.feeds, self._tonights = feeds, list(range(len(feeds.names)))
        self._findings: list[Finding] = []
        self._kept: dict[str, str] = {}
        self._mark = ""
        self._numbers = {_key(case): number for number, case in enumerate(record.inputs)} if record else {}
        if record:
            self._choose_cases(record)
        self._matches = [self._numbers.get(_key(case)) for case in self.feeds.candidate]

    def _choose_cases(self, record: Record) -> None:
        feeds = self.feeds
        usable = [number for number, case in enumerate(record.inputs) if _takes(feeds.graphs[1], case)]
        own = [number for number in range(len(record.names)) if number not in record.added]
        if self._generated_with and self._generated_with == record.generated_with and set(own) <= set(usable):
            # Generated inputs follow the graph, so a re-export could otherwise change them, or lose its batches.
            self.feeds = _with_cases(feeds, record, range(len(record.names)), in_their_place=True)
            self._tonights = list(range(len(record.names)))
            return
        tonight = {self._numbers.get(_key(case)) for case in feeds.candidate}
        gone = [number for number in self._numbers.values() if number not in tonight and number in own]
        if any(_key(case) not in self._numbers for at, case in enumerate(feeds.candidate) if at not in feeds.added):
            # Or a model that broke on the night of new inputs would be accepted along with them.
            again = sorted(set(gone) & set(usable))
            self.feeds = _with_cases(feeds, record, again, in_their_place=False)
            self._tonights = [*range(len(feeds.names) - len(feeds.added)), *self.feeds.added]
            if len(again) < len(gone):
                self._note("The model no longer takes the accepted inputs, so nothing shows that its outputs held.")
        elif gone:
            self._note(f"Accepted cases that the inputs no longer have: {listing((record.names[n] for n in gone), 4)}.")

    def _note(self, message: str) -> None:
        self._findings.append(Finding(kind=ACCEPTED, message=message))

    def run(self, setup: Setup, scratch: Path) -> SideRun:
        record = self.record
        outcomes = (record.outputs[at] if record and at is not None else _NO_OUTPUTS for at in self._matches)
        facts = record.facts | {"outputs_sha256": record.sha256} if record else {}
        return GivenRun(setup, self._folder, Spool[StoredTensors | Failure](self._folder, outcomes), facts)

    def examine(self, setup: Setup, scratch: Path) -> str:
        return "The series' first night with alerts on keeps its outputs, and later nights are compared with those."

    def repeated(self, own: SideRun, other: SideRun, verdict: Verdict) -> SideRun | None:
        """The accepted release on tonight's model, if that gives the accepted bits. Stored outputs cannot be pinned."""
        side, sizes = other.setup.side, [each.error_size for each in verdict.comparisons if each.status.fails]
        if not (self.record and side.is_onnx_runtime and may_be_rounding([rounds_coarsely(other.setup.model)], sizes)):
            return None
        if (then := self.record.facts.get("version")) in (None, other.facts.get("version")):
            return None
        try:
            side = side.at_release(Version(Version(str(then)).public))
            setup = replace(other.setup, role="baseline", side=side, runtime=self._runtimes.resolve(side))
        except (InvalidVersion, UserError, Unavailable):  # it was someone's own build
            return None
        again = run_side(setup, self._folder)
        for accepted, *made in zip(own.outcomes, again.outcomes, other.outcomes, strict=True):
            hashes = [each.sha256() for each in made if not isinstance(each, Failure)]
            if not isinstance(accepted, Failure) and accepted.sha256() not in hashes:
                return None
        return replace(again, outcomes=own.outcomes)

    def review(self, verdict: Verdict, own: SideRun, other: SideRun) -> None:
        verdict.findings += self._findings
        # A variant that the model refuses is simply not kept.
        outcomes = (other.outcomes[at] for at in self._tonights if at not in self.feeds.added)
        failure = next((each for each in outcomes if isinstance(each, Failure)), None)
        unmatched = [at for at, match in enumerate(self._matches) if match is None]
        new = [
            self.feeds.names[at] or "inputs"
            for at in unmatched
            if at not in self.feeds.added or not isinstance(other.outcomes[at], Failure)
        ]
        if new:
            verdict.dropped = []
            verdict.withhold_pass(_NO_OUTPUTS.sentence)
        if self._series and failure is None and (new or verdict.status.fails):
            self._kept = self._series.keep({_FILE: self._write(other, verdict.status.fails)}, verdict.findings)
            self._mark = _mark_of(other, self.feeds)
        if not new or verdict.status.fails:
            return
        verdict.findings = [each for each in verdict.findings if _NO_OUTPUTS.message not in each.message]
        verdict.failure = failure
        if failure or self.record is None:
            verdict.reason = failure.sentence if failure else nothing_accepted("output", bool(self._kept))
            return
        agreed = sum(count for status, count in verdict.case_counts.items() if status.agrees)
        evidence = f"On {agreed:,} of the {len(self.record.names):,} accepted cases, the outputs still agree."
        verdict.reason = (
            f"The inputs have changed, and nothing is accepted for these cases: {listing(new, 4)}. {evidence} "
            "Accept this night's alert (bitwatch alerts accept) to make its outputs the baseline for the new ones."
        )

    def add_to(self, result: Result) -> None:
        result.kept_files = self._kept
        if self.record and (self._mark or result.status is Status.MISMATCH):
            # Against another baseline, the same figures tell of another change.
            result.marks.append(f"against {self.record.sha256[:16]}, {self._mark}")

    def _write(self, run: SideRun, has_failed: bool) -> Path:
        """Unless a change is what is to be accepted, the cases that have accepted outputs keep those."""
        record, setup = self.record, run.setup
        facts = run.facts | {"model_sha256": setup.model.sha256}
        if record and not has_failed and any(self._matches[number] is not None for number in self._tonights):
            facts = record.facts
        index = {"format": FORMAT, "facts": facts, "generated_with": self._generated_with}

        def cases() -> Iterator[KeptCase]:
            for number in self._tonights:
                at = self._matches[number]
                outputs = record.outputs[at] if record and at is not None and not has_failed else run.outcomes[number]
                if not isinstance(outputs, Failure):
                    yield self.feeds.names[number], self.feeds.added.get(number), setup.cases[number], outputs

        return _write(self._folder / _FILE, index, cases())


def _generator_keys(spec: OrtSpec) -> str:
    keys = [spec.seed, spec.dims, spec.shapes, spec.ranges, spec.kv_cache, spec.variants, spec.adds_edge_cases(False)]
    return json.dumps(keys, sort_keys=True)


def _key(inputs: StoredTensors) -> str:
    """The same in any order of the inputs."""
    listed = sorted((name, each.dtype, each.shape, each.file.name) for name, each in inputs.files.items())
    return hashlib.sha256(repr(listed).encode()).hexdigest()


def _takes(graph: Graph, inputs: StoredTensors) -> bool:
    return inputs.keys() <= graph.inputs.keys() and all(
        (each.dtype == port.dtype and (bool(port.items) or fits(port, each.shape)))
        if (each := inputs.files.get(name))
        else port.optional
        for name, port in graph.inputs.items()
    )


def _with_cases(feeds: Feeds, record: Record, numbers: Sequence[int], in_their_place: bool) -> Feeds:
    """These of the record's cases: in the place of tonight's, or between those and their variants."""
    kept = [(record.names[at], record.added.get(at), record.inputs[at]) for at in numbers]
    if not in_their_place:
        tonights = [(name, feeds.added.get(at), feeds.candidate[at]) for at, name in enumerate(feeds.names)]
        kept = sorted(
            [*tonights, *((f"accepted {name or 'inputs'}", None, case) for name, _, case in kept)],
            key=lambda each: bool(each[1]),
        )
    cases = Spool(feeds.folder, (case for _, _, case in kept))
    shapes = [
        {name: list(each.shape) for name, each in case.files.items()}
        for _, _, case in kept[: len(feeds.shapes) + len(numbers)]
    ]
    added = {at: kind for at, (_, kind, _) in enumerate(kept) if kind}
    names = [name for name, _, _ in kept]
    return replace(
        feeds, baseline=cases, candidate=cases, names=names, shapes=shapes, timed=[0], added=added, prefills={}
    )


def _mark_of(run: SideRun, feeds: Feeds) -> str:
    """An acceptance takes the outputs last told of, so others are news. On a GPU, their bits may vary by the night."""
    side, model = run.setup.side, run.setup.model
    made = run.fingerprint if side.provider == "cpu" else f"{model.sha256} {run.facts.get('version')} {side.text}"
    return hashlib.sha256(f"{made} {feeds.sha256}".encode()).hexdigest()[:16]


def _write(path: Path, index: dict[str, Any], cases: Iterator[KeptCase]) -> Path:
    """With no times in it, so that the same outputs are stored only once."""
    written, lines = set[str](), path.with_name(_CASES)
    with zipfile.ZipFile(path, "w") as archive, lines.open("w", encoding="utf-8") as listed:

        def add(file: Path, name: str) -> None:
            if name not in written:
                written.add(name)
                with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member, file.open("rb") as data:
                    shutil.copyfileobj(data, member)

        def entry(name: str, stored: Stored) -> dict[str, object]:
            add(stored.file, content := sha256_of(stored.file))
            for item in json.loads(stored.file.read_bytes()) if stored.dtype in ("sequence", "map") else ():
                add(stored.file.parent / item["file"], item["file"])
            return stored.entry(name) | {"file": content}

        for name, kind, *tensors in cases:
            inputs, outputs = ([entry(*each) for each in side.files.items()] for side in tensors)
            print(
                json.dumps({"name": name, "kind": kind, "inputs": inputs, "outputs": outputs}), file=listed, flush=True
            )
        add(lines, _CASES)
        archive.writestr(zipfile.ZipInfo(_INDEX), json.dumps(index))
    return path


def _read(path: Path, folder: Path, inputs_folder: Path) -> Record:
    """The inputs go beside tonight's, so that equal cases have equal hashes."""
    unpacked = folder / "unpacked"
    with zipfile.ZipFile(path) as archive:
        archive.extractall(unpacked)
    index = json.loads((unpacked / _INDEX).read_bytes())
    if index["format"] > FORMAT:
        raise UserError("the accepted outputs were kept by a later release of bitwatch. Upgrade bitwatch.")
    for file in unpacked.iterdir():
        if file.name not in (_INDEX, _CASES) and not (inputs_folder / file.name).exists():
            link_or_copy(file, inputs_folder / file.name)
    record = Record(sha256_of(path), index["facts"], index["generated_with"], [], Spool(folder), Spool(folder))
    with (unpacked / _CASES).open(encoding="utf-8") as lines:
        for case in map(json.loads, lines):
            if case["kind"]:
                record.added[len(record.names)] = case["kind"]
            record.names.append(case["name"])
            record.inputs.append(StoredTensors.listed(case["inputs"], inputs_folder))
            record.outputs.append(StoredTensors.listed(case["outputs"], unpacked))
    return record
