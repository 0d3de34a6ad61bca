"""Finding or building the interpreter that holds a side's ttnn."""

import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from packaging.version import InvalidVersion, Version

from bitwatch.probes.errors import one_line
from bitwatch.probes.runtimes.environments import Environment, Runtime
from bitwatch.probes.runtimes.interpreters import named_interpreter
from bitwatch.probes.runtimes.packages import latest_release

DEFAULT_RELEASE = "0.81.1"
_PYTHONS_WITH_WHEELS = ("3.10", "3.12", "3.13", "3.14")  # the last two in case a release moves on


@dataclass(frozen=True)
class TtnnChoice:
    version: str
    """A release, `latest` or `installed`."""
    python: str | None = None

    @classmethod
    def of(cls, written: str | None, for_mock: bool = False) -> Self:
        """The mock is a workaround that is known to suit one release, so that is its default whatever is installed."""
        if written is None:
            return cls("installed" if not for_mock and importlib.util.find_spec("ttnn") else DEFAULT_RELEASE)
        version = written.strip()
        before, separator, python = version.partition("python=")
        if separator and python and before.strip(", ") in ("", "installed"):
            return cls("installed", python)
        if version.lower() in ("latest", "installed"):
            return cls(version.lower())
        try:
            return cls(str(Version(version)))
        except InvalidVersion:
            raise ValueError(
                f'"{one_line(written, 80)}" is not a ttnn. Write a release such as {DEFAULT_RELEASE}, latest, '
                "installed or python=PATH."
            ) from None

    @property
    def is_release(self) -> bool:
        """Whether bitwatch installs it."""
        return self.version != "installed"

    def resolve(self, folder: Path, also: Sequence[str] = ()) -> Runtime:
        """`also` are further requirements, which a release's environment then gets."""
        if not self.is_release:
            python = named_interpreter(self.python, folder) if self.python else sys.executable
            return Runtime((python,), None, f"Install ttnn there, or name a release such as {DEFAULT_RELEASE}.")
        release = latest_release("ttnn", _PYTHONS_WITH_WHEELS) if self.version == "latest" else Version(self.version)
        environment = Environment("ttnn", release, companions=tuple(also))
        environment.ensure()
        return environment.runtime
