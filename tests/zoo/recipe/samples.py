"""Seeded sentences, pictures and sounds: what the zoo's models are calibrated on and tested with."""

import random

import numpy as np

PEOPLE = ["the baker", "a tired pilot", "my neighbour", "our teacher", "the old captain", "a young doctor", "nobody"]
VERBS = ["found", "painted", "sold", "repaired", "forgot", "carried", "counted", "opened", "hid", "measured"]
THINGS = ["a red bicycle", "the broken clock", "12 boxes of tea", "an empty bottle", "the last map", "three letters"]
PLACES = ["near the river", "in the kitchen", "behind the station", "on the roof", "at the café", "under a bridge"]
TIMES = ["yesterday", "before dawn", "in 1987", "after the storm", "on Monday", "at half past six"]
LINKS = ["and then", "because", "but", "although", "while"]
PROMPTS = [
    "The capital of France is",
    "Once upon a time, the old captain",
    "To make a cup of tea, first",
    "My neighbour repaired the broken clock on Monday, because our teacher had sold the last map, and then",
]


def sentences(count=200, seed=0):
    """All different, of 3 to about 50 words."""
    choose = random.Random(seed).choice
    made = {}
    while len(made) < count:
        clauses = [
            " ".join(choose(words) for words in (PEOPLE, VERBS, THINGS, PLACES, TIMES)[: choose([3, 4, 5])])
            for _ in range(choose([1, 1, 1, 2, 2, 4]))
        ]
        text = clauses[0] + "".join(f", {choose(LINKS)} {clause}" for clause in clauses[1:])
        made[text[0].upper() + text[1:] + choose("...!?")] = None
    return list(made)


def picture(size, seed):
    """Coloured discs on a gradient, as [1, 3, size, size] in about the range of a normalised photograph."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[:size, :size] / size
    pixels = random.uniform(-1, 1, (3, 1, 1)) * x + random.uniform(-1, 1, (3, 1, 1)) * y
    for left, top, radius in random.uniform(0, 1, (6, 3)):
        pixels[:, np.hypot(x - left, y - top) < radius / 3] = random.uniform(-2, 2, (3, 1))
    return np.float32(pixels + random.normal(0, 0.05, pixels.shape))[None]


def spectrogram(frames, seed):
    """Bursts of a gliding tone and its overtones, as [1, 80, frames] in the range of Whisper's log-mel features."""
    random = np.random.default_rng(seed)
    band, time = np.mgrid[:80, :frames]
    pitch = random.uniform(6, 12) + 2 * np.sin(time / random.uniform(10, 40))
    loud = (np.sin(time / random.uniform(3, 8)) > -0.3) & (time < 500)
    tones = np.cos(np.pi * band / pitch) ** 2 * np.exp(-band / 50)
    return np.float32(-0.6 + loud * (1.7 * tones + random.normal(0.2, 0.1, tones.shape)))[None]
