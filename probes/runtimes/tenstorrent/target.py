"""What ttnn runs on. A card gives everything, a simulator no times, and the mock neither times nor numbers."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bitwatch.probes.errors import Unavailable
from bitwatch.probes.runtimes.host_lock import host_lock
from bitwatch.probes.runtimes.machine import has_tenstorrent_card
from bitwatch.probes.runtimes.tenstorrent.mock import BOARDS, Board, mock_variables

BoardName = Literal["p150", "n150"]
SIMULATOR, MOCK = "TT_METAL_SIMULATOR", "TT_METAL_MOCK_CLUSTER_DESC_PATH"
NO_CARD = "There is no Tenstorrent card here. Use --plan p150 or n150 (plan, in a suite), or set TT_METAL_SIMULATOR."
# The inspector would open a port.
_QUIET = {"TT_METAL_INSPECTOR": "0", "TT_METAL_INSPECTOR_RPC": "0"}
_PATHS = (SIMULATOR, MOCK, "TT_METAL_HOME", "TT_METAL_RUNTIME_ROOT", "TT_METAL_CACHE", "TT_METAL_LOGS_PATH")


@dataclass(frozen=True)
class Target:
    """What was asked for. Only a read-back, `keeps_data` in `child/device.py`, shows that it really computes."""

    kind: Literal["card", "simulator", "mock"]
    board: Board | None = None
    """The one that the mock imitates."""

    @classmethod
    def of(cls, plan: BoardName | None) -> "Target":
        if plan:
            return cls("mock", BOARDS[plan])
        return cls("simulator" if os.environ.get(SIMULATOR) else "card")

    @property
    def computes(self) -> bool:
        return self.kind != "mock"

    @property
    def gives_times(self) -> bool:
        """Under slow dispatch, capturing a trace kills the process."""
        return self.kind == "card" and "TT_METAL_SLOW_DISPATCH_MODE" not in os.environ

    def check_present(self) -> None:
        """Saves installing a ttnn that would have nothing to open."""
        if self.kind == "card" and not has_tenstorrent_card():
            raise Unavailable(NO_CARD)
        if self.kind == "simulator" and not Path(os.environ[SIMULATOR]).exists():
            raise Unavailable(f"{SIMULATOR} names {os.environ[SIMULATOR]}, which does not exist. Correct or unset it.")

    def variables(self, python: Sequence[str], folder: Path) -> dict[str, str | None]:
        """For a child of that interpreter. `folder` is its own, and should be where it starts: ttnn writes there."""
        if self.board:
            # The user's own settings are for a real device, and would make this one wait for it or imitate another.
            inherited = dict.fromkeys(name for name in os.environ if name.startswith("TT_") or name == "ARCH_NAME")
            return {**inherited, **_QUIET, **mock_variables(self.board, python, folder)}
        defaults = _QUIET | ({"TT_METAL_SLOW_DISPATCH_MODE": "1"} if self.kind == "simulator" else {})
        paths = {name: str(Path(os.environ[name]).absolute()) if os.environ[name] else None for name in _set(_PATHS)}
        return {**{name: os.environ.get(name, value) for name, value in defaults.items()}, **paths}

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """A card serves one process at a time."""
        return host_lock("tenstorrent", "with the card") if self.kind == "card" else contextlib.nullcontext()


def _set(names: Sequence[str]) -> list[str]:
    return [name for name in names if name in os.environ]
