"""Someone else's family, written against the first release: two Python scripts must give the same numbers.

It uses each module that the release offered to authors of families. Never edit it to make a test pass.
"""

import contextlib
import functools
import hashlib
import json
import time
from pathlib import Path
from typing import Annotated

import numpy as np

from bitwatch import Tolerance
from bitwatch.probes.errors import Unavailable, UserError, listing, one_line
from bitwatch.probes.family import Check, Family, Job
from bitwatch.probes.keys import Texts, in_any_case, readable_by
from bitwatch.probes.numerics.compare import compare_named, overall
from bitwatch.probes.remote import Location
from bitwatch.probes.result import Finding, Status, Summary
from bitwatch.probes.runtimes.asking import Failure, ask, start_child, starting
from bitwatch.probes.runtimes.environments import Runtime
from bitwatch.probes.timed_cell import TimingKeys, add_timings, time_sides
from bitwatch.probes.user_code import CodeSpec, code_files, code_folder, interpreter_of
from bitwatch.probes.verdict import Verdict, judge_failure

CHILD = Path(__file__).with_name("scripts_child.py")
ROLES = ("baseline", "candidate")


def _is_a_script(written):
    if not written.endswith(".py"):
        raise ValueError(f"{one_line(written, 80)} is no Python file.")


class ScriptsSpec(CodeSpec, TimingKeys):
    baseline: Annotated[str, readable_by(_is_a_script)]
    candidate: Annotated[str, readable_by(_is_a_script)]
    functions: Texts
    values: str
    dtype: Annotated[str, in_any_case(["float32", "float64"])] = "float64"
    tolerance: Tolerance = Tolerance()


class Side:
    def __init__(self, child, role, timeout):
        self.child, self.role, self.timeout, self.load_ms = child, role, timeout, 0.0

    def ask(self, doing, action, **request):
        return ask(self.child, self.role, doing, {"action": action, **request}, self.timeout)

    def time_calls(self, count):
        return self.ask("being timed", "time_calls", count=count)["ms"]

    def peak_memory_mb(self):
        return self.ask("being timed", "peak_memory")["mb"]


@contextlib.contextmanager
def started(job, role, function, values):
    runtime = Runtime((interpreter_of(job),), None, "Name another python.")
    runtime, child = start_child(CHILD, role, runtime, {})
    with child:
        side = Side(child, role, job.spec.timeout)
        with starting(runtime.command[0], runtime.remedy):
            side.ask("starting", "hello")
        script, start = code_folder(job) / getattr(job.spec, role), time.perf_counter()
        side.ask("loading the script", "load", script=str(script), function=function, values=values)
        side.load_ms = 1000 * (time.perf_counter() - start)
        yield side


def output_of(start, dtype):
    try:
        with start() as side:
            return np.array(side.ask("running", "run")["values"], dtype)
    except Failure as failure:
        return failure


class Scripts(Family[ScriptsSpec]):
    spec = ScriptsSpec

    def jobs(self, spec, folder):
        return [Job(spec, "cpu", tuple(spec.functions), folder)]

    def files(self, spec, folder):
        return code_files(spec, folder) | {spec.values: [folder / spec.values]}

    def examine(self, job, context):
        yield Check("values", Location.in_job(job, job.spec.values).fetch(context).exists(), "It needs its values.")

    def run(self, job, context):
        file = Location.in_job(job, job.spec.values).fetch(context)
        if not file.exists():
            raise UserError(f"{job.spec.values} does not exist.")
        if not (values := json.loads(file.read_text())):
            raise Unavailable("There are no values tonight.")
        for function in job.cells:
            yield self._cell(job, function, values)

    def _cell(self, job, function, values):
        spec = job.spec
        starters = [functools.partial(started, job, role, function, values) for role in ROLES]
        old, new = (output_of(start, spec.dtype) for start in starters)
        fingerprints, pairs = {}, []
        if isinstance(old, Failure) or isinstance(new, Failure):
            verdict = judge_failure(old, new, "check the values.")
        else:
            comparisons = compare_named({function: old}, {function: new}, lambda _: spec.tolerance)
            verdict = Verdict(*overall(comparisons, "output"), None, comparisons)
            fingerprints = {
                role: hashlib.sha256(each).hexdigest() for role, each in zip(ROLES, (old, new), strict=True)
            }
            if spec.timing:
                pairs = time_sides(*starters, spec, verdict)
        result = job.result(
            function,
            verdict.status,
            verdict.reason,
            comparisons=verdict.comparisons,
            findings=[*verdict.findings, Finding(kind="values", message=f"It was given {listing(values)}.")],
            facts={"candidate": spec.candidate, "values_sha256": hashlib.sha256(repr(values).encode()).hexdigest()},
            fingerprints=fingerprints,
            measures={"values": len(values)},
            details={"function": function, "given": {"values": values}},
        )
        if verdict.failure:
            result.details["failure"] = verdict.failure.details
            result.marks = [verdict.failure.how]
        if pairs:
            add_timings(result, pairs, spec.max_slowdown)
        return result

    def summarize(self, results):
        failed = [result for result in results if result.status.fails]
        cells = [result.cell for result in failed]
        message = f"{len(failed)} of {len(results)} functions fail."
        return [Summary(probe=failed[0].probe, kind="functions", message=message, cells=cells)] if failed else []

    def explain(self, job, result, context, inquiry):
        if result.status is not Status.MISMATCH:
            return result.cause
        [index] = result.comparisons[0].worst_index
        value = result.details["given"]["values"][index]
        return {"summary": [f"It is worst for the value {value}."], "key": result.cell, "worst": {"value": value}}


FAMILY = Scripts()
