"""Starting Prefect's programs, which otherwise spend a third of a short life on collecting garbage."""

import gc

COMMAND_THRESHOLD = 50_000
# Imports make about a million objects that all stay alive, so the first collection waits for them, and the last, at
# exit, is skipped. It is text, since a deployment's command must also run on a worker with an older bitwatch.
_RUN_MODULE = (
    "import atexit, gc, runpy, sys; gc.set_threshold(1_000_000); "
    f"gc.callbacks.append(lambda *_: gc.set_threshold({COMMAND_THRESHOLD})); atexit.register(gc.freeze); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def module_arguments(module: str, *arguments: str) -> list[str]:
    """What follows `python`, in place of `-m module arguments`."""
    return ["-c", _RUN_MODULE, module, *arguments]


def end_start_up() -> None:
    """Before work on tensors, whose memory must not wait long for the first collection."""
    gc.freeze()
    gc.set_threshold(COMMAND_THRESHOLD)
