"""Asking uv about releases, and having it install them."""

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import uv
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from bitwatch.probes.errors import Unavailable, UserError, one_line
from bitwatch.probes.runtimes.child import Child, ChildDied
from bitwatch.probes.runtimes.retries import with_retries
from bitwatch.probes.runtimes.settings import cache_folder, without_password

UV_SECONDS = 1800
THIS_PYTHON = f"3.{sys.version_info.minor}"

# uv does not read pip's settings, which are how a lab names its mirror.
_FROM_PIP = {
    "PIP_INDEX_URL": "UV_DEFAULT_INDEX",
    "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL",
    "PIP_CERT": "SSL_CERT_FILE",
    "PIP_TRUSTED_HOST": "UV_INSECURE_HOST",
    "PIP_DEFAULT_TIMEOUT": "UV_HTTP_TIMEOUT",
}


class NoSolution(Unavailable):
    """The index answered, and has nothing that meets the requirements."""


def uv_settings() -> dict[str, str]:
    settings = {ours: os.environ[pips] for pips, ours in _FROM_PIP.items() if os.environ.get(pips)}
    if links := os.environ.get("PIP_FIND_LINKS", "").split():
        settings["UV_FIND_LINKS"] = ",".join(link if "://" in link else str(Path(link).absolute()) for link in links)
    if "UV_EXTRA_INDEX_URL" in settings:
        settings["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # as pip does; else a stale extra index hides new releases
    if "UV_INDEX_URL" in os.environ:
        settings.pop("UV_DEFAULT_INDEX", None)
    # The user's own uv settings win. SSL_CERT_FILE is the system's, so pip's certificate goes before it.
    return {name: value for name, value in settings.items() if name == "SSL_CERT_FILE" or name not in os.environ}


def run_uv(arguments: Sequence[str], text: str = "") -> str:
    return with_retries(lambda: _run_uv_once(arguments, text), Unavailable, final=NoSolution)


def _run_uv_once(arguments: Sequence[str], text: str) -> str:
    # It runs in the cache, out of reach of the pins in whatever project the user is standing in.
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with Child([uv.find_uv_bin(), "--quiet", "--color=never", *arguments], folder, uv_settings()) as child:
        try:
            status, output = child.finish(UV_SECONDS, text)
        except ChildDied as death:
            raise Unavailable(f"uv {death.what}.") from None
        if status == 0:
            return output
        complaint = child.log_tail()
    message = one_line(without_password(complaint), 500)
    # uv words an index that is off or refuses us as "no solution" too, with one of these hints.
    if "No solution found" in complaint and not re.search("network was disabled|could not be queried|40[13]", message):
        raise NoSolution(message)
    raise Unavailable(f"uv failed: {message} Check the network, and PIP_INDEX_URL if you use a mirror.")


def resolve(requirement: str, python: str, lowest: bool = False) -> Version:
    """The release that a requirement picks among the wheels for this machine and that Python version."""
    return _pick(
        requirement, [f"--python-version={python}", f"--resolution={'lowest-direct' if lowest else 'highest'}"]
    )


def _pick(requirement: str, choice: Sequence[str], refresh: bool = True) -> Version:
    options = ["--no-deps", "--no-header", "--no-annotate", "--only-binary=:all:"]
    if refresh and not os.environ.get("UV_OFFLINE"):
        options.append("--refresh-package=" + re.split(r"[^\w.-]", requirement)[0])
    pinned = run_uv(["pip", "compile", f"--python={sys.executable}", *choice, *options, "-"], requirement)
    return max(map(Version, re.findall(r"==(\d\S*)", pinned)))


def list_releases(package: str, within: SpecifierSet, last_patches: bool = False) -> list[Version]:
    """Oldest first, for any machine. Only uv knows every index that the user has set, and it names one at a time."""
    found: list[Version] = []
    below = SpecifierSet()
    with contextlib.suppress(NoSolution):
        while True:
            choice = ["--universal", "--python-version=3.11", "--prerelease=disallow"]
            found.append(newest := _pick(f"{package}{within & below}", choice, refresh=not found))
            below = SpecifierSet(f"<{newest.major}.{newest.minor}" if last_patches else f"<{newest.public}")
    return found[::-1]


def latest_release(package: str, pythons: Sequence[str] = ()) -> Version:
    """Asks the index each time: a remembered answer would pass a release that was never run."""
    # For the same reason it looks past this Python, which the newest release may have dropped.
    pythons = pythons or [f"3.{sys.version_info.minor + ahead}" for ahead in (0, 2)]
    found = [_try_resolve(package, python) for python in pythons]
    if not any(found):
        raise Unavailable(
            f"the package index has no {package} wheel for this machine. Name your own build with python=."
        )
    return max(release for release in found if release)


def no_such_release(package: str, release: Version) -> UserError:
    nearest = [_try_resolve(f"{package}<{release}"), _try_resolve(f"{package}>{release}", lowest=True)]
    names = " or ".join(str(version) for version in nearest if version)
    remedy = f"Use the nearest, {names}, or latest." if names else "Check the version, or use latest."
    return UserError(f"{package} {release} does not exist: the package index has no such release. {remedy}")


def _try_resolve(requirement: str, python: str = THIS_PYTHON, lowest: bool = False) -> Version | None:
    try:
        return resolve(requirement, python, lowest)
    except NoSolution:
        return None
