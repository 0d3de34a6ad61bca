"""What a tensor's name says, apart from how a framework spells it."""

import functools
import itertools
import re
from dataclasses import dataclass, replace

Words = tuple[str, ...]

_HASH = r"(?<![0-9A-Za-z])(?!00|[0-9]{6}\b)(?=[a-f]*[0-9])[0-9a-f]{6,}(?![0-9A-Za-z])"
_TOKEN = re.compile(rf"{_HASH}|[0-9]+|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\x00-\x7f]+")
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


def label_of(name: str) -> Label:
    tokens = _TOKEN.findall(name)
    words = [word for token in tokens if not _is_number(token) for word in _spelt_out(token.lower())]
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


def is_weight_and_bias(left: Words, right: Words) -> bool:
    return {*left[-1:], *right[-1:]} == {"weight", "bias"}


def affinity(left: Words, right: Words) -> int:
    one, other = features(left), features(right)
    roles = one & _ROLES, other & _ROLES
    at_odds = (any(roles) and not roles[0] & roles[1]) + is_weight_and_bias(left, right)
    return len(one & other) - 2 * at_odds


def most_affinity(words: Words, among: frozenset[str]) -> int:
    """A bound on its affinity to any name whose features are among those."""
    shared = features(words) & among
    return len(shared) - 2 * bool(features(words) & _ROLES and not shared & _ROLES)
