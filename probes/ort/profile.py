"""Reading ONNX Runtime's profile."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_KERNEL = "_kernel_time"


@dataclass(frozen=True)
class NodeRun:
    name: str
    op: str
    provider: str
    microseconds: int

    @property
    def is_compiled(self) -> bool:
        """A piece of the graph that its provider compiled into one opaque node."""
        return self.name.startswith(f"{self.provider}_")


@dataclass(frozen=True)
class Profile:
    path: Path
    runs: list[list[NodeRun]]
    """The nodes of each call of the model, in order."""

    @property
    def nodes(self) -> list[NodeRun]:
        """Each node once, whichever calls ran it."""
        return list({(node.name, node.op, node.provider): node for run in self.runs for node in run}.values())

    def time_by_op(self) -> dict[str, float]:
        """Milliseconds in the last call, which is warm, slowest op first."""
        totals: dict[str, int] = defaultdict(int)
        for node in self.runs[-1] if self.runs else []:
            totals[node.op] += node.microseconds
        return {op: total / 1000 for op, total in sorted(totals.items(), key=lambda item: -item[1])}


def read_profile(path: Path) -> Profile:
    text = path.read_text(errors="replace")
    try:
        events = json.loads(text)
    except ValueError:
        events = _salvage(text)
    runs: list[list[NodeRun]] = [[]]
    for event in events:
        name, arguments = event.get("name", ""), event.get("args", {})
        if event.get("cat") == "Node" and name.endswith(_KERNEL):
            node = NodeRun(name.removesuffix(_KERNEL), arguments["op_name"], arguments["provider"], int(event["dur"]))
            runs[-1].append(node)
        elif name == "model_run":  # written when a call ends
            runs.append([])
    return Profile(path, [run for run in runs if run])


def _salvage(text: str) -> list[dict[str, Any]]:
    """Some releases write node names into the JSON unescaped, so one quote or backslash in a name breaks it."""
    events = []
    for piece in text.split('{"cat" : "')[1:]:
        if head := re.match(r'(\w+)".*?"dur" :(\d+).*?"name" :"(.*?)","args" : \{(.*)', piece, re.DOTALL):
            arguments = dict(re.findall(r'"(op_name|provider)" : "([^"]*)"', head[4]))
            events.append({"cat": head[1], "dur": head[2], "name": head[3], "args": arguments})
    return events
