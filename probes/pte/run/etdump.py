"""Time by op, from an ETDump. ExecuTorch's own reader takes many seconds to import."""

import statistics
from collections import Counter
from pathlib import Path

from bitwatch.probes.pte.reader.flatbuffer import Damaged, decode
from bitwatch.probes.pte.reader.program import PORTABLE, Method
from bitwatch.probes.pte.reader.schemas import ETDUMP


def time_by_op(path: Path, method: Method) -> dict[str, float]:
    """Milliseconds a call for each op type, slowest first, as the median of the calls after the first."""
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
