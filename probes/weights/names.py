"""What a tensor's name says, apart from how a framework spells it."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

Words = tuple[str, ...]

_HASH = r"(?<![0-9A-Za-z])(?!00|[0-9]{6}\b)(?=[a-f]*[0-9])[0-9a-f]{6,}(?![0-9A-Za-z])"
_TOKEN = re.compile(rf"{_HASH}|[0-9]+|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\x00-\x7f]+")
# Letters and digits that run together at length are a random name, whose single letters stand for nothing.
_JUMBLE = re.compile(r"(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[0-9A-Za-z]{5,}")
_SPELT = re.compile(r"(?:layers?|blocks?|attn|conv|norm|linear|dense|head|expert|proj)[0-9]", re.IGNORECASE)
_MERGED = re.compile(r"_merged_[0-9]+$")  # what optimum adds to each weight of two decoders that it merges
_SHORTEST_ABBREVIATION = 3
_SPELLINGS = {
    "q": "query wq",
    "k": "key wk",
    "v": "value wv",
    "o": "out output wo",
    "weight": "weights w kernel gamma scale",
    "bias": "biases b beta",
    "var": "variance",
    "attn": "attention",
    "embed": "emb embd embedding embeddings wte",
    "norm": "ln layernorm",
    "layer": "layers",
    "encoder": "enc",
    "decoder": "dec",
}
_USUAL = {spelling: word for word, spellings in _SPELLINGS.items() for spelling in spellings.split()}
# A name that lacks one of these seldom stands for a name that has it.
_ROLES = frozenset(("q", "k", "v", "mean", "var"))


@dataclass(frozen=True)
class Label:
    words: Words
    """The same for a tensor and its like in every other layer."""
    numbers: tuple[int, ...]
    module: str
    leaf: str
    order: tuple[tuple[str, int], ...]
    """Sorts layer 2 before layer 10."""

    @property
    def block(self) -> tuple[tuple[str, int], ...]:
        """The name up to its first number, such as `layers.3`."""
        return self.order[: next((at + 1 for at, (word, _) in enumerate(self.order) if not word), None)]

    def of_part(self, place: tuple[int, ...]) -> "Label":
        order = (*self.order, *(("", number) for number in place))
        return replace(self, numbers=self.numbers + place, module=f"{self.module}{list(place)}", order=order)


@functools.lru_cache(maxsize=4096)
def label_of(name: str) -> Label:
    name = _MERGED.sub("", name)
    tokens = _TOKEN.findall(name)
    jumbles = [each.span() for each in _JUMBLE.finditer(name) if not _SPELT.search(each[0])]
    words: list[str] = []
    for match in _TOKEN.finditer(name):
        token, stray = match[0].lower(), any(start <= match.start() < end for start, end in jumbles)
        if not _is_number(token):
            words += (f"~{token}",) if stray and len(token) <= 2 else _spelt_out(token)
    cut = max(name.rfind("."), name.rfind("/"))
    order = tuple(("", int(token)) if _is_number(token) else (token, 0) for token in tokens)
    numbers = tuple(number for word, number in order if not word)
    return Label(tuple(words), numbers, name[: max(cut, 0)], name[cut + 1 :], order)


def _is_number(token: str) -> bool:
    return token.isascii() and token.isdecimal() and len(token) <= 6


@functools.cache
def _spelt_out(word: str) -> Words:
    """`qkv` is three words."""
    letters = word.removeprefix("w")
    if len(letters) > 1 and len(set(letters)) == len(letters) and set(letters) <= set("qkv"):
        return tuple(letters)
    return (_USUAL.get(word, word),)


@functools.cache
def features(words: Words) -> frozenset[str]:
    """Neighbouring words count too, since `image_to_token` is not `token_to_image`."""
    return frozenset((*words, *map(" ".join, itertools.pairwise(words))))


def shared_length(one: Sequence[str], other: Sequence[str]) -> int:
    """Of the start that they have in common."""
    shortest = min(len(one), len(other))
    return next((at for at in range(shortest) if one[at] != other[at]), shortest)


def is_weight_and_bias(left: Words, right: Words) -> bool:
    return {*left[-1:], *right[-1:]} == {"weight", "bias"}


def affinity(left: Words, right: Words) -> int:
    one, other = features(left), features(right)
    roles = one & _ROLES, other & _ROLES
    at_odds = (any(roles) and not roles[0] & roles[1]) + is_weight_and_bias(left, right)
    return len(one & other) + _abbreviated(left, right) - 2 * at_odds


@functools.cache
def _beginnings(words: Words) -> frozenset[str]:
    return frozenset(f"{word[:_SHORTEST_ABBREVIATION]}-" for word in words if len(word) >= _SHORTEST_ABBREVIATION)


def _abbreviated(left: Words, right: Words) -> int:
    """How many words on the left begin a word on the right, or the reverse, as `mem` begins `memory`."""
    if _beginnings(left).isdisjoint(_beginnings(right)):
        return 0
    ones, others = (
        [word for word in set(own) - set(rest) if len(word) >= _SHORTEST_ABBREVIATION]
        for own, rest in ((left, right), (right, left))
    )
    return sum(any(one.startswith(other) or other.startswith(one) for other in others) for one in ones)


def vocabulary(names: Iterable[Words]) -> frozenset[str]:
    return frozenset[str]().union(*(features(words) | _beginnings(words) for words in names))


def most_affinity(words: Words, among: frozenset[str]) -> int:
    """A bound on its affinity to any name in that vocabulary."""
    shared = features(words) & among
    abbreviated = sum(not among.isdisjoint(_beginnings((word,))) for word in set(words) - among)
    return len(shared) + abbreviated - 2 * bool(features(words) & _ROLES and not shared & _ROLES)
