"""A language model's files, what each of their inputs is for, and the tokens that start and end a text."""

import functools
import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

from bitwatch.probes.errors import UserError, listing, one_line
from bitwatch.probes.files.local import read_text
from bitwatch.probes.ort.dimensions import Role, cache_axis, covers_cache, implied_layout, role_of
from bitwatch.probes.ort.graph import Port
from bitwatch.probes.ort.model import Model, Source
from bitwatch.probes.ort.tokens import longest_text, text_input

CONFIGS = ("config.json", "genai_config.json", "generation_config.json")
"""A later one overrules an earlier."""
_PART = re.compile(r"(?P<prefix>.*?)(?P<kind>encoder|decoder)(?P<rest>.*)")
_CACHE_WORDS = re.compile(r"past_key_values?|present_key_values?|past|present|(?<![a-z])(in|out|new)(?![a-z])|[._]")
_COUNTED = (Role.USE_CACHE, Role.PAST_LENGTH, Role.TOTAL_LENGTH, Role.LAST_POSITION, Role.POSITIONS, Role.TOKEN_TYPES)
_TYPES = ("float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool")


class Input(TypedDict):
    role: str
    dtype: str
    shape: list[int]
    """For one token and an empty cache."""
    source: str | None
    """The output of an earlier call that it takes. An input of the encoder is written `input NAME`."""


class Decoder(TypedDict):
    part: str
    inputs: dict[str, Input]
    logits: str


class Wiring(TypedDict):
    """All that the loop in a side's process needs to know."""

    encoder: str | None
    first: Decoder
    later: Decoder
    outputs: dict[str, Sequence[str]]
    """By part."""
    from_encoder: list[str]
    caches: dict[str, int]
    """The outputs that grow with each token, and the axis along which."""
    cross_caches: list[str]


@dataclass(frozen=True)
class LanguageModel:
    parts: dict[str, Model]
    """In the order in which they first run."""
    wiring: Wiring
    config: dict[str, Any]
    unused: list[str]

    @functools.cached_property
    def whole(self) -> Model:
        """As one model, with the last part's file and interface, and the nodes and hash of all."""
        *others, last = models = list(self.parts.values())
        if not others:
            return last
        graph = replace(
            last.graph,
            op_counts=sum((each.graph.op_counts for each in models), Counter[str]()),
            named_nodes=frozenset().union(*(each.graph.named_nodes for each in models)),
            custom_ops=frozenset().union(*(each.graph.custom_ops for each in models)),
        )
        return replace(last, graph=graph, sha256=hashlib.sha256("".join(m.sha256 for m in models).encode()).hexdigest())

    @property
    def tokens_port(self) -> Port:
        first = self.wiring["first"]
        name = next(name for name, port in first["inputs"].items() if port["role"] == Role.TOKENS.name)
        return self.parts[first["part"]].graph.inputs[name]

    @property
    def prompt_taker(self) -> Model:
        """The encoder, or else the decoder as if it took nothing but tokens."""
        if self.wiring["encoder"] is not None:
            return self.parts[self.wiring["encoder"]]
        model, port = self.parts[self.wiring["first"]["part"]], self.tokens_port
        return replace(model, graph=replace(model.graph, inputs={port.name: port}))

    @property
    def most_tokens(self) -> int | None:
        """In the decoder."""
        keys = ["max_target_positions", "context_length"]
        if not self.config.get("rope_scaling"):
            keys.append("max_position_embeddings")
        limits = [self.config.get(key) for key in keys]
        for step in (self.wiring["first"], self.wiring["later"]):
            model = self.parts[step["part"]]
            limits.append(longest_text(model, _needed(model)))
        return min((limit for limit in limits if type(limit) is int and limit > 0), default=None)

    def token_ids(self, key: str) -> list[int]:
        value = self.config.get(key)
        ids = value if isinstance(value, list) else [] if value is None else [value]
        if not all(type(each) is int for each in ids):
            raise UserError(f'"{key}" in the model\'s configuration must be a token id or a list of them. Correct it.')
        return [each for each in ids if each >= 0]

    @property
    def forced_tokens(self) -> list[int | None]:
        """What follows an encoder-decoder's start token, such as Whisper's task. None lets the model choose."""
        try:
            forced = {int(at): token for at, token in self.config.get("forced_decoder_ids") or []}
            if not forced and self.config.get("is_multilingual"):
                forced = {1: None, 2: self.config.get("task_to_id", {}).get("transcribe")}
            tokens = [None if forced.get(at) is None else int(forced[at]) for at in range(1, len(forced) + 1)]
        except (TypeError, ValueError, AttributeError):
            raise UserError(
                '"forced_decoder_ids" in the model\'s configuration must list [position, token id] pairs. Correct it.'
            ) from None
        others = [*self.token_ids("forced_bos_token_id"), *self.token_ids("no_timestamps_token_id")]
        return [*tokens, *(token for token in others if token not in tokens)]


