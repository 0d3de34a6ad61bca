"""Finding a Python: the one that a user names, or one for which a release has a wheel."""

import os
import shutil
import sys
from pathlib import Path

from packaging.version import Version

from bitwatch.probes.errors import Unavailable, UserError
from bitwatch.probes.files.local import locate
from bitwatch.probes.runtimes.child import Child, ChildDied
from bitwatch.probes.runtimes.packages import THIS_PYTHON, NoSolution, no_such_release, resolve

OLDEST_MINOR = 8


def python_for(package: str, release: Version) -> str:
    """The path of a suitable interpreter, or else a version for uv to download."""
    minor = sys.version_info.minor
    suitable = []
    for python in (f"3.{other}" for other in (*range(minor, OLDEST_MINOR - 1, -1), minor + 1, minor + 2)):
        try:
            resolve(f"{package}=={release}", python)
        except NoSolution as refusal:
            if "there is no version of" in str(refusal):
                raise no_such_release(package, release) from None
            continue
        if interpreter := find_python(python):
            return interpreter
        suitable.append(python)
    if not suitable:
        raise Unavailable(f"{package} {release} has no wheel for this machine. Name your own build with python=PATH.")
    return suitable[0]


def named_interpreter(written: str, folder: Path) -> str:
    """A program, a virtual environment, or a name on PATH."""
    path = locate(written, folder)
    if path.is_dir():
        path = path / "bin" / "python"
    if path.is_file() and os.access(path, os.X_OK):
        return str(path)
    if "/" not in written and (found := shutil.which(written)):
        return found
    raise UserError(f"python={written}: {path} is not a program. Name an interpreter that has what the probe needs.")


def find_python(version: str) -> str | None:
    """Looks on PATH and in pyenv, whose shim for an inactive version is on PATH but does not run."""
    if version == THIS_PYTHON:
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    places = [shutil.which(f"python{version}"), *map(str, sorted(pyenv.glob(f"versions/{version}.*/bin/python")))]
    return next((place for place in places if place and _runs(place)), None)


def _runs(interpreter: str) -> bool:
    try:
        with Child([interpreter, "-I", "-c", ""], Path("/")) as child:
            return child.finish(30)[0] == 0
    except (ChildDied, Unavailable):
        return False
