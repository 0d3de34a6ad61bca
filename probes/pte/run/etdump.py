"""What the runtime's tracer tells: the time by op, and with an ETRecord the first op that leaves the exported graph."""

import statistics
from collections import Counter
from pathlib import Path

from bitwatch.probes.cases.stored import StoredTensors
from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.files.flatbuffer import Damaged, decode
from bitwatch.probes.numerics.compare import compare_tensors
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.pte.details import PteCause
from bitwatch.probes.pte.reader.program import PORTABLE, Method, byte_count
from bitwatch.probes.pte.reader.schemas import ETDUMP
from bitwatch.probes.pte.run.session import PteSession
from bitwatch.probes.result import Status

_SPARE_BYTES_A_TENSOR = 128


def time_by_op(path: Path, method: Method) -> dict[str, float]:
    """Milliseconds a call for each op type, slowest first, as the median of the calls after the first.

    ExecuTorch's own reader takes many seconds to import.
    """
    data = memoryview(path.read_bytes())
    if bytes(data[8:12]) != b"ED00":
        raise Damaged("it is not an ETDump")
    names = {op.instruction: op.name if op.backend == PORTABLE else op.backend for op in method.ops}
    calls = []
    for run in decode(data[4:], ETDUMP).root["runs"]:  # the file starts with its own size
        events = [event["profile"] for event in run["events"] if event["profile"]]
        opened = {event["instruction"] for event in events if event["delegate_name"]}
        times: Counter[str] = Counter()
        for event in events:
            whole = event["name"] == "OPERATOR_CALL" or (
                event["name"] == "DELEGATE_CALL" and event["instruction"] not in opened
            )
            # XNNPACK numbers the ops of one type, as in "Convolution (NHWC, F32) IGEMM #2".
            if name := event["delegate_name"].partition(" #")[0] or (whole and names.get(event["instruction"])):
                times[name] += event["end"] - event["start"]
        calls += [times] if times else []
    calls = calls[1:] or calls
    medians = {name: statistics.median(call[name] for call in calls) / 1e6 for name in set().union(*calls)}
    return dict(sorted(medians.items(), key=lambda pair: -pair[1]))


def first_departure(session: PteSession, method: Method, etrecord: Path, tolerance: Tolerance) -> PteCause:
    """The session has the method loaded and fed."""
    folder = session.new_folder()
    arguments = {"etrecord": str(etrecord), "folder": str(folder), "debug_bytes": _debug_bytes(method)}
    compared = 0
    for step in session.ask("following its etrecord", "intermediates", **arguments)["steps"]:
        exported, ran = StoredTensors.listed(step["tensors"], folder).values()
        if exported.size != ran.size or exported.dtype != ran.dtype:  # such as a quantised tensor against its floats
            continue
        compared += 1
        found = compare_tensors(exported, ran.reshape(exported.shape), tolerance)
        if found.status is Status.MISMATCH:
            nodes = [one_line(name, 100) for name in step["nodes"]]
            what = "partition" if any("DELEGATE" in str(call).upper() for call in step["calls"]) else "op"
            before = f"The {compared - 1} before it agree." if compared > 1 else "It is the first that was compared."
            summary = f"The first {what} that departs from the exported graph is {listing(nodes)}: {found.reason}."
            return PteCause(nodes=nodes, departs_in=what, summary=[summary, before])
    if not compared:
        return PteCause(summary=["No op of the ETRecord could be matched with the program's. Is it from this export?"])
    agreed = f"All {compared} ops and partitions that could be compared agree with the exported graph in the ETRecord."
    return PteCause(nodes=[], summary=[agreed])


def _debug_bytes(method: Method) -> int:
    """Room for every tensor that the runtime logs. ExecuTorch aborts when the buffer is full."""
    tensors = [value for op in method.ops for value in op.outputs] + method.outputs
    tensors += [value for partition in method.partitions for value in partition.arguments]
    sizes = (byte_count(each.traits["dtype"], each.traits["shape"]) or 0 for each in tensors if each.kind == "tensor")
    return (1 << 20) + 2 * sum(size + _SPARE_BYTES_A_TENSOR for size in sizes)
