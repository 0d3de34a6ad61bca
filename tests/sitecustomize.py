"""Python runs this first in a process that has this folder on PYTHONPATH, as the fixture `quick_servers` arranges.

That reaches the processes which MLflow starts for itself, and the compose file's own commands.
"""

import atexit
import gc

import store_template

gc.set_threshold(500_000)
atexit.register(gc.freeze)
store_template.install()
