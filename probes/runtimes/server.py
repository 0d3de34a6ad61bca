"""Servers that bitwatch starts for itself, on loopback."""

import contextlib
import http.client
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from bitwatch.probes.errors import Unavailable, UserError, one_line
from bitwatch.probes.runtimes.child import Child

LOOPBACK = "127.0.0.1"
START_SECONDS = 300
STOP_SECONDS = 10


def free_port(wanted: int = 0, option: str = "--port") -> int:
    """Check that the wanted port is free. With 0, the system picks one."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, wanted))
        except (OSError, OverflowError) as error:
            raise UserError(f"port {wanted} cannot be used: {error}. Choose another with {option}.") from None
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def serving(
    name: str, command: Sequence[str], folder: Path, variables: Mapping[str, str], port: int, health_path: str
) -> Iterator[Child]:
    """Start a server, wait until it answers, and stop it when the block ends."""
    with Child(command, folder, variables, log_stdout=True) as server:
        deadline = time.monotonic() + START_SECONDS
        while not _answers(port, health_path):
            if not server.running or time.monotonic() > deadline:
                raise Unavailable(f"{name} did not start. Its log ends: {one_line(server.log_tail()[-600:], 600)}")
            time.sleep(0.2)
        try:
            yield server
        finally:
            server.stop(STOP_SECONDS)


def _answers(port: int, path: str) -> bool:
    # http.client, since urllib would send even a loopback request to the user's proxy.
    try:
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=2)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
