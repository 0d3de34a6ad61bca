"""Released under this name, for authors of families. It lives in `runtimes.session`."""

from bitwatch.probes.errors import Failure
from bitwatch.probes.runtimes.child import Child, ChildDied
from bitwatch.probes.runtimes.environments import Runtime
from bitwatch.probes.runtimes.session import CHILD_LOOP, ask, start_child, starting

__all__ = ["CHILD_LOOP", "Child", "ChildDied", "Failure", "Runtime", "ask", "start_child", "starting"]
