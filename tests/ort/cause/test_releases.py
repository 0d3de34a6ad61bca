"""Searching releases, and sweeping a range of them."""

import contextlib
import random

import onnx
import pytest
from packaging.version import Version

from bitwatch import UserError, compare_ort, run_suite
from bitwatch.probes.ort.cause.releases import History
from bitwatch.probes.ort.records import Release

from support import BAD, CASES, GOOD, RECENT, cause_of, cli, probe_table, strict_json, write_suite

PAD = CASES / "pad_maxpool" / "model.onnx"
STATES = {".": "good", "x": "bad", "o": "bad in another way", "v": "bad in another way", "?": "skipped"}


def searched(marks, baseline, candidate, most=None):
    """A mark for each patch, and a space between minor releases. `v` is another fault with the same symptom."""
    truth = {Version(f"1.{a}.{b}"): mark for a, minor in enumerate(marks.split()) for b, mark in enumerate(minor)}
    history = History(list(truth), Version(baseline), Version(candidate))

    def check(release):
        if len(history.known) == most:
            raise TimeoutError
        return Release(
            version=str(release), state=STATES[truth[release]], same_symptom=truth[release] in "xv", reason=""
        )

    history.known[Version(candidate)] = check(Version(candidate))
    with contextlib.suppress(TimeoutError):
        history.search(check)
    return tuple(found and str(found) for found in (history.first_bad, history.fixed_in))


@pytest.mark.parametrize(
    ("marks", "baseline", "candidate", "expected"),
    [
        (".. .x xx x. ..", "1.0.0", "1.2.1", ("1.1.1", "1.3.1")),
        (". x. . . x x", "1.0.0", "1.5.0", ("1.1.0", None)),  # bad for one patch, then good, then bad again
        (". o . x . x", "1.0.0", "1.3.0", ("1.3.0", "1.4.0")),  # an earlier fault of another kind, and a relapse
        (". v v x", "1.0.0", "1.3.0", ("1.1.0", None)),
        (". v . x", "1.0.0", "1.3.0", ("1.3.0", None)),
        (". ?? x x o ?? .?", "1.0.0", "1.3.0", ("1.2.0", "1.6.0")),
        ("x x x .", "1.0.0", "1.2.0", (None, "1.3.0")),  # with the candidate's settings, it was never good
        ("x x .. .", "1.3.0", "1.0.0", (None, "1.2.0")),
    ],
)
def test_no_single_change_is_assumed(marks, baseline, candidate, expected):
    assert searched(marks, baseline, candidate) == expected


def test_a_search_that_is_cut_short_never_gives_a_wrong_release():
    for seed in range(100):
        draw = random.Random(seed)
        bad_from, fixed_from = draw.randrange(1, 10), draw.randrange(10, 18)
        flat = "".join("x" if bad_from <= place < fixed_from else "." for place in range(18))
        marks = " ".join(flat[start : start + 3] for start in range(0, 18, 3))
        truth = tuple(f"1.{place // 3}.{place % 3}" for place in (bad_from, fixed_from))
        assert searched(marks, "1.0.0", "1.3.0") == truth
        early = searched(marks, "1.0.0", "1.3.0", most=draw.randrange(1, 15))
        assert all(found in (None, right) for found, right in zip(early, truth, strict=True))


@pytest.mark.slow
def test_bisect_says_which_releases_it_tried():
    done = cli("ort", PAD, "--baseline", GOOD, "--candidate", BAD, "--bisect", "--no-timing", "--json")
    cause = strict_json(done.stdout)["results"][0]["cause"]
    assert (done.returncode, cause["first_bad_version"], cause["fixed_in"]) == (1, "1.20.0", RECENT)
    tried = {release["version"]: release["state"] for release in cause["releases"]}
    assert [tried[version] for version in (GOOD, "1.20.0", "1.26.0", RECENT)] == ["good", "bad", "bad", "good"]
    assert (cause["finished"], cause["reproducer"]) == (["releases"], None)


@pytest.mark.slow
def test_releases_that_predate_the_opset_are_skipped_and_never_called_good():
    old, model = onnx.load(PAD), "new.onnx"
    onnx.save(old, "old.onnx")
    old.ir_version = 11
    onnx.save(old, model)
    cause = cause_of(model, f"{GOOD},model=old.onnx", BAD, explain=False, bisect=True)
    skipped = [release for release in cause["releases"] if release["state"] == "skipped"]
    assert [release["version"] for release in skipped] == [
        GOOD,
        "1.20.0",
        "1.20.1",
        "1.21.0",
        "1.21.1",
        "1.22.0",
        "1.22.1",
    ]
    assert "too old" in skipped[0]["reason"]
    assert (cause["first_bad_version"], cause["fixed_in"]) == (None, RECENT)


@pytest.mark.slow
def test_a_range_is_the_last_patch_of_each_minor_release():
    sides = [">=1.31,<=1.32.0", "==1.19.*,opt=off", RECENT, "~=1.31.0,name=old"]
    results = compare_ort(PAD, GOOD, sides, timing=False).results
    assert [(result.cell, result.facts["candidate_version"], result.status) for result in results] == [
        (BAD, BAD, "mismatch"),
        (f"{GOOD},opt=off", GOOD, "identical"),
        (f"old-{BAD}", BAD, "mismatch"),
        (RECENT, RECENT, "identical"),
    ]


@pytest.mark.parametrize(
    ("baseline", "candidate", "message"),
    [
        (GOOD, ">=99", "holds no release"),
        (GOOD, "<1.15", "holds no release"),
        (GOOD, ">=banana", "is not a range"),
        (GOOD, ">=1.20,python=python3", "cannot go with a range"),
        (">=1.20", GOOD, "only a candidate can be a range"),
    ],
)
def test_bad_ranges(baseline, candidate, message):
    with pytest.raises(UserError, match=message):
        compare_ort(PAD, baseline, [candidate])


@pytest.mark.slow
def test_a_range_that_cannot_be_listed_is_unverified_and_retires_nothing(monkeypatch, tmp_path):
    suite = write_suite(probe_table(candidates=["==1.31.*", GOOD]), explain="bisect = false")
    [alert] = run_suite(suite).alerts
    assert (alert.cell, "Pad_Fusion" in " ".join(alert.cause)) == (BAD, True)
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "empty"))
    outcome = run_suite(suite)
    assert [(result.cell, result.status) for result in outcome.results] == [
        ("==1.31.*", "unverified"),
        (GOOD, "identical"),
    ]
    assert [(alert.kind, alert.event) for alert in outcome.alerts] == [("unverified", "opened")]
