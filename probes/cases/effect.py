"""What a difference did to the user's cases and texts, as the terminal, the report and MLflow all tell it."""

from collections.abc import Iterable
from os.path import commonprefix

from bitwatch.probes.result import Details, Result, TextPair


def effect_in_words(result: Result, after_rounding: bool = False) -> list[str]:
    """`after_rounding` leaves out the texts and top-1 agreement, which a `rounding` finding has just given."""
    measures, sentences = result.measures, []
    if (cases := measures.get("cases", 0)) > 1 and (failed := measures.get("cases_failed")):
        sentences.append(f"{failed:,.0f} of {cases:,.0f} cases {'fails' if failed == 1 else 'fail'}.")
    if "texts_changed" in measures and not after_rounding:
        prompts = int(cases) or len(Details.read(result.details).texts)
        texts = f"{prompts:,} generated text{'' if prompts == 1 else 's'}"
        sentences.append(f"{measures['texts_changed']:,.0f} of {texts} changed.")
    if "top1_agreement" in measures and not after_rounding:
        sentences.append(f"Top-1 agreement is {percent(measures['top1_agreement'])}.")
    if "kl_mean" in measures:
        figures = (("kl_mean", "on average"), ("kl_p99", "at the 99th percentile"), ("kl_max", "at most"))
        said = [f"{measures[key]:.2g} {words}" for key, words in figures if key in measures]
        sentences.append(f"KL divergence is {', '.join(said)}.")
    return sentences


def percent(share: float) -> str:
    """Only full agreement reads 100%."""
    return "100%" if share == 1 else f"{min(share, 0.999):.1%}"


def has_changed(pair: TextPair) -> bool:
    return pair.parts_at is not None or pair.baseline != pair.candidate


def worst_texts_first(texts: Iterable[TextPair]) -> list[TextPair]:
    """Those that changed, and of them those that no near tie excuses, by KL divergence and then by how soon."""
    return sorted(
        texts, key=lambda pair: (not has_changed(pair), pair.near_tie, -(pair.kl_mean or 0), pair.parts_at or 0)
    )


def shared_start(pair: TextPair) -> str:
    return commonprefix([pair.baseline, pair.candidate])  # noqa: RUF071 - these are no paths


def parting_in_words(pair: TextPair) -> str:
    if not has_changed(pair):
        return "the same text"
    where = "they part" if pair.parts_at is None else f"they part at token {pair.parts_at + 1:,}"
    return f"{where}, a near tie" if pair.near_tie else where
