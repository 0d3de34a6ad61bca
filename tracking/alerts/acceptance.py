"""What accepting a failure covers: the outputs that were accepted, and what is within tolerance of them."""

import io
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from bitwatch.probes.numerics.compare import is_within
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.numerics.mismatched import ARCHIVE
from bitwatch.probes.result import Comparison, Result, Status
from bitwatch.tracking.alerts.facts import hardware_of
from bitwatch.tracking.alerts.memory import Outputs, TopicMemory
from bitwatch.tracking.store.client import Store, StoreError
from bitwatch.tracking.store.records import digest

KeptValues = Callable[[str], Mapping[str, Array]]
"""The outputs that a run has kept, by hash."""
_ALL_OUTPUTS = ""


def outputs_of(result: Result) -> Outputs:
    hashes = {each.label: _hash(each) for each in _mismatches(result)}
    # A failure that no kept tensor shows: a limit on KL divergence, or a case that was not among the worst.
    cases = {each.case for each in result.comparisons if each.status is Status.MISMATCH}
    is_of_the_whole = (not hashes and not result.marks) or len(cases) < result.measures.get("cases_failed", 0)
    if result.status is Status.MISMATCH and is_of_the_whole and "candidate" in result.fingerprints:
        hashes[_ALL_OUTPUTS] = result.fingerprints["candidate"]
    return Outputs(
        hardware=hardware_of(result.facts),
        hashes=hashes,
        cases_failed=result.measures.get("cases_failed", 0),
        run_ids=[result.run_id] if result.run_id else [],
    )


def covers(state: TopicMemory, result: Result, new_cases: Collection[str], kept: KeptValues) -> bool:
    """What shows only in `new_cases`, which bitwatch has added since the last night, joins what was accepted."""
    tonight = outputs_of(result)
    if not state.accepted_outputs:  # release 0.1.0 remembered only the hash of all outputs together
        fingerprint = result.fingerprints.get("candidate")
        if fingerprint and state.explained and state.explained[0] != fingerprint:
            return False
        state.accepted_outputs[tonight.hardware] = tonight
        return True
    added = {each.label: _hash(each) for each in _mismatches(result) if each.feed in new_cases}
    for accepted in state.accepted_outputs.values():
        changed = {label for label, own in tonight.hashes.items() if accepted.hashes.get(label) != own} - added.keys()
        # A large evaluation set keeps only its worst comparisons.
        has_spread = tonight.cases_failed > accepted.cases_failed + len(new_cases)
        if not has_spread and (not changed or _are_within_tolerance(changed, accepted, result, kept)):
            if added:
                accepted.hashes |= added
                accepted.run_ids = list(dict.fromkeys([*accepted.run_ids, *tonight.run_ids]))
                accepted.cases_failed = max(accepted.cases_failed, tonight.cases_failed)
            return True
    return False


def kept_values(store: Store, run_id: str) -> Mapping[str, Array]:
    """Empty if the run kept none, or they are lost or damaged."""
    try:
        return dict(np.load(io.BytesIO(store.read_file(run_id, ARCHIVE))))
    except StoreError:
        store.all_experiments()  # raises if it is the server that is down, and not the file that is lost
    except (ValueError, EOFError, zipfile.BadZipFile):
        pass
    return {}


def _are_within_tolerance(labels: set[str], accepted: Outputs, result: Result, kept: KeptValues) -> bool:
    by_label = {each.label: each for each in _mismatches(result)}
    if not labels <= accepted.hashes.keys() & by_label.keys() or result.run_id is None:
        return False
    archives = [kept(run_id) for run_id in (*accepted.run_ids, result.run_id)]
    for label in labels:
        each = by_label[label]
        if each.kept is None or each.kept.tolerance is None:
            return False
        earlier, later = (_values(archives, sha256, each) for sha256 in (accepted.hashes[label], each.kept.sha256))
        if earlier is None or later is None or not is_within(each.kept, earlier, later):
            return False
    return True


def _values(archives: Sequence[Mapping[str, Array]], sha256: str, comparison: Comparison) -> Array | None:
    values = next((archive[sha256] for archive in archives if sha256 in archive), None)
    number = FORMATS.get(comparison.candidate_dtype or "")
    if values is not None and values.dtype.kind == "V":
        return values.view(number.dtype) if number and number.dtype.itemsize == values.itemsize else None
    return values


def _mismatches(result: Result) -> list[Comparison]:
    return [each for each in result.comparisons if each.status is Status.MISMATCH and each.candidate_dtype]


def _hash(each: Comparison) -> str:
    """A comparison that a family has made by itself is known by its measurements."""
    if each.kept:
        return each.kept.sha256
    measured = each.differing, each.bits_flipped, each.max_abs_error, each.candidate_nonfinite, each.worst_index
    return digest(repr(measured), f"{each.candidate_mean_abs or 0:.6g}")
