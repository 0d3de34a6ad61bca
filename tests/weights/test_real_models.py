"""Published checkpoints, against conversions that real torch saved."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import hf_hub_download
from weights.checkpoints import compare, faults, nudged, swapped, without

from bitwatch import compare_weights

from support import findings, python_with_executorch

pytestmark = pytest.mark.full

SAM, SAM_COMMIT = "facebook/sam2.1-hiera-tiny", "de431c4043854a71d8101e17995dfe596bf101a5"
RESNET = "timm/resnet18.a1_in1k"

# In the manner of the original release's names. Its MLPs number the layers that transformers calls in and out.
SAM_NAMES = [
    (r"^vision_encoder\.backbone\.patch_embed\.projection", "image_encoder.trunk.patch_embed.proj"),
    (r"^vision_encoder\.backbone", "image_encoder.trunk"),
    (r"^vision_encoder\.neck\.convs\.(\d+)", r"image_encoder.neck.convs.\1.conv"),
    (r"^(mask_decoder|prompt_encoder)", r"sam_\1"),
    (r"layer_norm(\d)", r"norm\1"),
    (r"layer_norm_final_attn", "norm_final_attn"),
    (r"\.o_proj", ".out_proj"),
    (r"upscale_conv1", "output_upscaling.0"),
    (r"upscale_layer_norm", "output_upscaling.1"),
    (r"upscale_conv2", "output_upscaling.3"),
    (r"mask_embed\.conv(\d)", lambda match: f"mask_downscaling.{3 * int(match[1]) - 3}"),
    (r"mask_embed\.norm(\d)", lambda match: f"mask_downscaling.{3 * int(match[1]) - 2}"),
    (r"(mlps\.\d|_head|_proj)\.layers\.0", r"\1.layers.1"),
    (r"(mlps\.\d|_head|_proj)\.proj_out", r"\1.layers.2"),
    (r"\.proj_in", ".layers.0"),
    (r"\.proj_out", ".layers.1"),
    (r"^object_pointer", "obj_ptr"),
    (r"^no_object_pointer", "no_obj_ptr"),
    (r"^no_memory_embedding", "no_mem_embed"),
    (r"^no_memory_positional_encoding", "no_mem_pos_enc"),
    (r"^memory_temporal_positional_encoding", "maskmem_tpos_enc"),
    (r"^occlusion_spatial_embedding_parameter", "no_obj_embed_spatial"),
    (r"memory_fuser", "fuser"),
    (r"depthwise_conv", "dwconv"),
    (r"pointwise_conv", "pwconv"),
    (r"\.scale$", ".gamma"),
]
SAVE = """
import json, sys, numpy, torch
for name in json.loads(sys.argv[1]):
    torch.save({"model": {key: torch.from_numpy(array) for key, array in numpy.load(name + ".npz").items()}}, name)
"""


def save_with_torch(checkpoints):
    for name, tensors in checkpoints.items():
        np.savez(f"{name}.npz", **tensors)
    subprocess.run([python_with_executorch(), "-I", "-c", SAVE, json.dumps(list(checkpoints))], check=True)


def as_first_released(tensors):
    converted = {}
    for name, array in without(tensors, "prompt_encoder.point_embed.weight").items():
        for pattern, replacement in SAM_NAMES:
            name = re.sub(pattern, replacement, name)
        converted[name] = array
    rows = tensors["prompt_encoder.point_embed.weight"]
    converted |= {f"sam_prompt_encoder.point_embeddings.{n}.weight": rows[n : n + 1] for n in range(4)}
    assert len(converted) == len(tensors) + 3
    return converted


def test_sam_2():
    published = safetensors.numpy.load_file(hf_hub_download(SAM, "model.safetensors", revision=SAM_COMMIT))
    pair = [
        f"mask_decoder.transformer.layers.0.cross_attn_{way}.q_proj.weight"
        for way in ("token_to_image", "image_to_token")
    ]
    save_with_torch({"sam.pt": as_first_released(published), "swap.pt": as_first_released(swapped(published, *pair))})
    address = f"hf://{SAM}@{SAM_COMMIT}/model.safetensors"

    [forth], [back] = compare_weights(address, "sam.pt").results, compare_weights(Path("sam.pt"), address).results
    assert (forth.status, forth.details["counts"]) == ("identical", {"renamed": len(published) - 1, "split": 1})
    assert (back.status, back.details["counts"]) == ("identical", {"renamed": len(published) - 1, "stacked": 1})
    assert "prompt_encoder.point_embed.weight is split along axis 0 into model.sam_" in findings(forth, "split")
    assert not findings(forth, "unpinned")
    assert faults(compare(address, "swap.pt")) == {("swapped", name) for name in pair}


def test_resnet_18_with_planted_faults():
    published = safetensors.numpy.load_file(path := hf_hub_download(RESNET, "model.safetensors"))
    spoilt = swapped(published, "layer1.0.conv1.weight", "layer1.1.conv2.weight")
    spoilt = without(swapped(spoilt, "bn1.running_mean", "bn1.running_var"), "layer2.0.bn1.num_batches_tracked") | {
        "layer4.1.conv2.weight": nudged(published["layer4.1.conv2.weight"], 1_000_000),
        "layer3.1.conv1.weight": published["layer3.1.conv2.weight"],
        "layer3.0.bn1.bias": np.zeros(256, "f4"),
        "fc.weight": published["fc.weight"].reshape(512, 1000),
        "fc.bias": published["fc.bias"].view("i4"),
        "spare": published["conv1.weight"],
    }

    def ported(tensors):
        """Under other names, with kernels in TensorFlow's layout."""
        names = {"layer": "stage", "downsample": "shortcut", "running": "moving", "conv": "c", "weight": "kernel"}
        return {
            re.sub("|".join(names), lambda match: names[match[0]], name): array.transpose(2, 3, 1, 0)
            if array.ndim == 4
            else array
            for name, array in tensors.items()
        }

    save_with_torch({"good.pt": ported(published), "bad.pt": ported(spoilt)})
    good = compare(f"hf://{RESNET}", "good.pt")
    assert (good.status, good.details["counts"]) == ("identical", {"renamed": 122, "transposed": 20})
    assert re.search(f"It is now hf://{RESNET}@[0-9a-f]{{40}}/model.safetensors", findings(good, "unpinned"))
    assert faults(compare(path, "bad.pt")) == {
        *(("swapped", name) for name in ("layer1.0.conv1.weight", "layer1.1.conv2.weight")),
        *(("swapped", name) for name in ("bn1.running_mean", "bn1.running_var")),
        ("dropped", "layer2.0.bn1.num_batches_tracked"),
        ("changed", "layer4.1.conv2.weight"),
        ("duplicated", "layer3.1.conv1.weight"),
        ("changed", "layer3.0.bn1.bias"),
        ("reshaped", "fc.weight"),
        ("retyped", "fc.bias"),
        ("duplicated", "model.spare"),
    }


def test_a_published_onnx_export_of_minilm():
    sides = "hf://sentence-transformers/all-MiniLM-L6-v2", "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    result = compare(*sides)
    assert faults(result) == {("dropped", "pooler.dense.weight"), ("dropped", "pooler.dense.bias")}
    assert result.details["counts"]["transposed"] == 36
