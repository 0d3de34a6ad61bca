"""The search through published releases for where a fault came in, and where it went."""

import itertools
from collections.abc import Callable, Sequence

from packaging.version import Version

from bitwatch.probes.ort.cause.record import Release


class History:
    """What is known of each release. A fault may come and go more than once, so no release is inferred from two others.

    `first_bad` and `fixed_in` can be read whenever time runs out: each is None until the releases tried settle it.
    """

    def __init__(self, published: Sequence[Version], baseline: Version, candidate: Version) -> None:
        self._baseline, self._candidate = baseline, candidate
        self._published = [release for release in published if release >= min(baseline, candidate)]
        self.known: dict[Version, Release] = {}

    def search(self, check: Callable[[Version], Release]) -> None:
        while (release := self._next()) is not None:
            self.known[release] = check(release)

    @property
    def releases(self) -> list[Release]:
        return [self.known[release] for release in sorted(self.known)]

    @property
    def first_bad(self) -> Version | None:
        """Where the first stretch of failing releases that holds the candidate's own fault begins, after a good one."""
        between = self._checked(lambda release: self._baseline <= release <= self._candidate)
        stretches = [list(run) for _, run in itertools.groupby(between, key=self._is_good)]
        for before, stretch in itertools.pairwise(stretches):
            if any(self.known[release].state == "bad" for release in stretch):
                first = next(release for release in stretch if self.known[release].same_symptom)
                return None if self._untried(self._baseline, first) or not self._is_good(before[-1]) else first
        return None

    @property
    def fixed_in(self) -> Version | None:
        checked = self._checked(lambda release: release >= self._candidate)
        for before, release in itertools.pairwise(checked):
            if self._is_good(release):
                return None if self._untried(before, release) else release
        return None

    def _next(self) -> Version | None:
        """Every release up to the first bad one, then each minor's last patch, and all around any change."""
        bad = [release for release, found in self.known.items() if found.state == "bad" and release >= self._baseline]
        before_bad = [
            release for release in self._published if self._baseline <= release <= min(bad, default=self._baseline)
        ]
        last_patches = sorted({release.release[:2]: release for release in self._published}.values())
        # The releases after the candidate's come first: whether one is fixed matters more than the way there.
        last_patches.sort(key=lambda release: release <= self._candidate)
        checked = self._checked(lambda _: True)
        changes = [
            pair for pair in itertools.pairwise(checked) if len({self.known[release].state for release in pair}) > 1
        ]
        around_changes = [release for pair in changes for release in self._untried(*pair)]
        # Where a last patch cannot be checked, an earlier one speaks for its minor release.
        stand_ins = [
            earlier
            for earlier, later in itertools.pairwise(self._published)
            if later in self.known and self.known[later].state == "skipped" and earlier.release[:2] == later.release[:2]
        ]
        wanted = (*before_bad, *stand_ins, *last_patches, *around_changes)
        return next((release for release in wanted if release not in self.known), None)

    def _checked(self, wanted: Callable[[Version], bool]) -> list[Version]:
        return sorted(release for release, found in self.known.items() if found.state != "skipped" and wanted(release))

    def _is_good(self, release: Version) -> bool:
        return self.known[release].state == "good"

    def _untried(self, low: Version, high: Version) -> list[Version]:
        return [release for release in self._published if low < release < high and release not in self.known]
