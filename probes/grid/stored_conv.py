"""A named conv of an ONNX model or a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from bitwatch.probes.errors import UserError, listing, one_line, suggestion
from bitwatch.probes.files.checkpoints.checkpoint import Checkpoint
from bitwatch.probes.files.onnx_graphs import with_subgraphs
from bitwatch.probes.numerics.formats import FORMATS, Array, type_name


@dataclass(frozen=True)
class StoredConv:
    label: str
    weight: Array
    """OIHW."""
    bias: Array | None
    attributes: Mapping[str, Any] | None = None
    """Of its ONNX node. A checkpoint does not say how its weights are used."""

    def settings(self, shape: list[int], given: Mapping[str, Any]) -> dict[str, Any]:
        """The probe's keys, as far as the file tells them."""
        out_channels, group_channels, *kernel = self.weight.shape
        found: dict[str, Any] = {"out_channels": out_channels, "kernel": kernel}
        if (attributes := self.attributes) is None:
            # Any other number of groups is more likely a wrong shape, and must be asked for.
            return found | ({"groups": shape[3]} if group_channels == 1 and out_channels % shape[3] == 0 else {})
        found |= {
            "groups": attributes.get("group", 1),
            "stride": attributes.get("strides", [1, 1]),
            "dilation": attributes.get("dilations", [1, 1]),
        }
        pads, mode = attributes.get("pads", [0] * 4), attributes.get("auto_pad", b"")
        sizes = [found["groups"], *found["stride"], *found["dilation"]]
        if len(pads) != 4 or len(sizes) != 5 or min(sizes) < 1 or min(pads) < 0:
            raise UserError(f"{self.label} has attributes that no 2-D conv can have. Check the model.")
        padding = [pads[0], pads[2], pads[1], pads[3]]
        if mode in (b"SAME_UPPER", b"SAME_LOWER"):
            used, padding = found | dict(given), []
            for size, taps, stride, dilation in zip(shape[1:3], kernel, used["stride"], used["dilation"], strict=True):
                total = max(0, (size - 1) // stride * stride + dilation * (taps - 1) + 1 - size)
                padding += sorted((total // 2, total - total // 2), reverse=mode == b"SAME_LOWER")
        return found | {"padding": padding}


@dataclass(frozen=True)
class _Entry:
    names: tuple[str, ...]
    """Any of which picks it. The first is the one to list."""
    weight: str
    bias: str | None
    attributes: dict[str, Any] | None = None


def read_conv(checkpoint: Checkpoint, name: str | None) -> StoredConv:
    arrays = {tensor.name: tensor.array for tensor in checkpoint.tensors}
    entries = _nodes(checkpoint) if checkpoint.is_graph else _weights(arrays)
    entry = _choose(entries, name, checkpoint.address)
    label = f'{checkpoint.address}: "{one_line(entry.names[0], 120)}"'
    weight = _floats(arrays, entry.weight, label)
    bias = _floats(arrays, entry.bias, label) if entry.bias else None
    if weight.ndim != 4 or not weight.size or (bias is not None and bias.shape != weight.shape[:1]):
        shapes = f"weights of {list(weight.shape)}" + ("" if bias is None else f" and a bias of {list(bias.shape)}")
        raise UserError(f"{label} has {shapes}, so it is no 2-D conv in OIHW order. Name another.")
    return StoredConv(label, weight, bias, entry.attributes)


def _nodes(checkpoint: Checkpoint) -> list[_Entry]:
    graph = onnx.load(checkpoint.files[0], format="protobuf", load_external_data=False).graph
    return [
        _Entry(
            (node.name or node.output[0], node.output[0], node.input[1], node.input[1].removesuffix(".weight")),
            node.input[1],
            node.input[2] if len(node.input) > 2 else None,
            {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute},
        )
        for node in with_subgraphs(graph.node)
        if node.op_type == "Conv" and len(node.input) > 1 and node.output
    ]


def _weights(arrays: Mapping[str, Array]) -> list[_Entry]:
    entries = []
    for name in (name for name, array in arrays.items() if array.ndim == 4):
        bias = name.removesuffix("weight") + "bias"
        entries.append(_Entry((name.removesuffix(".weight"), name), name, bias if bias in arrays else None))
    return entries


def _choose(entries: list[_Entry], name: str | None, file: str) -> _Entry:
    if not entries:
        raise UserError(f"{file} holds no 2-D conv. Name another file.")
    if name is not None and not any(name in entry.names for entry in entries):
        choices = suggestion(name, [entry.names[0] for entry in entries])
        raise UserError(f'{file} has no conv "{one_line(name, 120)}". {choices}')
    own = [entry for entry in entries if entry.names[0] == name]
    chosen = own or [entry for entry in entries if name is None or name in entry.names]
    if len(chosen) > 1:
        names = listing(entry.names[0] for entry in chosen)
        raise UserError(
            f"{file} has {len(chosen)} convs to choose from. Name one with --conv (conv, in a suite): {names}."
        )
    return chosen[0]


def _floats(arrays: Mapping[str, Array], name: str, label: str) -> Array:
    shown = f'{label} needs "{one_line(name, 120)}"'
    if name not in arrays:
        raise UserError(f"{shown}, which the model computes and does not store. Name a conv with float weights.")
    kind = type_name(arrays[name])
    if kind not in FORMATS or FORMATS[kind].kind != "float":
        raise UserError(f"{shown}, which is {kind}. Name a conv with float weights.")
    with np.errstate(over="ignore"):
        values = arrays[name].astype(np.float32)
    if not np.isfinite(values).all():
        raise UserError(f"{shown}, which has NaN or infinite values. Name another conv.")
    return values
