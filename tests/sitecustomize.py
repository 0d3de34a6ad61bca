"""Python runs this first in a process that has this folder on PYTHONPATH, as the fixture `quick_servers` arranges.

That reaches the processes which MLflow starts for itself, and the compose file's own commands.
"""

import atexit
import gc
import sys

import store_template
import warm_servers

if warm_servers.is_wanted(sys.orig_argv[1:]):
    warm_servers.hand_over(sys.orig_argv[1:])
gc.set_threshold(500_000)
atexit.register(gc.freeze)
store_template.install()
