"""The name by which each tensor is paired: as the user's rules say, or its own under another prefix."""

import fnmatch
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from bitwatch.probes.weights import values
from bitwatch.probes.weights.tensor import Link, Tensor

_DEEPEST_PREFIX = 4


def matches(patterns: Iterable[str], tensor: Tensor) -> bool:
    names = tensor.name, *tensor.inner_names
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns for name in names)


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

    def is_as_named(self, link: Link) -> bool:
        old, new = link.sides
        return (self.apply(_names(old)) if old.whole else old.known_as) == new.known_as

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
    expected = _under_other_prefix(baseline, candidate) | stated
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


def _under_other_prefix(baseline: Sequence[Tensor], candidate: Sequence[Tensor]) -> dict[Tensor, str]:
    """For those of the baseline's tensors that the candidate has under the same name, apart from one prefix."""
    olds, news = ({each.known_as: each for each in side} for side in (baseline, candidate))

    def changed(prefixes: tuple[str, str]) -> dict[str, str]:
        old, new = prefixes
        expected = {name: new + name.removeprefix(old) for name in olds if name.startswith(old)}
        return {name: to for name, to in expected.items() if to in news and (to == name or name not in news)}

    def agreeing(expected: Mapping[str, str]) -> int:
        return sum(values.relation(olds[name].array, news[to].array) is not None for name, to in expected.items())

    # A prefix that only most names have may come or go. If it became another, the rest might have become that one.
    choices = [
        *itertools.product(_prefixes(olds, 1), _prefixes(news, 1)),
        *itertools.product(_prefixes(olds, 0.51), [""]),
        *itertools.product([""], _prefixes(news, 0.51)),
        *itertools.product(_submodules(olds, len(news)), [""]),
        *itertools.product([""], _submodules(news, len(olds))),
    ]
    found = [expected for prefixes in dict.fromkeys(choices) if (expected := changed(prefixes))]
    best = max(found, key=len, default={})
    # An encoder that is exported alone has much the same names as the decoder would, so only values can choose.
    if rivals := [each for each in found if _are_rivals(each, best)]:
        best = max((best, *rivals), key=agreeing)
    return {olds[name]: to for name, to in best.items()}


def _are_rivals(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """Whether they pair mostly the same names of one side with different names of the other."""
    shared = max(len(one.keys() & other.keys()), len({*one.values()} & {*other.values()}))
    return 2 * shared > len(other) and one.items().isdisjoint(other.items())


def _prefixes(names: Collection[str], share: float) -> list[str]:
    """Such as `model.` and `module.`, where at least that share of the names has them."""
    found = [""]
    while len(found) <= _DEEPEST_PREFIX:
        longer = _one_deeper(names, found[-1])
        if not longer or longer.most_common(1)[0][1] < share * len(names):
            break
        found.append(longer.most_common(1)[0][0])
    return found


def _submodules(names: Collection[str], other_side: int) -> list[str]:
    """Such as `model.encoder.`: parts of the model that are large enough to be what the other side holds."""
    deeper = (_one_deeper(names, prefix) for prefix in _prefixes(names, 0.51))
    return [prefix for counts in deeper for prefix, count in counts.most_common(4) if 2 * count > other_side]


def _one_deeper(names: Collection[str], prefix: str) -> Counter[str]:
    one_more = re.compile(f"{re.escape(prefix)}[^./]*[./]")
    return Counter(match[0] for name in names if (match := one_more.match(name)))
