"""Opening ttnn's device, and reading its tensors and errors without torch. Children load this file by its path."""

from __future__ import annotations

import contextlib
import importlib.metadata
from typing import Any

import numpy as np
import ttnn

L1_SMALL_BYTES = 32768  # conv2d fails with none


def version() -> str:
    try:
        return importlib.metadata.version("ttnn")
    except importlib.metadata.PackageNotFoundError:  # a source tree on PYTHONPATH
        return "unknown"


def open_device(device_id: int = 0, l1_small_size: int = L1_SMALL_BYTES, trace_region_size: int = 0) -> Any:
    return ttnn.open_device(device_id=device_id, l1_small_size=l1_small_size, trace_region_size=trace_region_size)


def describe(device: Any) -> dict[str, Any]:
    cores = device.compute_with_storage_grid_size()
    model = architecture = device.arch().name.lower()
    with contextlib.suppress(Exception):  # only a label, which an older release or a simulator may not give
        model = ttnn.cluster.get_cluster_type().name.lower()
    return {"architecture": architecture, "model": model, "cores": [cores.x, cores.y]}


def keeps_data(device: Any) -> bool:
    """The mock reads back zeros whatever it was given, so every comparison on it would pass."""
    sent = (np.arange(1024, dtype=np.float32) % 251 + 1).reshape(1, 1, 32, 32)
    tensor = ttnn.to_device(ttnn.Tensor(sent, ttnn.bfloat16), device)
    try:
        return bool(np.array_equal(to_numpy(tensor), sent))
    finally:
        ttnn.deallocate(tensor)


def is_on_device(tensor: Any) -> bool:
    return bool(tensor.storage_type() == ttnn.StorageType.DEVICE)


def to_numpy(tensor: Any) -> np.ndarray[Any, Any]:
    """Its logical elements. Floats come as float32, which holds every bfloat16 and block float exactly."""
    host = ttnn.from_device(tensor) if is_on_device(tensor) else tensor
    if host.dtype in (ttnn.bfloat8_b, ttnn.bfloat4_b):  # which exist only in tiles
        host = ttnn.to_dtype(host, ttnn.float32)
    host = ttnn.to_layout(host, ttnn.ROW_MAJOR_LAYOUT)
    if "INT" not in host.dtype.name:
        host = ttnn.to_dtype(host, ttnn.float32)
    return np.array(host.to_numpy())  # a copy, since the tensor owns the memory


def placement(tensor: Any) -> dict[str, Any]:
    """`memory` is host, DRAM or L1, and `sharding` interleaved, height, width, block or nd."""
    if not is_on_device(tensor):
        return {"memory": "host"}
    config = tensor.memory_config()
    found = {"memory": config.buffer_type.name, "sharding": config.memory_layout.name.lower().split("_")[0]}
    if (shards := config.shard_spec) is None:
        return found
    box = shards.grid.bounding_box().grid_size()
    return {
        **found,
        "shard_shape": list(shards.shape),
        "grid": [box.x, box.y],
        "cores": shards.grid.num_cores(),
        "orientation": "row_major" if shards.orientation == ttnn.ShardOrientation.ROW_MAJOR else "column_major",
    }


def reason_of(error: BaseException) -> str:
    """The first line of ttnn's message holds only a condition, and the last ones a backtrace."""
    message = str(error).split("\nbacktrace:")[0]
    return " ".join((message.partition("info:")[2].strip() or message).split()) or type(error).__name__
