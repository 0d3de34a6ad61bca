"""Which release of ONNX Runtime to move to, judged over all of a suite's models on its latest night."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bitwatch.dashboards.blocks import Answer, Badge, Block, Line, Link, Note, Piece, Table
from bitwatch.dashboards.figures import version_order
from bitwatch.dashboards.history import Series
from bitwatch.dashboards.ratios import Ratio
from bitwatch.dashboards.theme import MISSING, urgency
from bitwatch.probes.errors import listing
from bitwatch.probes.files.ordering import grouped
from bitwatch.tracking.store.records import RunRecord

UNKNOWN = "unknown"
MOST_NAMED = 4


def model_of(record: RunRecord) -> str:
    return " · ".join(filter(None, (record.probe, record.facts.get("part"))))


def setup_of(record: RunRecord, in_brief: bool = False) -> str:
    """`in_brief` leaves out all but the provider, if the baseline has the same settings."""
    setup = record.facts.get("candidate_setup", "")
    provider = setup.partition(",")[0]
    pool = record.pool if record.pool not in ("cpu", provider) else None
    is_usual = in_brief and setup == record.facts.get("baseline_setup")
    return " · ".join(filter(None, (provider if is_usual else setup, pool)))


def release_of(record: RunRecord) -> str:
    """A cell may fail before it learns its release."""
    return record.facts.get("candidate_version") or UNKNOWN


def baseline_of(record: RunRecord) -> str:
    facts = record.facts
    setup = facts.get("baseline_setup") if facts.get("baseline_setup") != facts.get("candidate_setup") else None
    return " ".join(filter(None, (facts.get("baseline_version"), setup))) or facts.get("baseline", UNKNOWN)


def rank(series: Series) -> tuple[int, int, int]:
    """Higher is worse."""
    return max(map(urgency, series.problems), default=0), urgency(series.state), series.latest.status.severity


@dataclass(frozen=True)
class _Release:
    version: str
    setup: str
    cells: dict[str, Series]
    """The worst of each model's."""
    untried: list[str]

    @property
    def troubled(self) -> list[Series]:
        return sorted((each for each in self.cells.values() if each.problems), key=rank, reverse=True)

    @property
    def ratios(self) -> dict[str, Ratio]:
        timed = ((model, each) for model, each in self.cells.items() if each.state != MISSING)
        return {model: ratio for model, each in timed if (ratio := Ratio.of(each.latest.metrics))}

    @property
    def speed(self) -> Ratio | None:
        return Ratio.mean(list(self.ratios.values())) if self.ratios else None

    @property
    def is_an_upgrade(self) -> bool:
        baselines = [each.latest.facts.get("baseline_version") for each in self.cells.values()]
        return any(not each or version_order(self.version) > version_order(each) for each in baselines)


def release_blocks(current: Sequence[Series]) -> Iterator[Block]:
    """A candidate with a model of its own is a check of that export, and not of its release."""
    cells = [each for each in current if "candidate_model_sha256" not in each.latest.facts]
    releases = []
    for setup, alike in grouped(cells, lambda each: setup_of(each.latest, in_brief=True)).items():
        # A model that could not be read has no set-up, and is untried in every one.
        models = dict.fromkeys(model_of(each.latest) for each in cells if each in alike or not setup_of(each.latest))
        for version, tried in grouped(alike, lambda each: release_of(each.latest)).items():
            by_model = grouped(tried, lambda each: model_of(each.latest))
            worst = {model: max(some, key=rank) for model, some in by_model.items()}
            if version != UNKNOWN:
                releases.append(_Release(version, setup, worst, [model for model in models if model not in worst]))
    if not releases:
        return
    releases.sort(key=lambda each: version_order(each.version), reverse=True)
    by_setup = grouped(releases, lambda each: each.setup)
    answers = [_advice(some, f" with {setup}" if len(by_setup) > 1 else "") for setup, some in by_setup.items()]
    yield from sorted(answers, key=lambda answer: ("bad", "care", "good").index(answer.tone))
    rows: list[list[Line]] = [
        [[each.version, *([Note(each.setup)] if len(by_setup) > 1 else [])], _correctness(each), _speed(each)]
        for each in releases
    ]
    yield Table(("Release", "Outputs", "Speed against the baselines"), rows)


