"""The zoo's models by name, such as `tiny-bert-int8` or `minilm-qdq`, and how each is built and cached."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx
from filelock import FileLock
from packaging.version import Version

from bitwatch.probes.runtimes.environments import Environment
from bitwatch.probes.runtimes.settings import cache_folder

RECIPE = Path(__file__).with_name("recipe")
DATA = Path(__file__).parents[1] / "data" / "zoo"
PINS = "optimum==2.1.0 torch==2.13.0 transformers==4.57.6 onnx==1.19.1 onnx-ir==0.1.12 onnxruntime==1.23.2"
PINS += " onnxruntime-genai==0.11.4 numpy==2.2.6 pillow==12.0.0"
EXPORTERS = Environment("optimum-onnx", Version("0.1.0"), companions=tuple(PINS.split()))

ALL = ("float32", "float16", "int8", "qdq", "int4-level0", "int4-level4")
OTHER_LEVELS = ("int4-level1", "int4-level2", "int4-level3")
WITHOUT_INT4 = ALL[:4]  # a CNN has no MatMul
IN_SUBGRAPHS = ("float32", "int8", "int4-level4")  # the other converters do not handle a merged decoder's branches
FROM_GENAI = ("float32", "int4")
UNMERGED = ("encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx")
MERGED = ("encoder_model.onnx", "decoder_model_merged.onnx")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Model:
    name: str
    kind: str
    """`encoder`, `decoder`, `t5`, `whisper` or `cnn`."""
    source: str
    precision: str
    exporter: str = "optimum"
    files: tuple[str, ...] = ("model.onnx",)

    @property
    def is_tiny(self):
        return self.source.startswith("tiny-")

    @property
    def folder(self):
        """With the tokenizer and the configuration. It is built now unless it is stored or cached."""
        return DATA / self.name if self.name in STORED else self.build()

    @property
    def path(self):
        """What a user would name: the file, or the folder of an encoder-decoder."""
        return self.folder / self.files[0] if len(self.files) == 1 else self.folder

    def build(self):
        exporter = self.exporter
        if exporter == "genai":
            exporter += "-int4" if self.precision == "int4" else "-fp32"
        label = f"{self.source.rpartition('/')[2]}-{exporter}"
        export = _cached(label, ["samples.py", "export.py"], lambda to: _run("export.py", self.source, exporter, to))

        def convert(folder):
            as_exported = self.precision in FROM_GENAI
            for path in export.iterdir():
                if path.suffix == ".json" or (as_exported and path.name.removesuffix(".data") in self.files):
                    shutil.copy(path, folder)
            if not as_exported:
                _run("convert.py", export, self.precision, folder, *self.files)
            elif self.exporter == "genai":
                _drop_defaults(folder / self.files[0])

        return _cached(self.name, ["samples.py", "export.py", "convert.py"], convert)


def build_storyteller(folder):
    """The demo's int4 language model, which knows only the sentences of recipe/samples.py."""
    with tempfile.TemporaryDirectory() as scratch:
        _run("train.py", f"{scratch}/checkpoint")
        _run("export.py", f"{scratch}/checkpoint", "genai-int4", scratch)
        onnx.save(onnx.load(f"{scratch}/model.onnx"), folder / "model.onnx")  # with its weights inside
        _drop_defaults(folder / "model.onnx")
        for name in ("tokenizer.json", "genai_config.json"):
            shutil.copy(f"{scratch}/{name}", folder)


def _drop_defaults(path):
    """The builder gives `GroupQueryAttention` two empty inputs and a softcap of 0, which older releases refuse."""
    model = onnx.load(path, load_external_data=False)
    for node in model.graph.node:
        while node.input and not node.input[-1]:
            node.input.pop()
        for attribute in [each for each in node.attribute if each.name == "softcap" and not each.f]:
            node.attribute.remove(attribute)
    path.write_bytes(model.SerializeToString())


def _cached(label, scripts, make):
    recipe = repr(EXPORTERS.requirements) + "".join((RECIPE / script).read_text() for script in scripts)
    folder = cache_folder() / "zoo" / f"{label}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = Path(f"{folder}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            make(partial)
            partial.rename(folder)
    return folder


def _run(script, *arguments):
    EXPORTERS.ensure()
    variables = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    command = [EXPORTERS.python, "-E", RECIPE / script, *arguments]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, f"{script} {arguments} failed:\n{done.stderr[-3000:]}"


def _each(name, kind, source, precisions, **how):
    return {f"{name}-{each}": Model(f"{name}-{each}", kind, source, each, **how) for each in precisions}


MODELS = {
    **_each("tiny-bert", "encoder", "tiny-bert", ALL + OTHER_LEVELS),
    **_each("tiny-llama", "decoder", "tiny-llama", ALL),
    **_each("tiny-genai", "decoder", "tiny-llama", FROM_GENAI, exporter="genai"),
    **_each("tiny-window", "decoder", "tiny-mistral", FROM_GENAI, exporter="genai"),
    **_each("tiny-t5", "t5", "tiny-t5", ALL, files=UNMERGED),
    **_each("tiny-t5-merged", "t5", "tiny-t5", IN_SUBGRAPHS, files=MERGED),
    **_each("tiny-whisper", "whisper", "tiny-whisper", ALL, files=UNMERGED),
    **_each("tiny-whisper-merged", "whisper", "tiny-whisper", IN_SUBGRAPHS, files=MERGED),
    **_each("tiny-resnet", "cnn", "tiny-resnet", WITHOUT_INT4),
    **_each("minilm", "encoder", "sentence-transformers/all-MiniLM-L6-v2", ALL),
    **_each("smollm2", "decoder", SMOLLM2, ALL),
    **_each("smollm2-genai", "decoder", SMOLLM2, ["int4"], exporter="genai"),
    **_each("whisper", "whisper", "openai/whisper-tiny", ALL, files=UNMERGED),
    **_each("whisper-merged", "whisper", "openai/whisper-tiny", ["int8"], files=MERGED),
    **_each("t5-merged", "t5", "google-t5/t5-small", ["float32", "int8"], files=MERGED),
    **_each("resnet", "cnn", "microsoft/resnet-18", WITHOUT_INT4),
}
# These are in tests/data/zoo, so that `make test` needs no exporter.
STORED = {
    *(f"tiny-bert-{each}" for each in ALL),
    *("tiny-llama-float32", "tiny-llama-float16", "tiny-llama-int8", "tiny-genai-int4", "tiny-window-int4"),
    *("tiny-t5-float32", "tiny-t5-merged-int8", "tiny-whisper-float32", "tiny-whisper-merged-int8"),
    *(f"tiny-resnet-{each}" for each in WITHOUT_INT4),
}

OLD, NEWER = "1.20.1", ["1.23.2", "1.27.0", "1.32.0"]
# This release made a sliding window count the current token: https://github.com/microsoft/onnxruntime/pull/25927
SHORTER_WINDOW = "1.24.1"
# From 1.23 to 1.27, fusing this model's normalisations raises an error, so to those releases no upgrade is healthy.
LOADS_ONLY_ON = {"smollm2-float16": (OLD, ["1.22.1", "1.29.0", "1.32.0"])}


def releases_for(model):
    if "window" in model.name:
        return SHORTER_WINDOW, ["1.27.0", "1.31.1", "1.32.0"]
    return LOADS_ONLY_ON.get(model.name, (OLD, NEWER))
