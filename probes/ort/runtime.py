"""Finding or building the interpreter that holds a side's ONNX Runtime."""

import sys
from pathlib import Path

from packaging.version import Version

from bitwatch.probes.errors import Unavailable, tried_once
from bitwatch.probes.ort.side import Side
from bitwatch.probes.runtimes.environments import Environment, Runtime
from bitwatch.probes.runtimes.interpreters import named_interpreter
from bitwatch.probes.runtimes.machine import has_cuda_driver
from bitwatch.probes.runtimes.packages import latest_release

FIRST_WITH_NUMPY_2 = Version("1.19")  # earlier releases import under numpy 2, and then segfault
FIRST_WITH_CUDA_EXTRAS = Version("1.21")


class Runtimes:
    """Resolves sides for one job, in which `latest` means one release throughout."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest = tried_once(latest_release)
        self._ensure = tried_once(Environment.ensure)

    def latest(self, side: Side) -> Version:
        return self._latest(side.execution_provider.package)

    def resolve(self, side: Side) -> Runtime:
        if side.python or side.version == "installed":
            python = named_interpreter(side.python, self._folder) if side.python else sys.executable
            release = None if side.version == "installed" else Version(side.version)
            return Runtime((python,), release, "Install it there, or name a release such as latest.")
        provider = side.execution_provider
        if provider.pool == "cuda" and not has_cuda_driver():
            raise Unavailable(
                f"{provider.name} is not available: this machine has no NVIDIA GPU driver (libcuda.so.1). "
                "Run the probe on a machine with a CUDA GPU."
            )
        release = self.latest(side) if side.version == "latest" else Version(side.version)
        environment = Environment(
            provider.package,
            release,
            extras=("cuda", "cudnn") if provider.pool == "cuda" and release >= FIRST_WITH_CUDA_EXTRAS else (),
            companions=("numpy<2",) if release < FIRST_WITH_NUMPY_2 else (),
        )
        self._ensure(environment)
        return environment.runtime
