"""Export a model in the zoo's environment: `export.py SOURCE EXPORTER FOLDER`.

SOURCE is a name on Hugging Face, or `tiny-KIND` for seeded random weights. EXPORTER is `optimum`, or `genai-fp32` or
`genai-int4` for onnxruntime-genai's builder.
"""

import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from samples import PROMPTS, sentences

OPSET = 18
VOCABULARY = 384
FRAMES = 100  # a second of sound, in place of Whisper's thirty
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = TOKENS | LAYERS | {"num_key_value_heads": 1, "max_position_embeddings": 256, "rms_norm_eps": 1e-5}
TASKS = {
    "bert": "feature-extraction",
    "llama": "text-generation-with-past",
    "t5": "text2text-generation-with-past",
    "whisper": "automatic-speech-recognition-with-past",
    "resnet": "image-classification",
}


def tiny_model(kind):
    if kind == "bert":
        return transformers.BertModel(transformers.BertConfig(**TOKENS, **LAYERS, max_position_embeddings=128))
    if kind == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER))
    if kind == "mistral":
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
        return transformers.MistralForCausalLM(transformers.MistralConfig(**DECODER | sizes, sliding_window=8))
    if kind == "t5":
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_decoder_layers": 2, "num_heads": 2}
        config = transformers.T5Config(**TOKENS, **sizes, decoder_start_token_id=0, tie_word_embeddings=False)
        return transformers.T5ForConditionalGeneration(config)
    if kind == "whisper":
        sizes = {"d_model": 32, "max_source_positions": FRAMES // 2, "max_target_positions": 64}
        for half in ("encoder", "decoder"):
            sizes |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 32}
        tokens = TOKENS | {"decoder_start_token_id": 1, "begin_suppress_tokens": None}
        config = transformers.WhisperConfig(**tokens, **sizes, tie_word_embeddings=False)
        return transformers.WhisperForConditionalGeneration(config)
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 24], "depths": [1, 1], "num_labels": 10}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, layer_type="basic"))


@torch.no_grad()
def randomise(model):
    """The usual initial weights are so small that attention and logits are flat, and a layer hardly matters."""
    torch.manual_seed(0)
    for module in model.modules():
        for name, values in module.named_parameters(recurse=False):
            if name == "bias" or isinstance(module, torch.nn.Embedding):
                values.normal_(0, 0.1)
            elif values.ndim == 1:
                values.normal_(1, 0.1)
            else:
                gain = 4 if module is model.get_output_embeddings() else 1.2
                values.normal_(0, gain / values[0].numel() ** 0.5)


def tiny_tokenizer(kind):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sentences() + PROMPTS, trainer)
    template = {"bert": "<s> $A </s>", "t5": "$A </s>"}.get(kind, "<s> $A")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("<s>", 1), ("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def save_tiny(kind, folder):
    model = tiny_model(kind).eval()
    randomise(model)
    model.save_pretrained(folder)
    if kind != "resnet":
        tiny_tokenizer(kind).save_pretrained(folder)


def with_optimum(source, folder, **shapes):
    from optimum.exporters.onnx import main_export

    task = TASKS[transformers.AutoConfig.from_pretrained(source).model_type]
    main_export(source, folder, task, opset=OPSET, library_name="transformers", do_validation=False, **shapes)


def with_genai(source, folder, precision, scratch):
    import onnxruntime_genai

    sys.path.append(str(Path(onnxruntime_genai.__file__).with_name("models")))  # it is written to be run as a script
    from builder import create_model

    options = {"hf_token": "false", "hf_remote": False, "int4_accuracy_level": 4}
    create_model(source, source, folder, precision, "cpu", f"{scratch}/genai", **options)


def export(source, exporter, folder):
    with tempfile.TemporaryDirectory() as scratch:
        shapes = {"nb_max_frames": FRAMES} if source == "tiny-whisper" else {}
        if source.startswith("tiny-"):
            save_tiny(source.removeprefix("tiny-"), scratch)
            source = scratch
        if exporter == "optimum":
            with_optimum(source, folder, **shapes)
        else:
            with_genai(source, folder, exporter.removeprefix("genai-"), scratch)


if __name__ == "__main__":
    export(*sys.argv[1:])
