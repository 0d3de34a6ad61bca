"""Making a list smaller while a test still holds for it. Nothing here assumes that the test is monotonic."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Attempt = Callable[[list[Item]], list[Item] | None]
"""None if the test fails, or else the list to go on with, which is shorter than the one being shrunk."""


def by_windows(items: list[Item], attempt: Attempt[Item]) -> list[Item]:
    """Keep a half, or failing that three quarters, for as long as one will do.

    The windows overlap, so a group of neighbours that the middle splits is whole in another.
    """
    while len(items) > 1:
        count = len(items)
        half, quarter = (count + 1) // 2, max(1, count // 4)
        spans = [(0, half), (half, count), (quarter, quarter + half), (0, count - quarter), (quarter, count)]
        tries = (attempt(items[start:stop]) for start, stop in dict.fromkeys(spans) if stop - start < count)
        if (smaller := next((found for found in tries if found is not None), None)) is None:
            break
        items = smaller
    return items


def by_removal(items: list[Item], attempt: Attempt[Item], finest: int = 1) -> list[Item]:
    """Drop ever shorter runs, earliest first, until no run of `finest` items can go."""
    size = max(finest, len(items) // 2)
    while True:
        before, start = len(items), 0
        while start < len(items):
            rest = items[:start] + items[start + size :]
            if rest and (smaller := attempt(rest)) is not None:
                items = smaller
            else:
                start += size
        if size > finest:
            size = max(finest, min(size, len(items)) // 2)
        elif len(items) == before:
            return items


def keeping(test: Callable[[Sequence[Item]], bool]) -> Attempt[Item]:
    return lambda items: items if test(items) else None


def by_tail(items: list[Item], attempt: Attempt[Item]) -> list[Item]:
    """Bisect for a start of the list that will do, and that would not with one item fewer."""
    too_few = 0
    while too_few < len(items) - 1:
        middle = (too_few + len(items)) // 2
        if (smaller := attempt(items[:middle])) is None:
            too_few = middle
        else:
            items = smaller
    return items
