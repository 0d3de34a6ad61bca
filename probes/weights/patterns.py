"""What the user says about tensors' names, and the prefix by which two sides' names may differ."""

import fnmatch
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from bitwatch.probes.weights.tensor import Link, Tensor

_DEEPEST_PREFIX = 4


def matches(pattern: str, tensor: Tensor) -> bool:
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
    olds, news = [each.name for each in baseline], {each.name for each in candidate}

    def changed(prefixes: tuple[str, str]) -> dict[str, str]:
        old, new = prefixes
        expected = {name: new + name.removeprefix(old) for name in olds if name.startswith(old)}
        return {name: to for name, to in expected.items() if to in news and (to == name or name not in news)}

    # A prefix that only most names have may come or go. If it became another, the rest might have become that one.
    choices = [
        *itertools.product(_prefixes(olds, 1), _prefixes(news, 1)),
        *itertools.product(_prefixes(olds, 0.51), [""]),
        *itertools.product([""], _prefixes(news, 0.51)),
    ]
    expected = max(map(changed, dict.fromkeys(choices)), key=len)
    nested = Counter(name for each in candidate for name in _names(each))
    in_full = {name: each.name for each in candidate for name in each.inner_names if nested[name] == 1}
    for tensor in baseline:
        stated = renames.apply(_names(tensor))
        tensor.known_as = in_full.get(stated, stated) if stated else expected.get(tensor.name, tensor.name)


def _prefixes(names: Collection[str], share: float) -> list[str]:
    """Such as `model.` and `module.`, where at least that share of the names has them."""
    found = [""]
    while len(found) <= _DEEPEST_PREFIX:
        one_more = re.compile(f"{re.escape(found[-1])}[^./]*[./]")
        longer = Counter(match[0] for name in names if (match := one_more.match(name)))
        if not longer or longer.most_common(1)[0][1] < share * len(names):
            break
        found.append(longer.most_common(1)[0][0])
    return found
