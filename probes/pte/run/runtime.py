"""Finding or building the interpreter that holds a side's ExecuTorch."""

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

DEFAULT_RELEASE = "1.5.1"
OLDEST_RELEASE = Version("1.0")
# A wheel loads only beside a torch near the one that it was built with. These ask for any newer one, or for none.
_TORCH_FOR = {(1, 1): "2.10.0", (1, 2): "2.11.0", (1, 3): "2.12.0", (1, 4): "2.13.0", (1, 5): "2.13.0"}


@dataclass(frozen=True)
class RuntimeChoice:
    version: str
    """A release, `latest` or `installed`."""
    python: str | None = None
    torch: str | None = None

    @classmethod
    def of(cls, written: str | None) -> Self:
        if written is None:
            return cls("installed" if importlib.util.find_spec("executorch") else DEFAULT_RELEASE)
        if written.startswith("python="):
            return cls("installed", python=written.removeprefix("python="))
        version, separator, torch = written.replace(" ", "").partition(",torch=")
        try:
            if separator:
                Version(torch)
            if version != "latest" and (separator or version != "installed") and Version(version) < OLDEST_RELEASE:
                raise ValueError(f"ExecuTorch {version} cannot be run. The oldest that can is {OLDEST_RELEASE}.")
        except InvalidVersion:
            raise ValueError(
                f'"{one_line(written, 80)}" is not a runtime. Write a release such as {DEFAULT_RELEASE}, latest, '
                "installed, python=PATH, or RELEASE,torch=RELEASE."
            ) from None
        return cls(version, torch=torch or None)

    def resolve(self, folder: Path, also: Sequence[str] = ()) -> Runtime:
        """`also` are further requirements, which a release's environment then gets."""
        if self.version == "installed":
            python = named_interpreter(self.python, folder) if self.python else sys.executable
            return Runtime((python,), None, f"Install it there, or name a release such as {DEFAULT_RELEASE}.")
        release = latest_release("executorch") if self.version == "latest" else Version(self.version)
        torch = self.torch or _TORCH_FOR.get((release.major, release.minor))
        environment = Environment("executorch", release, companions=(f"torch=={torch}" if torch else "torch", *also))
        environment.ensure()
        return environment.runtime
