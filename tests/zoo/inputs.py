"""What a user would feed each of the zoo's models."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from zoo.recipe.samples import PROMPTS, picture, sentences, spectrogram


def real_inputs(model, count, new_tokens):
    """As keywords of `compare_ort`. A model that writes text is asked to."""
    if model.kind == "cnn":
        return {"inputs": [{"pixel_values": picture(224, seed)} for seed in range(min(count, 4))]}
    if model.kind == "whisper":
        frames = 2 * json.loads((model.folder / "config.json").read_text())["max_source_positions"]
        return {"inputs": [{"input_features": spectrogram(frames, 0)}], "generate": new_tokens}
    if model.kind == "encoder":
        return {"inputs": [_saved(sentences(count)), _padded_batch(model)]}
    return {"inputs": _saved(PROMPTS[-count:]), "generate": new_tokens}


def _saved(lines):
    Path("texts.txt").write_text("\n".join(lines), encoding="utf-8")
    return "texts.txt"


def _padded_batch(model):
    tokenizer = Tokenizer.from_file(str(model.folder / "tokenizer.json")).compile()
    rows = [tokenizer.encode(text, padding=None).ids for text in (PROMPTS[0], PROMPTS[-1])]
    mask = np.arange(len(rows[-1])) < np.array([[len(row)] for row in rows])
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
