"""Runs one side, for `runtimes/child_loop.py`.

Within its one request it tells bitwatch of each event, such as a stage, and waits for the answer. So a stage is copied
before the side's code goes on, and can be replaced by the baseline's.
"""

from __future__ import annotations

import functools
import gc
import importlib
import os
import platform
import random
import sys
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bitwatch.probes.runtimes.child_loop import BaseServer, load_script, location_of

HERE = Path(__file__).parent
RUNTIMES = HERE.parent.parent / "runtimes"


class Server(BaseServer):
    def hello(self) -> dict[str, Any]:
        self.tensors, self.modules = load_script(HERE / "tensors.py"), load_script(HERE / "torch_modules.py")
        self._importing, self._turn = load_script(RUNTIMES / "child_imports.py"), threading.RLock()
        self.devices: Any = None
        self.guesses: dict[tuple[str, str], str] = {}
        """The library that a parameter's input came from in the first case, before the side had imported any more."""
        return {"python": platform.python_version()}

    def tell(self, event: str, **fields: Any) -> dict[str, Any]:
        """An event that ends the side gets no answer, so the side's own `except` cannot swallow it."""
        with self._turn:
            return dict(self.exchange({"event": event, **fields}))

    def note(self, kind: str, message: str) -> None:
        self.tell("note", kind=kind, message=message)

    def refuse(self, message: str) -> None:
        self.tell("refused", message=message)

    def record(
        self,
        side: dict[str, Any],
        folders: list[str],
        scratch: str,
        seed: int,
        seed_was_given: bool,
        has_inputs: bool,
        library: str | None,
        module_inputs: bool,
        only_load: bool,
        device: dict[str, Any],
    ) -> dict[str, Any]:
        self.seed_was_given = seed_was_given
        if self.devices is None:
            self._prepare(seed, device)
            self._importing.search_in(folders)
        else:  # a further case, which starts as the first did
            self._importing.forget_own_code()
            _seed(seed)
        self.files = self.tensors.Files(Path(scratch), self.devices.helpers)
        self.recorder = load_script(HERE / "recording.py").Recorder(self, module_inputs)
        self.arguments: Any = None
        try:
            if "dumps" in side:
                self._read_dumps([] if only_load else side["dumps"])
            else:
                subject, namespace = self._find(**side)
                arguments = load_script(HERE / "arguments.py")
                self.arguments = arguments.Arguments(self, namespace, seed, has_inputs, library)
                if not only_load:
                    self.recorder.follow(subject)
                elif self.arguments.wants_device(subject):
                    self.tell("wants_device")
            return {}
        except BaseException as error:  # sys.exit too: a side that stops early has not passed
            return self._describe(error)
        finally:
            self.devices.close()

    def _prepare(self, seed: int, device: dict[str, Any]) -> None:
        """Seeds are set once, before the side's file is read, so that any seed of its own holds."""
        gc.enable()
        sys.stdin = Path(os.devnull).open()  # noqa: SIM115 - the side must not read our requests
        _seed(seed)
        self.tell("version", library="numpy", version=np.__version__, location=location_of(np))
        helpers = functools.partial(load_script, RUNTIMES / "tenstorrent/child/device.py")
        self.devices = load_script(HERE / "devices.py").Devices(self.tell, helpers, device)

        def seed_torch(torch: Any) -> None:
            torch.manual_seed(seed)
            self.tell("version", library="torch", version=str(torch.__version__), location=location_of(torch))

        def lacking(name: str) -> None:
            self.tell("lacks", module=name)

        self._importing.Watch("torch", lambda: None, seed_torch, lacking)
        self._importing.Watch("ttnn", self.devices.before_import, self.devices.after_import, lacking)

    def _read_dumps(self, dumps: list[list[str]]) -> None:
        import ttnn

        for name, path in dumps:
            self.tell("reading", path=path)
            self.recorder.record(name, ttnn.load_tensor(path))

    def _find(self, file: str | None, module: str | None, name: str | None) -> tuple[Any, Mapping[str, Any]]:
        if file and not name:
            return self._importing.load_saved(Path(file)), {}
        found = self._importing.load_file(Path(file)) if file else importlib.import_module(str(module))
        namespace = vars(found)
        for part in str(name).split("."):
            if not hasattr(found, part):
                choices = [key for key, each in namespace.items() if callable(each) and not key.startswith("_")]
                self.tell("not_found", name=name, choices=choices)
            found = getattr(found, part)
        return found, namespace

    def _describe(self, error: BaseException) -> dict[str, Any]:
        frames = traceback.extract_tb(error.__traceback__)
        ours = (str(HERE), str(RUNTIMES), "<", importlib.__file__)
        frames[:] = [each for each in frames if not each.filename.startswith(ours)]
        print("".join(frames.format()[-6:]), end="", file=sys.stderr, flush=True)
        own = [each for each in frames if "-packages" not in each.filename] or frames
        said = self.devices.helpers().reason_of(error) if "ttnn" in sys.modules else str(error)
        missing = [each.name for each in _chain(error) if isinstance(each, ModuleNotFoundError) and each.name]
        wrong_library = self.arguments and isinstance(error, (TypeError, AttributeError))
        other = self.arguments.other_library if wrong_library else None
        return {
            "event": "raised",
            "message": f"{type(error).__name__}: {said}",
            "where": f"{Path(own[-1].filename).name}, line {own[-1].lineno}" if own else None,
            "missing": missing[0] if missing and isinstance(error, ImportError) else None,
            "bad_source": isinstance(error, SyntaxError) and str(error.filename).lower().endswith(".py"),
            "other_library": other if other == "numpy" or "torch" in sys.modules else None,
        }


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def _chain(error: BaseException | None) -> list[BaseException]:
    found: list[BaseException] = []
    while error is not None and error not in found:
        found.append(error)
        error = error.__cause__ or error.__context__
    return found