def _advice(releases: Sequence[_Release], where: str) -> Answer:
    """The newest that passes on every model, unless an older one is clearly faster. `releases` are newest first."""
    upgrades = [each for each in releases if each.is_an_upgrade]
    if not (sound := [each for each in upgrades if not each.troubled and not each.untried]):
        if not upgrades:
            return Answer(f"No release newer than the baseline was checked{where}.", "care")
        has_failed = all(any(cell.latest.status.fails for cell in each.troubled) for each in upgrades)
        headline = f"Stay where you are{where}: no newer release has passed on every model."
        return Answer(
            headline, "bad" if has_failed else "care", [[f"{upgrades[0].version}: ", *_correctness(upgrades[0])]]
        )
    best = sound[0]
    for other in sound[1:]:
        is_alike = other.ratios.keys() == best.ratios.keys()
        if is_alike and other.speed and best.speed and other.speed.over(best.speed).verdict == "faster":
            best = other
    models = {1: "the model", 2: "both models"}.get(len(best.cells), f"all {len(best.cells)} models")
    speed = f", and is {best.speed.in_brief}" if best.speed and best.speed.verdict in ("faster", "slower") else ""
    reasons: list[Line] = [f"It passes on {models}{speed}."]
    if accepted := [model for model, each in best.cells.items() if each.is_accepted]:
        reasons.append(f"That counts what has been accepted, in {listing(accepted, MOST_NAMED)}.")
    if alerts := [alert.news for each in best.cells.values() for alert in each.open_alerts]:
        reasons.append(f"Still open: {listing((f'{news.kind} in {news.name}' for news in alerts), MOST_NAMED)}.")
    if best is not sound[0]:
        reasons.append(f"{sound[0].version} passes too, and is slower.")
    elif best is not upgrades[0]:
        reasons.append([f"{upgrades[0].version} is newer: ", *_correctness(upgrades[0])])
    has_a_cost = accepted or alerts or any(each.verdict == "slower" for each in best.ratios.values())
    return Answer(f"Move to {best.version}{where}.", "care" if has_a_cost else "good", reasons)


def _correctness(release: _Release) -> list[Piece]:
    total, pieces = len(release.cells) + len(release.untried), list[Piece]()
    for state, cells in grouped(release.troubled, lambda each: each.problems[0]).items():
        pieces += [Badge(state, None, f"{state} on {len(cells)} of {total}"), " "]
        for at, each in enumerate(cells[:MOST_NAMED]):
            pieces += [", " if at else "", Link(model_of(each.latest), each.page)]
        pieces.append(", … " if len(cells) > MOST_NAMED else " ")
    if not pieces:
        accepted = sum(each.is_accepted for each in release.cells.values())
        state = "identical" if all(each.state == "identical" for each in release.cells.values()) else "close"
        pieces.append(Badge(state, None, f"correct on {len(release.cells) - accepted} of {total}"))
        pieces += [Note(f"Accepted on {accepted}.")] if accepted else []
    if release.untried:
        pieces.append(Note(f"Not checked on {listing(release.untried, MOST_NAMED)}."))
    return pieces


def _speed(release: _Release) -> Line:
    if not (speed := release.speed):
        return "not timed"
    ratios = release.ratios
    about = speed.in_figures + (f", the geometric mean of {len(ratios)} models." if len(ratios) > 1 else ".")
    slower = [f"{model} is {each.in_brief}" for model, each in ratios.items() if each.verdict == "slower"]
    return [speed.in_brief, Note(f"{about} {listing(slower, MOST_NAMED)}." if slower and len(ratios) > 1 else about)]
