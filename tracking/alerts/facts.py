"""Comparing the facts of two results."""

from collections.abc import Mapping

from bitwatch.probes.errors import one_line
from bitwatch.tracking.store.records import digest, installed_family


def hardware_of(facts: Mapping[str, str]) -> str:
    """The device's model, and not the machine's name: two workers of one kind share a history."""
    return digest(*(facts.get(key, "") for key in ("cpu", "cores", "gpu", "device")))[:8]


def changed_facts(before: Mapping[str, str], after: Mapping[str, str], family: str) -> list[str]:
    changed = [key for key in sorted(before.keys() | after.keys()) if before.get(key) != after.get(key)]
    for role in ("baseline", "candidate"):
        if f"{role}_version" in changed:
            # These go with a new version, and would bury it.
            installed = installed_family(family)
            implied = {f"{role}_{fact}" for fact in installed.release_facts} if installed else set()
            old, new = (facts.get(role, "").removeprefix(facts.get(f"{role}_version", "")) for facts in (before, after))
            if old == new:
                implied.add(role)
            changed = [key for key in changed if key not in implied]
    return [f"{key}: {_brief(key, before)} -> {_brief(key, after)}" for key in changed]


def _brief(key: str, facts: Mapping[str, str]) -> str:
    value = facts.get(key, "unknown")
    return value[:12] if key.endswith("sha256") else one_line(value, 100)
