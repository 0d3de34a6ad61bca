"""What this machine gives a side that imports ttnn."""

from collections.abc import Sequence
from pathlib import Path

from bitwatch.probes.errors import Unavailable
from bitwatch.probes.runtimes.tenstorrent.mock import BOARDS
from bitwatch.probes.runtimes.tenstorrent.target import MOCK, SIMULATOR, Target


def device_variables(target: Target, python: Sequence[str], folder: Path) -> dict[str, str | None]:
    """A side runs among the user's files, which is where ttnn would otherwise write its logs."""
    return {"TT_METAL_LOGS_PATH": str(folder), **target.variables(python, folder)}


def host_variables(folder: Path) -> dict[str, str | None]:
    """With no device, ttnn still needs a cluster file to tile a host tensor."""
    (cluster := folder / "cluster.yaml").write_text(BOARDS["p150"].cluster)
    own = {MOCK: str(cluster), SIMULATOR: None, "TT_METAL_CACHE": str(folder / "cache")}
    return device_variables(Target("card"), (), folder) | own


def mock_was_opened(folder: Path, other_caches: Sequence[Path]) -> bool:
    """A process that the side started inherits the mock, and leaves its firmware in the cache that it was given."""
    caches = folder / "cache", *folder.glob("*/cache"), *other_caches
    return any(any(cache.rglob("*.elf")) for cache in caches)


def is_present(target: Target) -> bool:
    try:
        target.check_present()
    except Unavailable:
        return False
    return True
