"""Which filter each texture had at each launch, from run.log."""

import bisect
import json
import re
from collections import defaultdict
from pathlib import Path

from bitwatch.probes.errors import UserError

_FILTER = re.compile(r"\sfilter=(-?[0-9]{1,18})")
_OBJECT = re.compile(r"\sobject=0x([0-9a-f]{1,16})", re.IGNORECASE)
_LAUNCH = re.compile(r"launch\[([0-9]{1,18})\]\s+([\w$%]+)")
_LONGEST_LINE = 1 << 16


class Samplers:
    """Reads the log as a stream: that of a long run is larger than its captures."""

    def __init__(self, log: Path) -> None:
        self._created: dict[int, list[tuple[int, bool]]] = defaultdict(list)
        self._launched: dict[tuple[int, str], int] = {}
        try:
            with log.open("rb") as raw:
                encoding = json.detect_encoding(raw.read(4))
            with log.open(encoding=encoding, errors="replace") as file:
                for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), "")):
                    self._note(number, line)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise UserError(f"{log} cannot be read: {error.strerror}. Check its permissions.") from None

    def _note(self, number: int, line: str) -> None:
        if "cuTexObjectCreate" in line:
            if (mode := _FILTER.search(line)) and (handle := _OBJECT.search(line, mode.end())):
                self._created[int(handle[1], 16)].append((number, int(mode[1]) == 1))
        elif launch := _LAUNCH.search(line):
            self._launched.setdefault((int(launch[1]), launch[2]), number)

    def is_bilinear(self, sequence: int, kernel: str, handle: int) -> bool | None:
        created = self._created.get(handle, [])
        if (launched := self._launched.get((sequence, kernel))) is None:
            # Handles are reused, so without the launch's line only a handle that never changed tells.
            filters = {bilinear for _, bilinear in created}
            return filters.pop() if len(filters) == 1 else None
        earlier = bisect.bisect_left(created, (launched, False))
        return created[earlier - 1][1] if earlier else None
