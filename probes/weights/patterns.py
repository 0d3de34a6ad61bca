"""What the user says about tensors' names, and the name by which each is then paired."""

import fnmatch
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from bitwatch.probes.files.checkpoints.contents import StoredTensor
from bitwatch.probes.weights.prefixes import under_other_prefix
from bitwatch.probes.weights.tensor import Link, Tensor


def matches(pattern: str, tensor: StoredTensor) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in (tensor.name, *tensor.inner_names))


class Renames:
    """In a rule only `*` is special, since `[0]` names the first part of a fused tensor."""

    def __init__(self, rules: Mapping[str, str]) -> None:
        self._rules = {old: (_pattern(old), new) for old, new in rules.items()}
        self.unused = list(rules)

    def apply(self, names: Iterable[str]) -> str | None:
        """What the first rule that fits one of a tensor's names makes of it."""
        return self._first(names)[1]

    def _first(self, names: Iterable[str]) -> tuple[str, str] | tuple[None, None]:
        for name in names:
            for old, (pattern, new) in self._rules.items():
                if match := pattern.fullmatch(name):
                    self.unused = [each for each in self.unused if each != old]
                    texts = zip(new.split("*"), (*match.groups(), ""), strict=True)
                    return old, "".join(text + star for text, star in texts)
        return None, None

    def states(self, tensor: Tensor) -> bool:
        return self.apply(_names(tensor)) is not None

    def singles_out(self, tensor: Tensor) -> bool:
        rule, _ = self._first(_names(tensor))
        return rule is not None and "*" not in rule

    def broken_by(self, link: Link) -> str | None:
        """The name that a rule gives the baseline's tensor, if its values are under another."""
        old, new = link.baseline, link.candidate
        rule, stated = self._first(_names(old))
        if old.whole and rule is None:
            rule, stated = self._first(_names(old.whole))
        names = [*_names(new), *(_names(new.whole) if new.whole else ())]
        if rule is None or stated in names:
            return None
        # A rule for a whole module cannot foresee the names that fusing or splitting gives within it.
        target = self._rules[rule][1]
        if (old.whole or new.whole) and target.endswith("*") and any(map(_pattern(target).fullmatch, names)):
            return None
        return stated


def _pattern(rule: str) -> re.Pattern[str]:
    return re.compile("(.*)".join(map(re.escape, rule.split("*"))))


def _names(tensor: Tensor) -> list[str]:
    if tensor.whole:
        return [f"{name}{list(tensor.place)}" for name in _names(tensor.whole)]
    return [tensor.name, *tensor.inner_names]


def expect_names(baseline: Sequence[Tensor], candidate: Sequence[Tensor], renames: Renames) -> None:
    """Gives each of the baseline's tensors the name that it should have, as far as that is known beforehand."""
    nested = Counter(name for each in candidate for name in _names(each))
    in_full = {name: each.name for each in candidate for name in each.inner_names if nested[name] == 1}
    stated = {each: in_full.get(name, name) for each in baseline if (name := renames.apply(_names(each)))}
    # A name that the user states goes before one that a graph suggests.
    _name_by_use(baseline, keep={each.name for each in stated})
    _name_by_use(candidate, keep=set(stated.values()))
    expected = under_other_prefix(baseline, candidate) | stated
    for tensor in baseline:
        tensor.known_as = expected.get(tensor, tensor.known_as)
    # A graph's suggestion counts only where the other side bears it out.
    for side, other in ((baseline, candidate), (candidate, baseline)):
        known = {each.known_as for each in other}
        for tensor in side:
            if tensor.known_as == tensor.used_as and tensor.known_as not in known and tensor not in stated:
                tensor.known_as = tensor.name


def _name_by_use(tensors: Sequence[Tensor], keep: Collection[str]) -> None:
    claims = Counter(name for each in tensors for name in (each.name, each.used_as))
    for tensor in tensors:
        if tensor.used_as and claims[tensor.used_as] == 1 and tensor.name not in keep:
            tensor.known_as = tensor.used_as
