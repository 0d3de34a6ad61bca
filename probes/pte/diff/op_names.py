"""What an op computes, whichever backend's name it goes by."""

import functools
import re

from bitwatch.probes.pte.reader.program import Op, Value

_FAMILIES = {
    "convolution": "conv_with_clamp Conv2d DepthwiseConv2d ConvTranspose2d",
    "linear": "addmm mm FullyConnected",
    "clamp": "relu hardtanh",
    "view": "et_view StaticReshape",
    "permute": "StaticTranspose",
    "mean": "GlobalAvgPooling2d",
    "mul": "Multiply",
    "sub": "Subtract",
    "bmm": "BatchMatrixMultiply",
    "cat": "Concatenate2 Concatenate3 Concatenate4 Concatenate5",
    "slice": "StaticSlice",
    "constant_pad_nd": "StaticConstantPad",
    "upsample_bilinear2d": "StaticResizeBilinear2D",
    "max_pool2d": "max_pool2d_with_indices MaxPooling2d",
    "avg_pool2d": "AvgPooling2d",
    "leaky_relu": "LeakyReLU",
    "gelu": "ApproxGelu",
    "sqrt": "SquareRoot",
    "rsqrt": "ReciprocalSquareRoot",
    "neg": "Negate",
    "ceil": "Ceiling",
    "pow": "Square",
    "clone": "clone_dim_order Copy",
}
_FAMILY_OF = {member: family for family, members in _FAMILIES.items() for member in members.split()}


@functools.cache
def bare_name(name: str) -> str:
    """`aten::view_copy.out` and `aten.view_copy.default` are both `view`."""
    pieces = re.split(r"::|\.", name)
    return pieces[min(1, len(pieces) - 1)].removeprefix("XNN").strip("_").removesuffix("_copy") or name


def family(op: Op) -> str:
    name = bare_name(op.name)
    return _FAMILY_OF.get(name, name.lower())


def has_fused_activation(op: Op) -> bool:
    return op.name.startswith("et_vk.conv_with_clamp") or op.inputs.get("clamp", Value("none")).kind != "none"


def signature(op: Op) -> str:
    """Its name, and the kinds, types and ranks of its arguments, with no sizes or values."""
    return f"{op.name}({', '.join(map(_shape_free, op.inputs.values()))}) -> {', '.join(map(_shape_free, op.outputs))}"


def _shape_free(value: Value) -> str:
    if value.kind == "list":
        return f"[{', '.join(dict.fromkeys(map(_shape_free, value.items)))}]"
    return f"{value.traits['dtype']} {len(value.traits['shape'])}-D" if value.kind == "tensor" else value.kind
