"""The prompts of a cell: the user's, a few built-in ones, or generated ids or features."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bitwatch.probes.cases.case import Case
from bitwatch.probes.cases.sets import EvaluationSet
from bitwatch.probes.errors import UserError
from bitwatch.probes.numerics.formats import Array
from bitwatch.probes.ort.dimensions import Role, role_of
from bitwatch.probes.ort.feeds import Feeds, prepare_feeds
from bitwatch.probes.ort.generation.language_model import LanguageModel
from bitwatch.probes.ort.spec import OrtSpec
from bitwatch.probes.ort.tokens import longest_text, takes_text

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

# Stored series rest on these very words.
BUILT_IN = (
    "The capital of France is",
    "def add(a, b):",
    "Translate English to German: The house is small.",
    "The ferry left the harbour at dawn. By noon the wind had turned, the waves had grown, and the captain told the "
    "passengers that",
)


@dataclass(frozen=True)
class Prompts:
    feeds: Feeds
    """The encoder's inputs, or with no encoder the decoder's tokens."""
    names: list[str]
    count: int
    """The most new tokens after each."""
    start: list[int] | None
    """What an encoder-decoder's decoder begins with."""
    forced: list[int | None]
    ends: list[int]
    tokenizer: "CompiledTokenizer | None"

    def first_tokens(self, number: int) -> list[int]:
        if self.start is not None:
            return self.start
        [ids] = self.feeds.baseline[number].values()
        return [int(each) for each in ids.flat]

    def text(self, number: int) -> str:
        name = self.names[number]
        return self.feeds.texts.get(name) or (name if self.start else self.decoded(self.first_tokens(number)))

    def decoded(self, ids: list[int]) -> str:
        """With no tokenizer, the ids themselves."""
        return self.tokenizer.decode(ids) if self.tokenizer else " ".join(map(str, ids))


def prepare_prompts(
    baseline: LanguageModel,
    candidate: LanguageModel,
    given: EvaluationSet | None,
    tokenizer: "CompiledTokenizer | None",
    as_chat: Callable[[str], str] | None,
    spec: OrtSpec,
    scratch: Path,
) -> Prompts:
    has_encoder, count = baseline.wiring["encoder"] is not None, spec.generate or 0
    if has_encoder != (candidate.wiring["encoder"] is not None):
        raise UserError("only one side's model has an encoder. Name two exports of the same model.")
    configured = baseline if baseline.config else candidate
    limit = min(filter(None, [baseline.most_tokens, candidate.most_tokens]), default=None)
    taker, cases = baseline.prompt_taker, None
    ports = taker.graph.inputs.values()
    own = set() if given else {name for port in ports for name in (port.name, *(port.shape or ()))}
    for name in (name for name in (*spec.dims, *spec.shapes, *spec.ranges) if name not in own):
        raise UserError(f'with generate, dims, shapes and ranges only shape a generated prompt. Remove "{name}".')
    if given is not None:
        cases = _Cases(given.paths, given.tokenizer, given.findings, baseline, as_chat)
    elif tokenizer and takes_text(taker) and not (spec.dims or spec.shapes or spec.ranges):
        room = longest_text(taker, list(ports)) if has_encoder else limit and limit - count
        fitting = [text for text in BUILT_IN if not room or len(tokenizer.encode((as_chat or str)(text))) <= room]
        cases = _Cases({}, lambda: tokenizer, [], baseline, as_chat, tuple(fitting) or BUILT_IN)
    feeds = prepare_feeds(taker, candidate.prompt_taker, cases, spec, scratch)
    if as_chat and not (cases and cases.texts):
        raise UserError("chat_template is for text, and no prompt is text. Remove it, or name a .txt file with inputs.")
    feeds.texts |= cases.texts if cases else {}
    feeds.dataset = feeds.dataset if given else None
    prompts = Prompts(
        feeds,
        names=[name or "prompt" for name in feeds.names],
        count=count,
        start=_start_tokens(configured) if has_encoder else None,
        forced=configured.forced_tokens if has_encoder else [],
        ends=configured.token_ids("eos_token_id"),
        tokenizer=tokenizer,
    )
    _check(prompts, limit, baseline.tokens_port.usage.index_limit)
    return prompts


def _start_tokens(model: LanguageModel) -> list[int]:
    if found := model.token_ids("decoder_start_token_id") or model.token_ids("bos_token_id"):
        return found
    raise UserError(
        "the decoder's first token is not known. Put the export's generation_config.json or config.json, with its "
        "decoder_start_token_id, beside the model."
    )


