"""Telling tied weights from a duplicate or a loss, where a file stores each copy in full and only names can tell."""

from collections.abc import Sequence

from bitwatch.probes.weights.tensor import Tensor

_HEAD = {"head", "lm", "o", "unembed", "unembedding", "logits", "decoder", "classifier", "generator", "predictions"}


def are_tied_by_name(extra: Tensor, copies: Sequence[Tensor]) -> bool:
    """Whether `extra` and its `copies` on the same side are a language model's embeddings and head, each once."""
    if extra.is_uniform:
        return False
    words = set(extra.label.words)
    if extra.array.ndim == 1:  # BERT's head keeps its bias under two names
        return (
            "bias" in words
            and bool(words & _HEAD - {"decoder", "o"})
            and any(words ^ set(copy.label.words) == {"decoder"} for copy in copies)
        )
    role, taken = _role(extra), {_role(copy) for copy in copies} - {None}
    return extra.array.ndim == 2 and role is not None and bool(taken) and role not in taken


def _role(tensor: Tensor) -> str | None:
    words = set(tensor.label.words)
    if {"onnx", "mat", "mul"} <= words:  # what exporting makes of a linear layer
        return "head"
    if "embed" in words and not words & {"head", "lm", "o"}:
        return " ".join(sorted(words & {"encoder", "decoder", "embed"}))
    if tensor.label.numbers:
        return None
    if "shared" in words or words == {"encoder", "weight"}:
        return "shared"
    return "head" if words & _HEAD else None
