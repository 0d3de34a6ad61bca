"""The worst of a result's input cases and generated texts, as text for people."""

from collections.abc import Sequence

from bitwatch.cli.tensor_lines import MOST_IN_FULL, names_in_words, tensor_lines
from bitwatch.probes.cases.effect import has_changed, parting_in_words, shared_start, worst_texts_first
from bitwatch.probes.errors import one_line
from bitwatch.probes.result import CaseRow, Result, Status, TextPair

MOST_NAMED = 5
MOST_TEXTS = 2
MOST_LETTERS = 200
LETTERS_BEFORE_PARTING = 60


def case_lines(result: Result, cases: Sequence[CaseRow], tensors: bool) -> list[str]:
    """With `tensors`, the worst case's outputs too. A result that has no cases gives only its tensors."""
    if not cases:
        is_brief = result.family == "ort" and len(result.comparisons) > MOST_IN_FULL
        return tensor_lines(result.comparisons, is_brief) if tensors else []
    worst = cases[0]
    if worst.status is Status.IDENTICAL or (worst.status.agrees and not tensors):
        return []
    text = "" if worst.text is None else f": {_quoted(worst.text)}"
    lines = [f"  worst case, {one_line(worst.name, 100)}{text}"]
    own = [each for each in result.comparisons if each.feed == worst.name]
    if tensors:
        unnamed = [each.model_copy(update={"feed": None}) for each in own]
        lines += [f"  {line}" for line in tensor_lines(unnamed, is_brief=True)]
    shown = {each.name for each in own if each.status.fails}
    others = [each.name for each in result.comparisons if each.status.fails and each.name not in shown]
    if failing := [one_line(case.name, 60) for case in cases[1:] if case.status.fails]:
        more = max(len(failing), int(result.measures.get("cases_failed", 0)) - 1) - MOST_NAMED
        lines.append(f"  also failing: {'; '.join(failing[:MOST_NAMED])}{f'; and {more:,} more' if more > 0 else ''}")
    if others and tensors:
        lines.append(f"  outputs that fail only in other cases: {names_in_words(others)}")
    return lines


def text_lines(texts: Sequence[TextPair], in_full: bool) -> list[str]:
    """Those that changed most. If none did, `in_full` shows one, since two sides can agree on gibberish."""
    ordered = worst_texts_first(texts)
    changed = [pair for pair in ordered if has_changed(pair)]
    lines = []
    for pair in (changed[:MOST_TEXTS] or ordered[:1]) if in_full else changed[:1]:
        case = f", {one_line(pair.case, 100)}" if pair.case else ""
        lines.append(f"  prompt{case}: {_quoted(pair.prompt)} ({parting_in_words(pair)})")
        parting = len(shared_start(pair)) if has_changed(pair) else 0
        start = parting - LETTERS_BEFORE_PARTING if parting > MOST_LETTERS - LETTERS_BEFORE_PARTING else 0
        lines += [f"    baseline:  {_quoted(pair.baseline, start)}", f"    candidate: {_quoted(pair.candidate, start)}"]
    return lines


def _quoted(text: str, start: int = 0) -> str:
    """On one line, with breaks and invisible characters spelt out, so that it cannot pass for a line of ours."""
    end = start + MOST_LETTERS
    letters = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text[start:end])
    return f'{"..." if start else ""}"{letters}"{"..." if len(text) > end else ""}'
