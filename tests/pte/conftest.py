import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import python_with_executorch, write_program


@pytest.fixture(scope="session")
def warm_python():
    """It takes a script and its arguments."""
    script = Path(__file__).with_name("warm_python.py")
    variables = os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}  # a session sets it, and torch reads it on import
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        address = f"{folder}/socket"
        command = [python_with_executorch(), "-I", script, address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as server:
            assert b"ready\n" in server.stdout
            client = shlex.join([sys.executable, "-IS", str(script), address])
            yield write_program(f"{folder}/python", f'exec {client} "$@"')