def _check(prompts: Prompts, limit: int | None, rows: int | None) -> None:
    count = prompts.count
    for number, name in enumerate(prompts.names):
        if any(len(each.shape) > 1 and each.shape[0] != 1 for each in prompts.feeds.baseline[number].files.values()):
            raise UserError("generate takes one prompt at a time. Leave the batch at 1.")
        ids = prompts.first_tokens(number)
        subject = "the decoder's start" if prompts.start else f'the prompt "{name}"'
        if not ids:
            raise UserError(f"{subject} has no token. Remove it.")
        if min(ids) < 0 or (rows and max(ids) >= rows):
            raise UserError(
                f"{subject} has the token id {min(ids) if min(ids) < 0 else max(ids):,}, which is not in the model's "
                "embedding table. Check the ids, the tokenizer and the model's configuration."
            )
        if limit and (length := len(ids) + len(prompts.forced)) + count > limit:
            remedy = f"Lower generate (--generate) to {limit - length:,}" if length < limit else "Shorten it"
            raise UserError(
                f"{subject} has {length:,} tokens, which with {count:,} more is longer than the {limit:,} that the "
                f"model allows. {remedy}{', or shorten it' if length < limit and not prompts.start else ''}."
            )


@dataclass(frozen=True)
class _Cases(EvaluationSet):
    """One prompt a case, with only the inputs that the model's first part takes from the user."""

    model: LanguageModel | None = None
    as_chat: Callable[[str], str] | None = None
    built_in: tuple[str, ...] = ()
    texts: dict[str, str] = field(default_factory=dict)
    """Of the cases that the chat template has turned into ids."""

    def __iter__(self) -> Iterator[Case]:
        own = [Case({}, "the built-in prompt", f"text {at}", text) for at, text in enumerate(self.built_in, 1)]
        for case in own or super().__iter__():
            if case.text is None:
                yield from self._rows(case)
            else:
                yield self._templated(case, case.text)

    def _templated(self, case: Case, text: str) -> Case:
        tokenizer = self.tokenizer()
        if not (self.as_chat and tokenizer and self.model):
            return case
        # The template writes the special tokens itself.
        ids = tokenizer.encode(self.as_chat(text), add_special_tokens=False, padding=None, truncation=None).ids
        self.texts[str(case.name)] = text
        return Case({"input_ids": np.array([ids], np.int64)}, case.origin, case.name, is_unnamed=True)

    def _rows(self, case: Case) -> Iterator[Case]:
        tensors = case.tensors
        if self.model and self.model.wiring["encoder"] is None:
            rows = [{self.model.tokens_port.name: ids} for ids in _token_rows(case, self.model)]
        else:
            sizes = {len(array) if array.ndim > 1 else 0 for array in tensors.values()}
            count = sizes.pop() if len(sizes) == 1 else 0
            rows = [{name: array[at : at + 1] for name, array in tensors.items()} for at in range(count)]
        if not rows:
            yield case  # which the check of its inputs then refuses, or takes as it is
        for number, row in enumerate(rows, 1):
            name = ", ".join(filter(None, [case.name, f"row {number}"])) if len(rows) > 1 else case.name
            yield replace(case, tensors=row, name=name)


def _token_rows(case: Case, model: LanguageModel) -> Iterator[Array]:
    """Without their padding. The loop makes the mask, the positions and the cache itself."""
    tensors: Mapping[str, Array] = case.tensors
    port, ports = model.tokens_port, model.whole.graph.inputs
    if case.is_unnamed and len(tensors) == 1:
        tensors = {port.name: next(iter(tensors.values()))}
    if port.name not in tensors or tensors[port.name].ndim not in (1, 2):
        raise UserError(
            f'{case.origin} has no "{port.name}" of one or two axes. Save the prompt\'s ids under that name.'
        )
    roles = {name: role_of(ports[name]) for name in tensors if name in ports}
    if filled := [name for name, role in roles.items() if role is Role.CACHE and tensors[name].size]:
        raise UserError(
            f"{case.origin} has a filled {filled[0]}, and generate starts from no cache. Give only the ids."
        )
    ids = np.atleast_2d(tensors[port.name])
    masks = (tensors[name] for name in tensors if roles.get(name) is Role.MASK or name == "attention_mask")
    mask = np.atleast_2d(next(masks, np.ones_like(ids)))
    if mask.shape != ids.shape:
        raise UserError(f"{case.origin}: the mask has another shape than {port.name}. Correct or remove it.")
    for row, counts in zip(ids, mask, strict=True):
        yield row[counts != 0].reshape(*[1] * (len(port.shape or ()) - 1), -1)
