"""Servers that bitwatch starts for itself: on loopback, or else behind a password."""

import contextlib
import http.client
import ipaddress
import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bitwatch.probes.errors import Unavailable, UserError, one_line
from bitwatch.probes.runtimes.child import Child

LOOPBACK = "127.0.0.1"
START_SECONDS = 300
STOP_SECONDS = 10
_EVERY_ADDRESS = ("0.0.0.0", "")


@dataclass(frozen=True)
class Listening:
    host: str = LOOPBACK
    login: str | None = field(default=None, repr=False)
    """USER:PASSWORD."""

    @classmethod
    def on(cls, host: str, setting: str) -> "Listening":
        """With the login that the variable `setting` holds, without which the host must be loopback."""
        try:
            is_loopback = host == "localhost" or ipaddress.IPv4Address(host).is_loopback
        except ValueError:  # a name
            is_loopback = False
        user, _, password = (login := os.environ.get(setting, "")).partition(":")
        if not (user and password) and (login or not is_loopback):
            raise UserError(
                f"it needs a password to be served on {one_line(host, 80)}. Set {setting} to USER:PASSWORD."
            )
        return cls(host, login or None)

    @property
    def own_host(self) -> str:
        """Where this machine reaches it."""
        return LOOPBACK if self.host in _EVERY_ADDRESS else self.host

    @property
    def public_host(self) -> str:
        return socket.gethostname() if self.host in _EVERY_ADDRESS else self.host


ON_LOOPBACK = Listening()


def free_port(wanted: int = 0, option: str = "--port", host: str = LOOPBACK) -> int:
    """Check that the wanted port is free. With 0, the system picks one."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, wanted))
        except (OSError, OverflowError) as error:
            raise UserError(
                f"port {wanted} of {one_line(host, 80)} cannot be used: {error}. Choose another with {option}."
            ) from None
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def serving(
    name: str,
    command: Sequence[str],
    folder: Path,
    variables: Mapping[str, str],
    port: int,
    health_path: str,
    host: str = LOOPBACK,
) -> Iterator[Child]:
    """Start a server, wait until it answers, and stop it when the block ends."""
    with Child(command, folder, variables, log_stdout=True) as server:
        deadline = time.monotonic() + START_SECONDS
        while not _answers(host, port, health_path):
            if not server.running or time.monotonic() > deadline:
                raise Unavailable(f"{name} did not start. Its log ends: {one_line(server.log_tail()[-600:], 600)}")
            time.sleep(0.2)
        try:
            yield server
        finally:
            server.stop(STOP_SECONDS)


def _answers(host: str, port: int, path: str) -> bool:
    # http.client, since urllib would send even a loopback request to the user's proxy.
    try:
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=2)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
