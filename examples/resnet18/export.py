# /// script
# dependencies = ["executorch==1.5.1", "torch==2.13.0", "huggingface_hub", "safetensors"]
# ///
"""Exports the models of model.py into exports/, beside this file."""

from pathlib import Path

import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner

from model import IMAGE, gelu_head, resnet18

EXPORTS = Path(__file__).parent / "exports"


def export(name: str, model: torch.nn.Module, shape: tuple[int, ...], backend: Partitioner, record: bool) -> None:
    exported = torch.export.export(model, (torch.randn(shape),))
    program = to_edge_transform_and_lower(exported, partitioner=[backend], generate_etrecord=record).to_executorch()
    (EXPORTS / f"{name}.pte").write_bytes(program.buffer)
    if record:
        program.get_etrecord().save(str(EXPORTS / f"{name}.etrecord"))


if __name__ == "__main__":
    EXPORTS.mkdir(exist_ok=True)
    export("xnnpack", resnet18(), IMAGE, XnnpackPartitioner(), record=False)
    export("vulkan", resnet18(), IMAGE, VulkanPartitioner(), record=False)
    # With a partition for each op, the ETRecord can name the op.
    export("gelu", gelu_head(), (1, 512), XnnpackPartitioner(per_op_mode=True), record=True)
