"""The first op or partition whose output leaves that of the exported graph, by way of an ETRecord."""

from pathlib import Path

from pydantic import JsonValue

from bitwatch.probes.cases.stored import StoredTensors
from bitwatch.probes.errors import listing, one_line
from bitwatch.probes.numerics.compare import compare_tensors
from bitwatch.probes.numerics.tolerance import Tolerance
from bitwatch.probes.pte.reader.program import Method, byte_count
from bitwatch.probes.pte.run.session import Session
from bitwatch.probes.result import Status

_SPARE_BYTES_A_TENSOR = 128


def first_departure(session: Session, method: Method, etrecord: Path, tolerance: Tolerance) -> dict[str, JsonValue]:
    """A cause. The session has the method loaded and fed."""
    steps, folder = session.intermediates(etrecord, _debug_bytes(method))
    compared = 0
    for step in steps:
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
            return {"nodes": list(nodes), "departs_in": what, "summary": [summary, before]}
    if not compared:
        return {"summary": ["No op of the ETRecord could be matched with the program's. Is it from this export?"]}
    agreed = f"All {compared} ops and partitions that could be compared agree with the exported graph in the ETRecord."
    return {"nodes": [], "summary": [agreed]}


def _debug_bytes(method: Method) -> int:
    """Room for every tensor that the runtime logs. ExecuTorch aborts when the buffer is full."""
    tensors = [value for op in method.ops for value in op.outputs] + method.outputs
    tensors += [value for partition in method.partitions for value in partition.arguments]
    sizes = (byte_count(each.traits["dtype"], each.traits["shape"]) or 0 for each in tensors if each.kind == "tensor")
    return (1 << 20) + 2 * sum(size + _SPARE_BYTES_A_TENSOR for size in sizes)
