"""Convert an export with ONNX Runtime's own tools: `convert.py EXPORT PRECISION FOLDER FILE...`."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.onnx_model import OnnxModel
from samples import picture, sentences, spectrogram
from tokenizers import Tokenizer

CALIBRATION_CASES = 4
PARTS = ["model.onnx", "encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"]


class Calibration(quantization.CalibrationDataReader):
    """What one file of an export is fed in real use: a later part gets what the earlier ones give."""

    def __init__(self, path):
        self.folder = path.parent
        self.config = json.loads((self.folder / "config.json").read_text())
        parts = [self.folder / name for name in PARTS[: PARTS.index(path.name) + 1]]
        self.sessions = [onnxruntime.InferenceSession(part) for part in parts if part.exists()]
        self.seeds = iter(range(100, 100 + CALIBRATION_CASES))

    def get_next(self):
        seed = next(self.seeds, None)
        if seed is None:
            return None
        known = self.case(seed)
        for session in self.sessions[:-1]:
            outputs = session.run(None, feed_for(session, known))
            for output, values in zip(session.get_outputs(), outputs, strict=True):
                name = output.name.replace("present", "past_key_values")
                known[name.replace("last_hidden_state", "encoder_hidden_states")] = values
            if "logits" in known:
                known["input_ids"] = known["logits"][:, -1:].argmax(-1)
                known["cache_position"] = np.array([known["logits"].shape[1]])
        return feed_for(self.sessions[-1], known)

    def case(self, seed):
        if self.config["model_type"] == "resnet":
            return {"pixel_values": picture(224, seed)}
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        tokenizer.no_padding()
        ids = np.array([tokenizer.encode(sentences(1, seed)[0]).ids[:48]])
        known = {"input_ids": ids, "token_type_ids": 0 * ids, "position_ids": np.arange(ids.size)[None]}
        known["attention_mask"] = known["encoder_attention_mask"] = np.ones_like(ids)
        if self.config["model_type"] == "whisper":
            known["input_features"] = spectrogram(2 * self.config["max_source_positions"], seed)
        return known


def feed_for(session, known):
    """What is not known is an empty cache."""
    return {
        each.name: known[each.name] if each.name in known else np.zeros((1, each.shape[1], 0, each.shape[3]), "f4")
        for each in session.get_inputs()
    }


def float16(source, target):
    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(target))


def dynamic(source, target):
    # Without reduce_range the kernel for AVX2 saturates, and every release gives gibberish.
    # Older releases have no ConvInteger for signed weights.
    has_convolutions = any(node.op_type == "Conv" for node in onnx.load(source).graph.node)
    weights = quantization.QuantType.QUInt8 if has_convolutions else quantization.QuantType.QInt8
    options = {"EnableSubgraph": True}
    quantization.quantize_dynamic(source, target, weight_type=weights, reduce_range=True, extra_options=options)


def static(source, target):
    # An additive mask holds the lowest float, which would leave no range for the scores beside it.
    is_cnn = any(node.op_type == "GlobalAveragePool" for node in onnx.load(source).graph.node)
    quantization.quantize_static(
        source,
        target,
        Calibration(source),
        quant_format=quantization.QuantFormat.QDQ,
        op_types_to_quantize=None if is_cnn else ["MatMul", "Conv"],
        per_channel=is_cnn,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def int4(source, target, level):
    """Level 0 gets zero points and the others none, so that the zoo has both layouts."""
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=level > 0, accuracy_level=level)
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def convert(export, precision, folder, *files):
    for name in files:
        source, target = Path(export, name), Path(folder, name)
        if precision.startswith("int4-level"):
            int4(source, target, int(precision.removeprefix("int4-level")))
        else:
            {"float16": float16, "int8": dynamic, "qdq": static}[precision](source, target)


if __name__ == "__main__":
    convert(*sys.argv[1:])
