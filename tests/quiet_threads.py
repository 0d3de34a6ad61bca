"""Has idle threads sleep. Left to spin, they take more CPU time than a test's tiny model does, from the other tests.

Spinning changes no result but a race's. So the `full` tests, which look for races, leave it on, as
`support.COMMAND` does.
"""

import os

SETTING = "TESTS_QUIET_THREADS"


def install():
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # the least; numpy reads it on import
    from bitwatch.probes.ort.session import NO_SPINNING, OrtSession

    def ask(session, doing, action, /, **arguments):
        if "settings" in arguments and os.environ.get(SETTING):
            arguments["settings"] = NO_SPINNING | arguments["settings"]
        return super(OrtSession, session).ask(doing, action, **arguments)

    OrtSession.ask = ask
