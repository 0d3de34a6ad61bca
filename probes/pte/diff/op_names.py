"""What an op computes, whichever backend's name it goes by."""

import functools
import math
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
PREPARING = ("permute", "prepack", "to_dim_order", "view", "t")
_WITH_COEFFICIENTS = ("leaky_relu", "elu", "constant_pad_nd", "clamp")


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


def coefficients(op: Op) -> list[float] | None:
    """The numbers in its formula, in a form that backends share. None for an op whose arguments are only sizes."""
    kind, is_xnnpack = family(op), op.name.startswith("XNN")
    if kind not in _WITH_COEFFICIENTS:
        return None
    if bare_name(op.name) == "relu":
        return [0.0]
    names = ["clamp"] if kind == "clamp" else ["negative_slope", "alpha", "padding_value"]
    names = names if is_xnnpack else {"clamp": ["1", "2"], "constant_pad_nd": ["2"]}.get(kind, ["1"])
    literals = [leaf.literal for name in names if name in op.inputs for leaf in op.inputs[name].leaves()]
    # XNNPACK holds them as float32, and a bound that is absent as an infinity.
    return [float(f"{each:.6g}") for each in literals if isinstance(each, int | float) and math.isfinite(each)]


def signature(op: Op) -> str:
    """Its name, and the kinds, types and ranks of its arguments, with no sizes or values."""
    return f"{op.name}({', '.join(map(_shape_free, op.inputs.values()))}) -> {', '.join(map(_shape_free, op.outputs))}"


def _shape_free(value: Value) -> str:
    if value.kind == "list":
        return f"[{', '.join(dict.fromkeys(map(_shape_free, value.items)))}]"
    return f"{value.traits['dtype']} {len(value.traits['shape'])}-D" if value.kind == "tensor" else value.kind
