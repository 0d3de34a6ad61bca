"""Small models, the ways in which real conversions rename them, and a way to compare two."""

import json
import re
from pathlib import Path

import numpy as np
import safetensors.numpy

from bitwatch.flows.jobs import job_context
from bitwatch.probes.keys import parse
from bitwatch.probes.weights.family import FAMILY

WIDTH = 8


def weights(*shape, seed):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def transformer(layers=3, trained=True):
    """Before training, its norms are all ones and its biases all zeros."""
    tensors = {}

    def add(name, *shape, fill=None):
        fresh = fill is not None and not trained
        tensors[name] = np.full(shape, fill, np.float32) if fresh else weights(*shape, seed=len(tensors))

    add("embed_tokens.weight", 20, WIDTH)
    for layer in range(layers):
        for module in ("attn.q_proj", "attn.k_proj", "attn.v_proj", "attn.o_proj", "mlp.w1", "mlp.w2", "mlp.w3"):
            rows, columns = {"1": (12, WIDTH), "2": (WIDTH, 12), "3": (12, WIDTH)}.get(module[-1], (WIDTH, WIDTH))
            add(f"layers.{layer}.{module}.weight", rows, columns)
            add(f"layers.{layer}.{module}.bias", rows, fill=0)
        for norm in ("attention_norm", "ffn_norm"):
            add(f"layers.{layer}.{norm}.weight", WIDTH, fill=1)
            add(f"layers.{layer}.{norm}.bias", WIDTH, fill=0)
            tensors[f"layers.{layer}.{norm}.num_batches_tracked"] = np.array(7)
    add("output.weight", 20, WIDTH)
    return tensors


def _replacing(*rules):
    def rename(name):
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return rename


SCHEMES = {
    "unchanged": _replacing(),
    "prefix": _replacing(("^", "module.")),
    "partial prefix": _replacing(("^(layers|embed)", r"model.\1")),
    "hub": _replacing(
        ("^layers", "model.layers"),
        ("w1", "gate_proj"),
        ("w2", "down_proj"),
        ("w3", "up_proj"),
        ("attention_norm", "input_layernorm"),
        ("ffn_norm", "post_attention_layernorm"),
        ("^output", "lm_head"),
    ),
    "keras": _replacing(
        (r"layers\.(\d+)", lambda match: f"block_{int(match[1]) + 1}"),
        ("q_proj", "query"),
        ("k_proj", "key"),
        ("v_proj", "value"),
        ("o_proj", "dense"),
        ("norm.weight", "norm.gamma"),
        ("norm.bias", "norm.beta"),
        ("weight", "kernel"),
        (r"\.", "/"),
    ),
    "backwards": lambda name: "/".join(name.split(".")[::-1]),
    "foreign": _replacing(
        (r"layers\.(\d+)", lambda match: f"h.{2 * int(match[1])}"),
        ("attn.q_proj", "ash"),
        ("attn.k_proj", "elm"),
        ("attn.v_proj", "fir"),
        ("attn.o_proj", "oak"),
        ("mlp.w1", "yew"),
        ("mlp.w2", "box"),
        ("mlp.w3", "bay"),
        ("attention_norm", "pine"),
        ("ffn_norm", "lime"),
        (r"\.weight", ".gain"),
        (r"\.bias", ".shift"),
    ),
}


def renamed(tensors, scheme):
    return {SCHEMES[scheme](name): array for name, array in tensors.items()}


def swapped(tensors, *names):
    return tensors | {name: tensors[other] for name, other in zip(names, (*names[1:], names[0]), strict=True)}


def without(tensors, *names):
    return {name: array for name, array in tensors.items() if name not in names}


def fused(tensors, whole="qkv", order="qkv"):
    """With each layer's q, k and v projections in one."""
    result = {name: array for name, array in tensors.items() if not re.search("[qkv]_proj", name)}
    for name in (name for name in tensors if "q_proj" in name):
        parts = [tensors[name.replace("q_proj", f"{role}_proj")] for role in order]
        result[name.replace("q_proj", whole)] = np.concatenate(parts)
    return result


def nudged(array, at=0):
    """With one element one ULP further from zero."""
    changed = array.copy()
    changed.reshape(-1).view(f"u{array.itemsize}")[at] += 1
    return changed


def save(tensors, path):
    safetensors.numpy.save_file({name: np.array(array, order="C") for name, array in tensors.items()}, path)
    return path


def compare(baseline, candidate, **settings):
    """Each side is a path, or tensors by name."""
    sides = (save(s, f"{n}.safetensors") if isinstance(s, dict) else s for n, s in (("a", baseline), ("b", candidate)))
    table = dict(
        zip(("baseline", "candidate"), map(str, sides), strict=True), name="test", family="weights", **settings
    )
    with job_context(strict=True) as context:
        [job] = FAMILY.jobs(parse(FAMILY.spec, table), Path.cwd())
        [result] = FAMILY.run(job, context)
    return result


def faults(result):
    """Each as its kind and the name of its tensor, which is the baseline's if it has one."""
    failing = (entry for entry in result.details["tensors"] if entry["status"] == "mismatch")
    return {(entry["kinds"][0], (entry["baseline"] or entry["candidate"])[0]) for entry in failing}


def kinds(result):
    return set(result.details["counts"]) - {"same"}


def write_shards(tensors, folder):
    """As transformers saves a large model. Returns the index."""
    folder.mkdir()
    shard_of = {name: f"model-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save({name: array for name, array in tensors.items() if shard_of[name] == shard}, folder / shard)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    return index
