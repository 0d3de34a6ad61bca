"""Every arithmetic opcode. To add one, give its maker a row in its topic's `MAKERS`."""

from functools import partial

from bitwatch.probes.replay.arithmetic import bits, compare, convert, floats, integers, video
from bitwatch.probes.replay.arithmetic.formula import Formula, FormulaMaker
from bitwatch.probes.replay.ptx.types import Modifiers

_TOPICS: list[tuple[tuple[str, ...], dict[str, FormulaMaker]]] = [
    (("approx", "full"), floats.APPROXIMATE_MAKERS),
    (("cc",), integers.CARRY_MAKERS),
    (floats.FLOAT_TYPES, floats.MAKERS),
    ((), integers.MAKERS | bits.MAKERS | compare.MAKERS | convert.MAKERS | video.MAKERS),
]
"""Topics that share an opcode are told apart by these words: the first that matches wins, or else the last."""


def _choose(candidates: list[tuple[tuple[str, ...], FormulaMaker]], modifiers: Modifiers, sources: int) -> Formula:
    matching = (maker for words, maker in candidates if any(word in modifiers.left for word in words))
    return next(matching, candidates[-1][1])(modifiers, sources)


FORMULAS: dict[str, FormulaMaker] = {
    opcode: partial(_choose, [(words, makers[opcode]) for words, makers in _TOPICS if opcode in makers])
    for _, topic in _TOPICS
    for opcode in topic
}
