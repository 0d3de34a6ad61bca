"""Tensors whose values are all there, but which alone break with what the conversion did to their like.

Renaming and transposing are faithful as conventions, which a loader can be written for. No loader expects an exception.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from bitwatch.probes.files.ordering import grouped
from bitwatch.probes.runtimes.time_limit import check_time
from bitwatch.probes.weights import values
from bitwatch.probes.weights.names import label_of, shared_length
from bitwatch.probes.weights.renames import Renames
from bitwatch.probes.weights.tensor import Link, Tensor

_TABLES = {"embed", "wpe", "pos", "position", "positional", "shared", "table", "token", "tokens"}
_HEIGHT_AND_WIDTH = (0, 1, 3, 2)
_MOST_TYPOS = 2


def misoriented(links: Sequence[Link], renames: Renames) -> Iterator[tuple[Link, str]]:
    """Those whose axes are in another order than their like's, where the shape does not show it. Each with why."""
    matrices = [link for link in links if link.baseline.array.ndim > 1 and not link.baseline.is_uniform]
    votes = Counter(link.axes or () for link in matrices)
    # Where neither name has a module, a new name's number tells unlike tensors apart, and not layers.
    named = [link for link in matrices if _is_kept(link) or any(label_of(_name(each)).module for each in link.sides)]
    kept = [link for link in named if _is_kept(link) and not renames.singles_out(link.baseline)]
    # Its nearest like decide: the tensors, what they must share, how many that takes, and how many may be exceptions.
    likes: list[tuple[list[Link], Callable[[Link], Hashable], int, int]] = [
        (named, lambda link: (_role(link), link.baseline.array.shape), 2, len(named)),
        (named, _role, 2, 1),
        (kept, lambda link: (_sort(link), link.baseline.array.shape), 3, 1),
        (kept, _sort, 2, 1),
    ]
    decided: set[Link] = set()
    for members, key, least, most_exceptions in likes:
        for group in grouped(members, key).values():
            if len(group) < least or decided.issuperset(group):
                continue
            usual, exceptions = _usual_axes(group, votes)
            for link in exceptions if len(exceptions) <= most_exceptions else ():
                if link not in decided and _shape_hides(link, usual):
                    other = next(each.baseline.name for each in group if each.axes == usual)
                    own, theirs = _in_words(link.axes or ()), _in_words(usual)
                    yield link, f"it is {own}, while its like, such as {other}, are {theirs}"
            decided.update(group)
    # With no like, one tensor cannot show a convention, and what was done to nothing else is taken for a slip.
    moved = [link for link in matrices if values.is_transposed(link.axes or ())]
    if len(moved) == 1 and (link := moved[0]) in kept and link not in decided:
        rank = link.baseline.array.ndim
        has_company = sum(each.baseline.array.ndim == rank for each in matrices) > 1
        if _shape_hides(link, tuple(range(rank))) and (has_company or link.axes == _HEIGHT_AND_WIDTH):
            yield link, f"it is {_in_words(link.axes or ())}, while nothing else is transposed"


def _usual_axes(group: Sequence[Link], votes: Counter[values.Axes]) -> tuple[values.Axes, list[Link]]:
    """The order that fits most of them, and the rest. Several orders fit a symmetric matrix or a 1x1 kernel."""
    check_time()
    misfits = {axes: [link for link in group if not _fits(link, axes)] for axes in {each.axes or () for each in group}}
    usual = min(misfits, key=lambda axes: (len(misfits[axes]), -votes[axes], axes))
    return usual, misfits[usual]


def _fits(link: Link, axes: values.Axes) -> bool:
    return link.axes == axes or values.agree(link.baseline.array, link.candidate.array, axes)


def _shape_hides(link: Link, usual: values.Axes) -> bool:
    """Some loaders take a kernel's size from its weights, so even unequal sides of a kernel are no safeguard."""
    fits = link.baseline.array.transpose(usual).shape == link.candidate.array.shape
    return fits or (len(usual) == 4 and link.axes == tuple(_HEIGHT_AND_WIDTH[axis] for axis in usual))


def _in_words(axes: values.Axes) -> str:
    return f"transposed by axes {list(axes)}" if values.is_transposed(axes) else "not transposed"


def _role(link: Link) -> Hashable:
    """The same in every layer. It goes by the names in the files, since an exporter renames what it transposes."""
    return link.baseline.array.ndim, *(label_of(_name(each)).words for each in link.sides)


def _sort(link: Link) -> Hashable:
    """Frameworks transpose the weights of layers, and leave tables and bare parameters as they are."""
    words = link.baseline.label.words
    return link.baseline.array.ndim, words[-1:] == ("weight",), _TABLES.isdisjoint(words)


def _name(tensor: Tensor) -> str:
    return (tensor.whole or tensor).name


def _is_kept(link: Link) -> bool:
    """Whether it has its name still, apart from a prefix that the others got too, or has the one that was stated."""
    old, new = link.sides
    return old.known_as == new.known_as and not link.whole and new.known_as not in (old.used_as, new.used_as)


