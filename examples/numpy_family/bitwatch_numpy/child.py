"""Runs in each side's own interpreter."""

from pathlib import Path
from typing import Any

import numpy

from bitwatch.probes.runtimes.child_loop import BaseServer, load_script


class Server(BaseServer):
    def hello(self) -> dict[str, Any]:
        return {"version": numpy.__version__, "location": numpy.__path__[0]}

    def load(self, path: str) -> dict[str, Any]:
        self.compute = load_script(Path(path)).compute
        return {}

    def call(self) -> dict[str, Any]:
        return {"output": self.compute(*self.inputs.values())}
