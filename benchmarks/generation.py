"""CPU time of `bitwatch ort --generate`, against a plain script that generates the same texts on both releases.

The model is SmolLM2-135M in int4, from the tests' zoo, or the decoder in the folder that is named. Exits 1 if the
target is missed.
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from packaging.version import Version

from bitwatch.probes.cases.text import TOKENIZER, open_tokenizer
from bitwatch.probes.runtimes.environments import Environment

from costs import Cost, run

RELEASES = ("1.20.1", "1.32.0")
NEW_TOKENS = 64
REPEATS = 3
MOST_CPU_RATIO = 3
PROMPTS = (
    "The capital of France is",
    "Once upon a time, the old captain",
    "To make a cup of tea, first",
    "def fibonacci(n):",
    "The three laws of motion say that",
    "Dear Sir or Madam, I am writing to",
    "In 1987, a young doctor found",
    "A rainbow appears when",
    "The best way to learn a language is",
    "My neighbour repaired the broken clock on Monday, because our teacher had sold the last map, and then",
)
PLAIN = """
import json, sys
import numpy as np, onnxruntime

onnxruntime.disable_telemetry_events()
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
inputs = {each.name: each for each in session.get_inputs()}
caches = [name for name in inputs if name.startswith("past")]
texts = []
for ids, count in json.load(open("prompts.json")):
    feed = {name: np.zeros((1, inputs[name].shape[1], 0, inputs[name].shape[3]), np.float32) for name in caches}
    new = ids
    for _ in range(count):
        feed.update(input_ids=np.array([new]), attention_mask=np.ones((1, len(ids)), np.int64))
        if "position_ids" in inputs:
            feed["position_ids"] = np.arange(len(ids) - len(new), len(ids))[None]
        logits, *present = session.run(None, feed)
        feed.update(zip(caches, present))
        new = [int(logits[0, -1].argmax())]
        ids = ids + new
        if new[0] in json.loads(sys.argv[2]):
            break
    texts.append(ids)
print(json.dumps(texts))
"""


def zoo_model() -> Path:
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    from zoo.models import MODELS

    return Path(MODELS["smollm2-genai-int4"].folder)


def bitwatch(model: Path, folder: Path, *options: str) -> Cost:
    sides = ["--baseline", RELEASES[0], "--candidate", RELEASES[1]]
    work = ["--inputs", "prompts.txt", "--generate", str(NEW_TOKENS)]
    return run([sys.executable, "-m", "bitwatch", "ort", model, *sides, *work, "--json", *options], folder)


def plain(model: Path, folder: Path) -> list[Cost]:
    genai = model / "genai_config.json"
    config = (
        json.loads(genai.read_text())["model"] if genai.exists() else json.loads((model / "config.json").read_text())
    )
    ends = config["eos_token_id"] if isinstance(config["eos_token_id"], list) else [config["eos_token_id"]]
    costs = []
    for release in RELEASES:
        environment = Environment("onnxruntime", Version(release))
        environment.ensure()
        costs.append(run([environment.python, "-c", PLAIN, model / "model.onnx", json.dumps(ends)], folder))
    return costs


def main() -> int:
    model = Path(sys.argv[1]).absolute() if sys.argv[1:] else zoo_model()
    tokenizer = open_tokenizer(model / TOKENIZER)
    ids = [list(tokenizer.encode(prompt).ids) for prompt in PROMPTS]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ |= {"BITWATCH_HOME": str(folder / "home"), "ORT_DISABLE_TELEMETRY": "1"}
        (folder / "prompts.txt").write_text("\n".join(PROMPTS))
        (folder / "prompts.json").write_text(json.dumps([[each, NEW_TOKENS] for each in ids]))
        rounds = [(plain(model, folder), bitwatch(model, folder, "--no-timing")) for _ in range(REPEATS)]
        timed = bitwatch(model, folder).cpu_seconds
    floor = statistics.median(sum(cost.cpu_seconds for cost in costs) for costs, _ in rounds)
    ours = statistics.median(cost.cpu_seconds for _, cost in rounds)
    [result] = json.loads(rounds[0][1].output)["results"]
    texts = {pair["prompt"]: [pair["baseline"], pair["candidate"]] for pair in result["details"]["texts"]}
    written = zip(PROMPTS, ids, *(json.loads(cost.output) for cost in rounds[0][0]), strict=True)
    same = texts == {text: [tokenizer.decode(each[len(own) :]) for each in both] for text, own, *both in written}
    print(f"{result['status']}, with {'the' if same else 'NOT the'} plain script's texts: {result['measures']}")
    print(f"Plain script: {floor:.1f} CPU s. bitwatch: {ours:.1f}, and {timed:.1f} with timing.")
    print(f"Ratio: {ours / floor:.2f} (target {MOST_CPU_RATIO}), and {timed / floor:.2f} with timing.")
    return int(not same or result["status"] not in ("identical", "close") or ours / floor > MOST_CPU_RATIO)


if __name__ == "__main__":
    sys.exit(main())
