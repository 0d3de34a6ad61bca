import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from bitwatch import Unavailable
from bitwatch.probes.runtimes.child import LOG_TAIL_BYTES, Child, ChildDied

from support import needs_proc, processes_with, wait_for

REPLY = "print('banner', '@bitwatch {\"ok\": 1}', flush=True)"
GRANDCHILD = "subprocess.Popen(['sleep', '600'])"


def python(code, **variables):
    return Child([sys.executable, "-c", f"import ctypes, os, subprocess, sys, time\n{code}"], Path.cwd(), variables)


def test_a_reply_is_found_among_other_output():
    with python(f"input(); print('x' * 200_000); sys.stderr.write('y' * 200_000); {REPLY}") as child:
        assert child.ask({}, 60) == {"ok": 1}


@pytest.mark.parametrize(
    ("code", "signal", "what"),
    [
        ("ctypes.string_at(0)", "SIGSEGV", "killed by SIGSEGV"),
        ("os.kill(os.getpid(), 9)", "SIGKILL", "out of memory"),
        (f"{GRANDCHILD}; os.abort()", "SIGABRT", "killed by SIGABRT"),
        ("sys.exit(139)", "SIGSEGV", "killed by SIGSEGV"),
        ("sys.exit(0)", None, "exited with status 0"),
    ],
)
def test_a_death_comes_with_its_signal_and_last_words(code, signal, what):
    words = "sys.stderr.buffer.write(b'\\xff' + b'.' * 9000 + b'last words'); sys.stderr.flush()"
    with python(f"{words}; {code}") as child, pytest.raises(ChildDied) as caught:
        child.ask({}, 60)
    assert caught.value.signal == signal
    assert what in caught.value.what
    assert caught.value.stderr_tail.endswith("last words")
    assert len(caught.value.stderr_tail) <= LOG_TAIL_BYTES


@pytest.mark.parametrize("code", ["time.sleep(600)", "os.close(1); time.sleep(600)", "while 1: print('.')"])
def test_a_hang_ends_at_the_deadline(code):
    with python(code) as child, pytest.raises(ChildDied, match="timed out"):
        child.ask({}, 0.3)


def test_a_program_that_cannot_start():
    with pytest.raises(Unavailable, match="cannot be started"):
        Child(["./absent"], Path.cwd())


@needs_proc
def test_a_grandchild_ends_with_the_block():
    mark = uuid.uuid4().hex
    with python(f"{GRANDCHILD}; {REPLY}; time.sleep(600)", MARK=mark) as child:
        child.ask({}, 60)
        wait_for(lambda: len(processes_with(f"MARK={mark}")) == 2)
    wait_for(lambda: not processes_with(f"MARK={mark}"), 10)


@needs_proc
def test_no_child_outlives_a_parent_that_is_killed():
    mark = uuid.uuid4().hex
    code = f"""
from bitwatch.probes.runtimes.child import Child
Child(['sh', '-c', 'trap "" TERM HUP; sleep 600 & sleep 600; true'], '.', {{'MARK': '{mark}'}}).ask({{}}, 600)"""
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        wait_for(lambda: len(processes_with(f"MARK={mark}")) == 3)
        parent.kill()
    wait_for(lambda: not processes_with(f"MARK={mark}"), 10)