def open_language_model(
    shown: str,
    sources: Mapping[str, Source],
    open_model: Callable[[Source], Model],
    file_beside: Callable[[Source, str], Path | None],
) -> LanguageModel:
    """`shown` is how the user knows the model."""
    encoder, first, later = choose_parts(shown, list(sources))
    config = _configuration([file_beside(sources[first], name) for name in CONFIGS])
    parts = {name: open_model(sources[name]) for name in (encoder, first, later) if name is not None}
    decoders = {name: _with_head_sizes(parts[name], config) for name in (first, later)}
    encoding, ports = None if encoder is None else parts[encoder], decoders[later].graph.inputs
    if encoding is None:
        _check_stands_alone(shown, _needed(decoders[later]))
    first_step, later_step = (
        _decoder(f"{shown}, {name}" if name else shown, name, decoders[name], encoding, decoders[first])
        for name in (first, later)
    )
    by_role = {
        role: {str(each["source"]): ports[name] for name, each in later_step["inputs"].items() if each["role"] == role}
        for role in (Role.CACHE.name, Role.CROSS_CACHE.name)
    }
    caches = {source: cache_axis(port) for source, port in by_role[Role.CACHE.name].items()}
    if lost := [name for name in caches if name not in decoders[later].graph.outputs]:
        raise UserError(f"{shown}: {later} does not give {listing(lost, 4)}. Export the decoders together.")
    taken = [each for step in (first_step, later_step) for each in step["inputs"].values()]
    wiring = Wiring(
        encoder=encoder,
        first=first_step,
        later=later_step,
        outputs={name: model.graph.outputs for name, model in parts.items()},
        from_encoder=sorted({each["source"] for each in taken if each["source"] and each["role"] not in by_role}),
        caches=caches,
        cross_caches=list(by_role[Role.CROSS_CACHE.name]),
    )
    return LanguageModel(parts, wiring, config, [name for name in sources if name not in parts])


def choose_parts(shown: str, names: Sequence[str]) -> tuple[str | None, str, str]:
    """The encoder, the decoder for the first step, and that for the others."""
    if len(names) == 1:
        return None, names[0], names[0]
    sets: dict[str, dict[str, str]] = {}  # by what tells one export from another, such as _quantized
    for name in names:
        match = _PART.fullmatch(name)
        kind, rest = (match["kind"], match["prefix"] + match["rest"]) if match else ("decoder", name)
        kind = next((word for word in ("merged", "with_past") if word in rest), kind)
        sets.setdefault(re.sub("_?(model|merged|with_past)", "", rest), {})[kind] = name
    sets = {key: found for key, found in sets.items() if found.keys() & {"merged", "decoder"}}
    found = sets.get("") or (next(iter(sets.values())) if len(sets) == 1 else None)
    if found is None:
        raise UserError(
            f"generate cannot tell which of {listing(names)} in {shown} to run. Name a decoder's file, or a folder "
            "with one encoder_model, and decoder_model_merged or decoder_model and decoder_with_past_model."
        )
    first = found.get("merged") or found["decoder"]
    encoder = found.get("encoder") or next((name for name in names if name == "encoder_model"), None)
    return encoder, first, found.get("merged") or found.get("with_past", first)


