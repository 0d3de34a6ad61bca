"""Which file has a suite's name. Two files with one name would retire each other's alerts."""

import contextlib
import os
import platform
from pathlib import Path

from pydantic import BaseModel, ValidationError

from bitwatch.flows.suite import Suite, read_toml
from bitwatch.probes.errors import UserError
from bitwatch.probes.runtimes.settings import home_folder
from bitwatch.tracking.store.client import Store, is_embedded
from bitwatch.tracking.store.records import digest

_TAG = "bitwatch.suite_file"
_MOST_PROBES = 100  # as many as a tag has room for


class _File(BaseModel):
    host: str
    path: str
    from_home: str | None
    """Of an embedded store, which may be moved or copied along with the file."""
    in_checkout: str | None
    """From the root of its Git checkout, of which CI may keep several."""
    content: str
    series: str
    probes: set[str]

    def is_moved(self, earlier: "_File", name: str) -> bool:
        """Whether this is the same file as `earlier`, here or elsewhere, however it has been edited."""
        shares_a_probe = bool(self.probes & earlier.probes)
        if self.content == earlier.content:
            return True
        # Such as a before and an after, side by side. Neither has a series that the other would retire.
        if self.series == earlier.series and Path(self.path).parent == Path(earlier.path).parent:
            return True
        if self.path == earlier.path:  # as it is in any two containers
            return self.host == earlier.host or shares_a_probe
        if self.from_home and self.from_home == earlier.from_home:
            return True
        if self.in_checkout and self.in_checkout == earlier.in_checkout and shares_a_probe:
            return True
        if _has_name(Path(earlier.path), name):
            return False
        return self.host == earlier.host or shares_a_probe


def claim_name(store: Store, suite: Suite, take_over: bool = False) -> None:
    own = _described(suite)
    with contextlib.suppress(ValidationError):  # no file has claimed it yet
        earlier = _File.model_validate_json(store.experiment_tags(suite.name).get(_TAG, ""))
        if earlier == own:
            return
        if not take_over and not own.is_moved(earlier, suite.name):
            where = earlier.path if earlier.host == own.host else f"{earlier.path} on {earlier.host}"
            raise UserError(
                f'{suite.path}: the name "{suite.name}" belongs to {where}, and the two would retire each other\'s '
                'alerts. Give this file its own, with a line such as name = "other" at its top. If it replaces that '
                "file, run or deploy it once with --take-over."
            )
    store.set_experiment_tag(suite.name, _TAG, own.model_dump_json())


def _described(suite: Suite) -> _File:
    path = suite.path.resolve()
    root = next((folder for folder in path.parents if (folder / ".git").exists()), None)
    return _File(
        host=platform.node(),
        path=_as_text(path),
        from_home=_as_text(os.path.relpath(path, home_folder().resolve())) if is_embedded() else None,
        in_checkout=_as_text(path.relative_to(root)) if root else None,
        content=digest(*suite.probe_hashes.values()),
        series=digest(*sorted(job.key for job in suite.jobs())),
        probes={digest(probe.name)[:8] for probe in suite.probes[:_MOST_PROBES]},
    )


def _as_text(path: str | Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def _has_name(path: Path, name: str) -> bool:
    try:
        return bool(read_toml(path).get("name", path.stem) == name)
    except UserError:  # a file that is being edited still has its name
        return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises on another user's folder
