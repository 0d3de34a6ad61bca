"""Choosing a cell's variants: as many as its model can afford, and one for each branch that no other reaches."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from bitwatch.probes.cases.case import Case
from bitwatch.probes.errors import listing
from bitwatch.probes.ort.model import Model
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.ort.variants.edges import edge_recipes
from bitwatch.probes.ort.variants.maker import Maker, Recipe, Variant
from bitwatch.probes.ort.variants.ordinary import PAST_WINDOW, branch_recipes, ordinary_recipes, random_recipes
from bitwatch.probes.result import Finding

# Models of over so many bytes get so many ordinary variants, and half as many edge cases.
FEWER = ((1 << 30, 4), (256 << 20, 8))
# The logits and the attention of a longer prompt run to gigabytes, except in a tiny model.
LONGEST_PROMPT, LONGEST_IN_TINY_MODEL, TINY_MODEL = 1100, 4200, 4 << 20
MOST_WINDOWS = 3


@dataclass
class Choice:
    ordinary: list[Variant] = field(default_factory=list)
    edges: list[Variant] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def choose_variants(maker: Maker, own: Sequence[Case], baseline: Model, candidate: Model, spec: OrtSpec) -> Choice:
    """`own` are the cases that the cell has already."""
    choice, graphs = Choice(), (baseline.graph, candidate.graph)
    longest = LONGEST_IN_TINY_MODEL if baseline.size < TINY_MODEL else LONGEST_PROMPT
    most_tokens = baseline.graph.most_positions or 1 << 30
    affordable = next((count for size, count in FEWER if baseline.size > size), None)
    count = affordable if spec.variants is None else spec.variants

    def is_defined(recipe: Recipe) -> bool:
        """GroupQueryAttention only counts its mask, and leaves the rows of padding unwritten."""
        return not (recipe.padding and any("GroupQueryAttention" in graph.op_counts for graph in graphs))

    if spec.adds_ordinary_cases(maker.is_given):
        windows = sorted({window for graph in graphs for window in graph.windows if window + PAST_WINDOW <= longest})
        recipes = ordinary_recipes(maker, windows[-MOST_WINDOWS:], most_tokens)
        usual = list(_made(maker, filter(is_defined, recipes), own))
        more = _made(maker, itertools.islice(random_recipes(maker, spec.seed, most_tokens), 4 * (spec.variants or 0)))
        choice.ordinary = list(itertools.islice(itertools.chain(usual, more), count))
        if len(choice.ordinary) < len(usual) and spec.variants is None:
            message = (
                f"The model is large ({baseline.size / 1e6:,.0f} MB), so it gets fewer cases: {count} of {len(usual)} "
                f"ordinary variants. Set variants (--variants {len(usual)}) for all of them."
            )
            choice.findings.append(Finding(kind="variants", message=message))
        _reach_branches(choice, maker, own, baseline, min(most_tokens, longest))
    if spec.adds_edge_cases(maker.is_given):
        most = affordable // 2 if affordable and spec.variants is None else None
        choice.edges = list(itertools.islice(_made(maker, filter(is_defined, edge_recipes(maker))), most))
    return choice


def _made(maker: Maker, recipes: Iterable[Recipe], own: Sequence[Case] = ()) -> Iterator[Variant]:
    """Without those that only repeat the sizes of another."""
    names, sizes = set(), [case.shapes for case in own]
    for recipe in recipes:
        if recipe.name not in names and (variant := maker.make(recipe)):
            only_resizes = recipe != Recipe(recipe.name) and not (recipe.change or recipe.padding)
            if not (only_resizes and variant.case.shapes in sizes):
                names.add(recipe.name)
                sizes += [variant.case.shapes] if only_resizes and own else []
                yield variant


def _reach_branches(choice: Choice, maker: Maker, own: Sequence[Case], baseline: Model, most_tokens: int) -> None:
    branches = baseline.graph.branches
    cases = [maker.as_fed(case) for case in (*own, *(each.case for each in choice.ordinary))] if branches else []
    unreached = []
    for branch in branches:
        if any(map(branch.is_taken_by, cases)):
            continue
        tried = filter(None, map(maker.make, branch_recipes(maker, branch, most_tokens)))
        if found := next((each for each in tried if branch.is_taken_by(maker.as_fed(each.case))), None):
            choice.ordinary.append(found)
            cases.append(maker.as_fed(found.case))
        elif branch.conditions[-1][0].reads_values:  # exporters leave many tests of a shape that cannot fail
            unreached.append(branch.name)
    if unreached:
        message = f"No ordinary case is known to reach {listing(unreached, 4)}. Give inputs that do."
        choice.findings.append(Finding(kind="variants", message=message))
