"""CPU time and memory of `bitwatch ort --inputs` on text, against a plain script that runs both releases on it.

The model is all-MiniLM-L6-v2, in float32 and in dynamic int8. In int8 nearly every case also gets a second look, which
the plain script has nothing like. So the check is measured with a tolerance of its own, and the looks apart. Exits 1 if
a target is missed.
"""

import json
import os
import runpy
import sys
import tempfile
from pathlib import Path

from packaging.version import Version

from bitwatch.probes.files.location import download_from_hub
from bitwatch.probes.runtimes.environments import Environment

from costs import SHARED_ONCE, Cost, run

HUB = "hf://Xenova/all-MiniLM-L6-v2"
MODELS = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
SAMPLES = Path(__file__).parents[1] / "tests" / "zoo" / "recipe" / "samples.py"
RELEASES = BASELINE, CANDIDATE = "1.20.1", "1.32.0"
CASES, MANY_CASES = 200, 2000
REPEATS = 3
MOST_CPU_RATIO = 1.5
MOST_LOOK_RATIO = 3
MOST_MEMORY_RATIO = 1.1
"""All processes together, with MANY_CASES over that with CASES."""

PLAIN_SIDE = """
import sys, numpy as np, onnxruntime
session, outputs = onnxruntime.InferenceSession(sys.argv[1]), []
for ids, mask in np.load("ids.npz").values():
    feed = {"input_ids": ids[None], "attention_mask": mask[None], "token_type_ids": 0 * ids[None]}
    outputs.append(session.run(None, feed)[0])
np.savez(sys.argv[2], *outputs)
"""
PLAIN = """
import subprocess, sys, numpy as np, tokenizers
model, tokenizer, text, *pythons = sys.argv[1:]
tokenizer = tokenizers.Tokenizer.from_file(tokenizer).compile()
encodings = map(tokenizer.encode, open(text, encoding="utf-8").read().splitlines())
np.savez("ids.npz", *(np.int64([each.ids, each.attention_mask]) for each in encodings))
for python, saved in zip(pythons, ("a.npz", "b.npz")):
    subprocess.run([python, "-I", "side.py", model, saved], check=True)
a, b = np.load("a.npz"), np.load("b.npz")
print(len([np.allclose(a[name], b[name], 1e-4, 1e-4) for name in a]))
"""


def lay_out(folder: Path) -> None:
    sentences = runpy.run_path(str(SAMPLES))["sentences"]
    for count in (CASES, MANY_CASES):
        (folder / f"{count}.txt").write_text("\n".join(sentences(count)), encoding="utf-8")
    tokenizer = json.loads(download_from_hub(f"{HUB}/tokenizer.json", findings=[]).read_bytes())
    # The published tokenizer pads every text to 128 tokens. Without that, the model hides less of bitwatch's own cost.
    (folder / "padded.json").write_text(json.dumps(tokenizer))
    (folder / "unpadded.json").write_text(json.dumps(tokenizer | {"padding": None}))
    (folder / "side.py").write_text(PLAIN_SIDE)
    (folder / "plain.py").write_text(PLAIN)


def bitwatch(
    folder: Path, model: Path, tokenizer: str, *options: str, cases: int = CASES, watch_memory: str | None = None
) -> Cost:
    sides = ["--baseline", BASELINE, "--candidate", CANDIDATE]
    inputs = ["--inputs", f"{cases}.txt", "--tokenizer", tokenizer, *options]
    cost = run(
        [sys.executable, "-m", "bitwatch", "ort", model, *sides, *inputs, "--no-timing", "--json"], folder, watch_memory
    )
    [result] = json.loads(cost.output)["results"]
    if result["status"] not in ("identical", "close") or result["measures"]["cases"] != cases:
        sys.exit(f"bitwatch did not pass all {cases} cases: {result['reason']}")
    return cost


def plain(folder: Path, model: Path, tokenizer: str) -> Cost:
    pythons = [Environment("onnxruntime", Version(release)).python for release in RELEASES]
    cost = run([sys.executable, "plain.py", model, tokenizer, f"{CASES}.txt", *pythons], folder)
    if cost.output.strip() != str(CASES):
        sys.exit("The plain script failed, so its time is no measure.")
    return cost


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder, ratios = Path(scratch), []
        os.environ["BITWATCH_HOME"] = str(folder / "home")
        lay_out(folder)
        models = {name: download_from_hub(f"{HUB}/{file}", findings=[]) for name, file in MODELS.items()}
        few, many = (
            bitwatch(folder, models["float32"], "unpadded.json", cases=cases, watch_memory=SHARED_ONCE).peak_bytes
            for cases in (CASES, MANY_CASES)
        )
        print(
            f"Peak memory: {few / 1e6:.0f} MB for {CASES} cases, {many / 1e6:.0f} MB for {MANY_CASES:,}: "
            f"{many / few:.2f} (target {MOST_MEMORY_RATIO})"
        )
        for name, padding in (("float32", "padded"), ("float32", "unpadded"), ("int8", "padded")):
            work = folder, models[name], f"{padding}.json"
            options = ["--atol", "100"] if name == "int8" else []
            rounds = [(bitwatch(*work, *options).cpu_seconds, plain(*work).cpu_seconds) for _ in range(REPEATS)]
            ours, floor = map(min, zip(*rounds, strict=True))
            ratios.append(ours / floor)
            print(
                f"{name}, {padding}: {ours:.1f} CPU s against the plain script's {floor:.1f}: "
                f"{ratios[-1]:.2f} (target {MOST_CPU_RATIO})"
            )
        looked = min(bitwatch(*work).cpu_seconds for _ in range(REPEATS))
        look_ratio = (looked - ours) / ours
        print(
            f"int8, with its second looks: {looked:.1f} CPU s, or {looked / floor:.2f} times the plain script. "
            f"The looks against the check: {look_ratio:.2f} (target {MOST_LOOK_RATIO})"
        )
    return int(max(ratios) > MOST_CPU_RATIO or look_ratio > MOST_LOOK_RATIO or many / few > MOST_MEMORY_RATIO)


if __name__ == "__main__":
    sys.exit(main())
