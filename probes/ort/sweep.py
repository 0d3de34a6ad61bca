"""A candidate that is a range of releases, as one candidate for each."""

from dataclasses import replace

from packaging.specifiers import SpecifierSet

from bitwatch.probes.errors import UserError
from bitwatch.probes.family import Job
from bitwatch.probes.ort.side import OLDEST_RELEASE, Side
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.runtimes.packages import list_releases


def with_ranges_listed(job: Job[OrtSpec]) -> Job[OrtSpec]:
    """A release that another candidate of the probe already names is not run twice."""
    spec = job.spec
    ranges = [side for side in spec.candidates if side.is_range and side.cell_name in job.cells]
    if not ranges:
        return job
    named = {side.cell_name for side in spec.candidates}
    sides = {side.cell_name: side for each in ranges for side in _last_patches(each) if side.cell_name not in named}
    if not sides:
        raise UserError(f"the range {ranges[0].version} adds no release to the other candidates. Remove or widen it.")
    return replace(job, spec=spec.model_copy(update={"candidates": list(sides.values())}), cells=tuple(sides))


def _last_patches(side: Side) -> list[Side]:
    package = side.execution_provider.package
    releases = list_releases(package, SpecifierSet(f"{side.version},>={OLDEST_RELEASE}"), last_patches=True)
    if not releases:
        raise UserError(f"the range {side.version} holds no release of {package} from {OLDEST_RELEASE} on. Widen it.")
    return [side.at_release(release) for release in releases]
