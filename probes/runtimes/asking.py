"""Released under this name, for authors of families. It lives in `runtimes.rpc`."""

from bitwatch.probes.errors import Failure
from bitwatch.probes.runtimes.rpc import CHILD_LOOP, ask, start_child, starting

__all__ = ["CHILD_LOOP", "Failure", "ask", "start_child", "starting"]
