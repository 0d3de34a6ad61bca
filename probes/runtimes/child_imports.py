"""For child scripts: loading the user's code, and acting at the moment when it imports torch or ttnn."""

from __future__ import annotations

import gc
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from importlib import machinery
from pathlib import Path
from typing import Any

_STANDARD_LIBRARY = str(Path(os.__file__).parent)


class Watch:
    """An import finder. `lacking` is called if the side's own code asks for a library that is not there."""

    def __init__(
        self, name: str, before: Callable[[], None], after: Callable[[Any], None], lacking: Callable[[str], None]
    ) -> None:
        self._name, self._before, self._after, self._lacking = name, before, after, lacking
        if name in sys.modules:
            before()
            after(sys.modules[name])
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        found: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if found is None or found.loader is None:  # the second is a mere folder of that name
            if found is not None or _asked_by_the_user():
                self._lacking(name)
            return found
        execute = found.loader.exec_module

        def execute_watched(module: Any) -> None:
            self._before()
            execute(module)
            self._after(module)

        found.loader.exec_module = execute_watched
        return found


def _asked_by_the_user() -> bool:
    """Libraries look for torch and do without. A side that does so would fall back in silence."""
    frame: Any = sys._getframe(2)
    while frame and "importlib" in frame.f_code.co_filename:
        frame = frame.f_back
    return bool(frame) and "-packages" not in frame.f_code.co_filename


def search_in(folders: list[str]) -> None:
    sys.path[:0] = folders
    # Isolated mode has left these out. At the end they cannot take the place of the ttnn that was asked for.
    sys.path += [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each and each not in sys.path]
    sys.path_hooks.insert(0, _finder_for_own_code)
    sys.path_importer_cache.clear()


class _FromText(machinery.SourceFileLoader):
    """Cached bytecode misses an edit that keeps the size and falls in the same second, and litters the folder."""

    def get_code(self, fullname: str) -> Any:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


def _finder_for_own_code(folder: str) -> Any:
    """Libraries keep their bytecode: compiling torch anew for each side would take most of the time."""
    if "-packages" in folder or folder.startswith(_STANDARD_LIBRARY) or not Path(folder).is_dir():
        raise ImportError
    extensions = machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES
    return machinery.FileFinder(folder, extensions, (_FromText, [".py"]), (machinery.SourcelessFileLoader, [".pyc"]))


def forget_own_code() -> None:
    """So that it is run anew, and none of its state outlasts a case. Libraries stay as they are."""
    for name, module in list(sys.modules.items()):
        # Not getattr, which makes a lazy module import all that it has.
        if isinstance(inspect.getattr_static(module, "__loader__", None), _FromText):
            del sys.modules[name]
    gc.collect()


def load_file(path: Path) -> Any:
    """Under its own name, so that its __main__ block does not run, and within its package if it has one."""
    parts, root = [path.stem], path.parent
    while (root / "__init__.py").exists() and root != root.parent:
        parts, root = [root.name, *parts], root.parent
    if str(root) not in sys.path[:2]:
        sys.path.insert(1, str(root))
    sys.argv = [str(path)]
    loader = _FromText(".".join(parts), str(path))
    specification = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert specification
    module = importlib.util.module_from_spec(specification)
    sys.modules.setdefault(loader.name, module)
    loader.exec_module(module)
    return module


def load_saved(path: Path) -> Any:
    """What torch.save or torch.jit.save wrote."""
    import torch

    return torch.load(path, map_location="cpu", weights_only=False)