def misnamed(links: Sequence[Link], renames: Renames) -> Iterator[tuple[Link, str]]:
    """Those whose new name is a slip. Each with why."""
    links = [link for link in links if not (link.whole or any(map(_is_named_by_exporter, link.sides)))]
    links = [link for link in links if not renames.states(link.baseline)]
    kept = dict.fromkeys(filter(_is_kept, links))
    staying = {prefix for link in kept for prefix in _prefixes(link.baseline.name)}
    for group in grouped(links, lambda link: re.sub("[0-9]+", "0", link.baseline.name, count=1)).values():
        yield from _unlike_other_layers(group, kept, staying)
    if kept and 2 * len(kept) >= len(links):
        yield from _misspelt(kept, [link for link in links if link not in kept], staying)


def _is_named_by_exporter(tensor: Tensor) -> bool:
    return bool(tensor.used_as) or tensor.in_node or tensor.name.startswith(("onnx::", "val_"))


def _unlike_other_layers(
    group: Sequence[Link], kept: Collection[Link], staying: set[str]
) -> Iterator[tuple[Link, str]]:
    """`group` is one tensor in each layer. `staying` are the baseline's modules in which some name was kept."""
    spellings = grouped(group, lambda link: _without_numbers(link.candidate.name))
    usual = max(spellings, key=lambda spelling: (len(spellings[spelling]), spellings[spelling][0] in kept))
    example = spellings.pop(usual)[0]
    for spelling, (link, *others) in spellings.items():
        is_typo = _is_typo(*_differing_parts(usual, spelling))
        if example in kept:
            layer = next((each for each in _prefixes(link.baseline.name) if re.search("[0-9]", each)), None)
            is_slip = is_typo or (not others and layer in staying)
        else:  # random names, and roles such as wq and wk, are close to one another without any slip
            is_alone = len(spellings) == 1 and not others and len(group) > 2
            is_slip = is_typo and is_alone and bool(link.candidate.label.module)
        if is_slip:
            old, new = (each.name for each in example.sides)
            why = f"it is named unlike other layers, where {old} {'kept its name' if old == new else f'is {new}'}"
            yield from ((each, why) for each in (link, *others))


def _misspelt(kept: Collection[Link], renamed: Sequence[Link], staying: set[str]) -> Iterator[tuple[Link, str]]:
    """A small change of the name that was to be expected, made in one module and no other."""
    prefixes = Counter(_differing_parts(link.baseline.name, link.candidate.name, from_start=False) for link in kept)
    edits: dict[Link, tuple[str, str]] = {}
    slips = {}
    for link in renamed:
        old, new = link.baseline.name, link.candidate.name
        choices = [to + old.removeprefix(start) for (start, to), _ in prefixes.most_common(2) if old.startswith(start)]
        expected = min(choices, key=lambda name: _typos(name, new), default=old)
        before, after = _differing_parts(expected, new)
        edits[link] = _differing(before, after)
        # A module may be numbered afresh, but not a part of it.
        depth = len(_parts(old)) - len(_parts(expected)) + shared_length(_parts(expected), _parts(new))
        left_its_module = "".join(_parts(old)[: depth + 1]) in staying and _typos(before, after) <= _MOST_TYPOS
        letters = _without_numbers(before), _without_numbers(after)
        is_shuffled = letters[0] != letters[1] and sorted(letters[0]) == sorted(letters[1])
        is_lone_slip = len(renamed) == 1 and _is_near(expected, new)
        if left_its_module or is_shuffled or is_lone_slip or _is_typo(*letters):
            slips[link] = f"its name looks misspelt: the others were kept, and {expected} was to be expected"
    alike = grouped(renamed, edits.__getitem__)
    for link, why in slips.items():
        if len({each.baseline.label.module or each for each in alike[edits[link]]}) == 1:
            yield link, why


def _is_near(expected: str, new: str) -> bool:
    """A letter or two away, or with something tacked on, and not just numbered afresh."""
    is_renumbered = re.sub("[0-9]+", "0", expected) == re.sub("[0-9]+", "0", new)
    return not is_renumbered and (_typos(expected, new) <= _MOST_TYPOS or new.startswith(expected))


def _parts(name: str) -> list[str]:
    """Each with the separator that ends it."""
    return re.split("(?<=[./])", name)


def _prefixes(name: str) -> list[str]:
    return [name[: separator.end()] for separator in re.finditer("[./]", name)]


def _without_numbers(name: str) -> str:
    return re.sub("[0-9]", "", name)


def _differing(one: Sequence[str], other: Sequence[str], from_start: bool = True) -> tuple[str, str]:
    """What is left of each without the start and the end that they share."""
    start = shared_length(one, other) if from_start else 0
    one, other = one[start:], other[start:]
    end = shared_length(one[::-1], other[::-1])
    return "".join(one[: len(one) - end]), "".join(other[: len(other) - end])


def _differing_parts(one: str, other: str, from_start: bool = True) -> tuple[str, str]:
    return _differing(_parts(one), _parts(other), from_start)


def _typos(one: str, other: str) -> int:
    """How many letters were lost, added, replaced or moved."""
    blocks = SequenceMatcher(None, one.lower(), other.lower(), autojunk=False).get_matching_blocks()
    return max(len(one), len(other)) - sum(block.size for block in blocks)


def _is_typo(one: str, other: str) -> bool:
    """In a short name, even one other letter makes another name."""
    length = max(len(each.rstrip("./")) for each in (one, other))
    return one != other and _typos(one, other) <= min(_MOST_TYPOS, length // 3)