def _configuration(files: Sequence[Path | None]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for file in filter(None, files):
        table = read_table(file)
        # onnxruntime-genai keeps these under "model", and a model of two towers under "decoder".
        for nested in (table.get("text_config"), table.get("decoder"), table, table.get("model")):
            if isinstance(nested, dict):
                config |= {key: value for key, value in nested.items() if value is not None}
    return config


def read_table(file: Path) -> dict[str, Any]:
    try:
        table = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON: {one_line(error, 120)}. Correct it, or save it again.") from None
    if not isinstance(table, dict):
        raise UserError(f"{file} holds no JSON object. Save it again with the model.")
    return table


def _with_head_sizes(model: Model, config: Mapping[str, Any]) -> Model:
    """For a cache whose shape the graph leaves open."""
    stated = {**config, **config["decoder"]} if isinstance(config.get("decoder"), dict) else config
    heads, size = stated.get("num_key_value_heads"), stated.get("head_size") or stated.get("head_dim")
    hints = replace(
        model.hints,
        num_kv_heads=model.hints.num_kv_heads or (heads if type(heads) is int else None),
        head_dim=model.hints.head_dim or (size if type(size) is int else None),
    )
    return replace(model, hints=hints)


def _needed(model: Model) -> list[Port]:
    return [port for port in model.graph.inputs.values() if not port.optional]


def _not_a_decoder(shown: str, why: str) -> UserError:
    return UserError(
        f"generate is for decoders, and {shown} {why}. If it is an encoder, remove generate (--generate). If it is a "
        "decoder, export it with its KV cache, as optimum's task text-generation-with-past does."
    )


def _check_stands_alone(shown: str, ports: Sequence[Port]) -> None:
    for port in ports:
        if role_of(port) is Role.CROSS_CACHE or port.name.startswith("encoder_"):
            raise UserError(f"{shown} takes {port.name} from an encoder. Name the folder that holds both.")
    if not any(role_of(port) is Role.CACHE for port in ports):
        raise _not_a_decoder(shown, "takes no KV cache")


def _decoder(shown: str, part: str, model: Model, encoder: Model | None, first: Model) -> Decoder:
    ports, outputs = _needed(model), model.graph.outputs
    tokens = model.graph.inputs.get("decoder_input_ids") or text_input(ports)
    if tokens is None or tokens.dtype == "string":
        raise UserError(
            f"generate feeds token ids, and {shown} takes none: {listing((port.described for port in ports), 3)}. "
            "Export it with its embedding table, or remove generate (--generate)."
        )
    logits = next((name for name in outputs if "logits" in name), outputs[0])
    if logits != "logits" and re.search("hidden|present|embed", logits):
        raise _not_a_decoder(shown, f'gives "{logits}" and no logits')
    if odd := [port for port in ports if port.shape is None or port.dtype not in _TYPES]:
        raise UserError(
            f"generate cannot feed {odd[0].described} of {shown}. Export it with a shape, in float16 or float32."
        )
    if fixed := [port for port in ports if _has_fixed_length(port, tokens, model is first and encoder is None)]:
        raise UserError(
            f"generate needs lengths that can grow, and {shown} takes {fixed[0].described}. "
            "Export it with dynamic lengths, or remove generate (--generate)."
        )
    shapes = implied_layout(ports, {tokens.name: [1] * len(tokens.shape or ())}, model.hints).shapes
    inputs = {}
    for port in ports:
        role, source = _purpose(shown, port, tokens, encoder, first)
        inputs[port.name] = Input(role=role, dtype=port.dtype, shape=list(shapes[port.name]), source=source)
    return Decoder(part=part, inputs=inputs, logits=logits)


def _has_fixed_length(port: Port, tokens: Port, takes_prompt: bool) -> bool:
    shape = port.shape or ()
    if role_of(port) is Role.CACHE:
        return isinstance(shape[cache_axis(port)], int)
    return port is tokens and (not shape or (type(shape[-1]) is int and (takes_prompt or shape[-1] != 1)))


def _purpose(shown: str, port: Port, tokens: Port, encoder: Model | None, first: Model) -> tuple[str, str | None]:
    """An input's role, and its source if it has one."""
    role = role_of(port)
    if port is tokens:
        return Role.TOKENS.name, None
    if role in (Role.CACHE, Role.CROSS_CACHE):
        key = _CACHE_WORDS.sub("", port.name)
        for output in first.graph.outputs:
            if _CACHE_WORDS.sub("", output) == key:
                return role.name, output
        raise UserError(
            f"{shown} takes {port.name}, and no output of the first step is named after it. Name the folder that also "
            "holds decoder_model, or export the cache as past_key_values.N.key and present.N.key."
        )
    if role in _COUNTED or (covers_cache(port, tokens) and len(port.shape or ()) == 2):
        return role.name, None
    if port.name.endswith("logits_to_keep"):
        return "LOGITS_TO_KEEP", None
    if encoder and role is Role.MASK:
        for each in _needed(encoder):
            if role_of(each) is Role.MASK:
                return role.name, f"input {each.name}"
    if encoder and port.name in encoder.graph.outputs:
        return role.name, port.name
    if encoder and role is Role.OTHER and re.search("encoder|hidden", port.name):
        return role.name, encoder.graph.outputs[0]
    raise UserError(
        f"generate has no value for the input {port.described} of {shown}. "
        "Export the decoder without it, or remove generate (--generate) and give whole inputs."
    )
