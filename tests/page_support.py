"""Two real nights of every family that has a page, in the second of which much goes wrong."""

import html
import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np

from bitwatch import Result, Status, run_suite
from bitwatch.flows.jobs import LocalExecutor
from bitwatch.flows.night import run_night
from bitwatch.flows.suite import load_suite
from bitwatch.probes.family import JobOutcome
from bitwatch.tracking.store.records import Night

from grid_support import SHAPE, pretend_card
from replay_support import after_image, flip
from support import BAD, GOOD, PTE, ROOT, probe_table, table, write_suite

HOSTILE = '<b>x</b><a href="//a">y</a></script><img src=x onerror=alert(1)>'
NIGHTS = ["2026-01-01", "2026-01-02"]
_EDITS = itertools.count(1)


def two_nights():
    """In the working folder. Gives their outcomes."""
    for name in ("collatz", "triton_matmul_sm80"):
        shutil.copytree(ROOT / "tests" / "data" / "captures" / name, name)
    stages = {name: np.linspace(1, 2, 50, dtype="f4") for name in ("1 stem", "2 <b>block", "3 block", "4 head")}
    for folder in ("old", "new"):
        Path(folder).mkdir()
        for name, values in stages.items():
            np.save(Path(folder, name), values)
    outcomes = []
    for night, is_bad in zip(NIGHTS, (False, True), strict=True):
        shutil.copy(PTE / "xnn" / ("erf.pte" if is_bad else "again.pte"), "export.pte")
        if is_bad:
            flip(after_image(Path("collatz"), 8), 0, 1)
            for name, error in (("3 block", 1e-6), ("4 head", 1e-2)):
                np.save(Path("new", name), stages[name] + np.float32(error))
        card = pretend_card(**{"T4x2": "too big"} if is_bad else {})
        probes = [
            probe_table(HOSTILE, [f"{BAD if is_bad else GOOD},name=next"], timing=True),
            table("export", "pte", baseline=str(PTE / "xnn" / "base.pte"), candidate="export.pte"),
            table("kernels", "replay", captures=["collatz", "triton_matmul_sm80"], mma=["exact", "ampere"]),
            table("conv", "grid", shape=SHAPE, candidates=["T3x2", "T4x2", "T4x3", "R2x3", "h2"], ttnn=card),
            table("network", "stages", baseline="old", candidate="new"),
            probe_table("absent", model="absent.onnx") if is_bad else probe_table("dropped"),
        ]
        outcomes.append(run_suite(write_suite(*probes, explain="bisect = false"), night=night))
    return outcomes


def stored_night(label, results, suite="nightly", only=(), listed=("p",), edited=True, **settings):
    """A night that gives these results for each probe, without running anything.

    Its probes count as `edited` since the last, so that they may have other cells.
    """

    def job(job, keep, _):
        own = [each for each in results if each.probe == job.spec.name]
        for each in own:
            keep(each)
        return JobOutcome(own, [], True)

    probes = (probe_table(name, seed=next(_EDITS) if edited else 0) for name in listed)
    loaded = load_suite(write_suite(*probes, name=suite, **settings))
    return run_night(loaded, Night(suite=suite, label=label), list(only), LocalExecutor(job))


def cell(name="c", status="identical", probe="p", family="ort", **fields):
    return Result(probe=probe, family=family, cell=name, status=Status(status), reason=f"It is {status}.", **fields)


def timed_cell(name, version, ms, ratio, status="identical", probe="p", baseline="1.0.0", spread=1.01, **fields):
    facts = {"candidate_version": version, "baseline_version": baseline, "candidate_setup": "cpu"}
    timings = {"latency_ms": ms, "baseline_latency_ms": ms / ratio, "latency_ratio": ratio}
    timings |= {"latency_ratio_low": ratio / spread, "latency_ratio_high": ratio * spread}
    return cell(name, status, probe, facts=facts | {"baseline_setup": "cpu"}, timings=timings, **fields)


def figures(path):
    found = re.findall(r'<script type="application/json">(.*?)</script>', Path(path).read_text())
    return [figure for each in found for figure in json.loads(each)["figures"]]


def words(markup):
    """As a reader sees it."""
    markup = markup.read_text() if isinstance(markup, Path) else markup
    markup = re.sub(r"</(li|p|td|th|h\d)>", " ", markup)
    return " ".join(html.unescape(re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", "", markup)).split())


def table_rows(path, number=0):
    table = re.findall(r"(?s)<table>.*?</table>", path.read_text())[number]
    return [
        list(map(words, re.findall(r"(?s)<t[dh][ >].*?</t[dh]>", row)))
        for row in re.findall(r"(?s)<tr>.*?</tr>", table)
    ]


def strips(path):
    """Each row of the front page, with a mark or a dot for each night, oldest first."""
    rows = re.findall(
        r'(?s)<div class="name">(.*?)(?:<small>|</div>).*?<div class="strip">(.*?)</div>', path.read_text()
    )
    return {
        words(name): "".join(each or "." for each in re.findall(r"(?s)<a[^>]*>(.?)</a>", strip))[::-1]
        for name, strip in rows
    }
