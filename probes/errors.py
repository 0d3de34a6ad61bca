"""The failures that bitwatch expects, and helpers for wording and remembering them."""

import difflib
import functools
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class UserError(Exception):
    """Bad arguments, a bad suite or an unreadable file. The message names the cause and the remedy."""


class Unavailable(Exception):
    """A check cannot run here and now: no such hardware, or a runtime that cannot be installed."""


@dataclass
class Failure(Exception):
    """Why a side has no outputs. Only `raised` and `died` say anything about the runtime itself."""

    role: str
    kind: Literal["unavailable", "raised", "died"]
    message: str
    """Continues a sentence that starts with the side, as in "The candidate"."""
    signal: str | None = None
    stderr_tail: str = ""
    reply: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """What the side's process said of an error that it raised."""
    case: int | None = field(default=None, kw_only=True)
    """The number of the case on which a process died, if that left it without outputs for the others too."""

    @property
    def how(self) -> str:
        """Such as "hung, while loading the model": what tells one crash from another, in any release."""
        stage = re.search(r"while [a-z ]+", self.message)
        return f"{self.signal or self.message.split()[0].rstrip(':')}, {stage[0] if stage else 'at its start'}"

    @property
    def sentence(self) -> str:
        return f"The {self.role} {self.message.rstrip('.')}."

    @property
    def details(self) -> dict[str, Any]:
        return {"side": self.role, "signal": self.signal, "stderr_tail": self.stderr_tail, "how": self.how}


def tried_once(function: Callable[[Key], Value]) -> Callable[[Key], Value]:
    """A cache that remembers failures too, so that a server which is down is waited for only once."""

    @functools.cache
    def outcome(key: Key) -> Value | UserError | Unavailable:
        try:
            return function(key)
        except (UserError, Unavailable) as error:
            return error

    def call(key: Key) -> Value:
        if isinstance(value := outcome(key), UserError | Unavailable):
            raise value
        return value

    return call


def listing(names: Iterable[object], most: int = 12) -> str:
    items = [str(name) for name in names]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more if items else "none"


def suggestion(given: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    known = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(given.lower(), known, n=1, cutoff=0.7)
    return f'Did you mean "{known[nearest[0]]}"?' if nearest else f"The choices are: {listing(known.values(), 24)}."


def one_line(text: object, most: int = 400) -> str:
    line = " ".join(str(text).split())
    return line if len(line) <= most else line[: most - 3] + "..."


def markdown_text(text: str) -> str:
    """Names from a user or a model stay text: no markup, no link, and no mention of a person or an issue."""
    escaped = re.sub(r"[\\`*\[\]<>&~|$]|\b_|_\b", r"\\\g<0>", one_line(text, 2000))
    return re.sub(r"[@#]|:(?=//)|www(?=\.)", "\\g<0>\u200b", escaped)
