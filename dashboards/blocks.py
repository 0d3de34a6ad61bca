"""What pages are made of. All of it is text, which the template escapes: nothing here is HTML."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from bitwatch.tracking.alerts.events import AlertEvent

Figure = dict[str, Any]
"""Plotly's own JSON. Its Python classes would take longer to check a year's points than all the rest of a refresh."""


@dataclass(frozen=True)
class Link:
    text: str
    href: str
    """A URL, or a path from the report's root."""


@dataclass(frozen=True)
class Badge:
    state: str
    href: str | None = None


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


Piece = str | Link | Badge | Quote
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


@dataclass(frozen=True)
class Items:
    items: Sequence[Line]


@dataclass(frozen=True)
class Legend:
    states: Sequence[str]


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[Line]]
    facets: Sequence[Facets] = ()
    """One for each row, if it can be filtered."""
    folded_as: str | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    figures: dict[str, Figure]
    """With more than one, the reader picks by name."""
    note: str = ""
    rows: Sequence[dict[str, Any]] = ()
    """For a status map: each row's facets and page."""


@dataclass(frozen=True)
class Charts:
    """Side by side, where there is room."""

    charts: Sequence[Chart]


@dataclass(frozen=True)
class AlertCard:
    event: AlertEvent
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


Block = Heading | Text | Items | Legend | Table | Chart | Charts | AlertCard | Filters


@dataclass(frozen=True)
class Page:
    path: str
    title: str
    blocks: list[Block] = field(default_factory=list)


def chart(title: str, figure: Figure | None, note: str = "") -> Chart:
    """One with nothing to draw is left off the page."""
    return Chart(title, {"": figure} if figure else {}, note)
