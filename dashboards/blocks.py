"""What pages are made of. All of it is text, which the template escapes: nothing here is HTML."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from bitwatch.tracking.alerts.events import AlertEvent

Figure = dict[str, Any]
"""Plotly's own JSON. Its Python classes would take longer to check a year's points than all the rest of a refresh."""


@dataclass(frozen=True)
class Link:
    text: str
    href: str
    """A URL, a path from the report's root, or a page of the MLflow UI, which starts with `#/`."""


@dataclass(frozen=True)
class Badge:
    state: str
    href: str | None = None
    label: str = ""
    """In place of the state's name."""


@dataclass(frozen=True)
class Note:
    """Small print."""

    text: str
    until: datetime | None = None
    """When it ceases to be true, which may be after the page is drawn."""


@dataclass(frozen=True)
class Square:
    """One night of a strip."""

    state: str
    title: str
    link: str | None = None


@dataclass(frozen=True)
class Strip:
    """Oldest first. Where there is no room for all, the latest show. None leaves a night blank."""

    squares: Sequence[Square | None]


@dataclass(frozen=True)
class Quote:
    """A user's or a model's text, with its line breaks. `changed` follows it, and is marked."""

    text: str
    changed: str = ""


@dataclass(frozen=True)
class Facets:
    """What the front page filters by."""

    family: str
    hardware: str
    is_problem: bool


Piece = str | Link | Badge | Note | Quote
Line = Piece | Sequence[Piece]


@dataclass(frozen=True)
class Heading:
    text: Line
    level: int = 2


@dataclass(frozen=True)
class Text:
    text: Line
    style: str = ""
    """`quiet`, `warning` or `code`."""
    folded_as: str | None = None


@dataclass(frozen=True)
class Items:
    items: Sequence[Line]
    folded_as: str | None = None


@dataclass(frozen=True)
class Legend:
    states: Sequence[str]


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[Line]]
    folded_as: str | None = None


@dataclass(frozen=True)
class SeriesRow:
    name: Line
    status: Line
    about: Line
    strip: Strip
    facets: Facets
    count: int = 1


@dataclass(frozen=True)
class SeriesList:
    rows: Sequence[SeriesRow]
    folded_as: str | None = None


@dataclass(frozen=True)
class Answer:
    """What a page is opened for, at its top."""

    headline: Line
    tone: str
    """`good`, `care` or `bad`."""
    reasons: Sequence[Line] = ()
    note: str = ""
    stale_at: datetime | None = None
    """When a newer night is overdue."""


@dataclass(frozen=True)
class Chart:
    title: str
    figures: dict[str, Figure]
    """With more than one, the reader picks by name."""
    note: str = ""
    notes: Mapping[str, str] = field(default_factory=dict)
    """By the figure's name, in place of `note`."""


@dataclass(frozen=True)
class Charts:
    """Side by side, where there is room."""

    charts: Sequence[Chart]


@dataclass(frozen=True)
class AlertCard:
    event: AlertEvent
    cause: Sequence[Line] = ()
    decisions: Sequence[Note] = ()
    state: str = "open"
    """Or `accepted`, or `over`."""
    run: str | None = None
    facets: Facets | None = None
    is_here: bool = False
    """Whether this is the page that it would link to."""
    alike: Sequence[AlertEvent] = ()
    """Others with the same cause."""


@dataclass(frozen=True)
class Filters:
    families: Sequence[str]
    hardware: Sequence[str]


@dataclass(frozen=True)
class NightPicker:
    suite: str
    nights: Mapping[str, str]
    """What `compare` calls each, by its name in the report. Oldest first."""
    chosen: tuple[str, str]


Block = (
    Heading
    | Text
    | Items
    | Legend
    | Table
    | Strip
    | SeriesList
    | Answer
    | Chart
    | Charts
    | AlertCard
    | Filters
    | NightPicker
)


@dataclass(frozen=True)
class Page:
    path: str
    title: str
    blocks: list[Block] = field(default_factory=list)


def chart(title: str, figure: Figure | None, note: str = "") -> Chart:
    """One with nothing to draw is left off the page."""
    return Chart(title, {"": figure} if figure else {}, note)
