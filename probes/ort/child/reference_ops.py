"""Ops that onnx's reference evaluator lacks, gets wrong in older opsets, or is too slow at."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op

_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
# Their later versions only add types. onnx has no earlier DequantizeLinear, and its earlier normalisation trains.
_AS_IN_LATER_OPSET = {"DequantizeLinear": 19, "BatchNormalization": 15}
_OVER_ONE_AXIS_FROM = 13


class Missing(OpRun):
    def _run(self, *_inputs: Any, **_attributes: Any) -> Any:
        raise NotImplementedError(f"the reference evaluator has no {self.op_type}")


class ZipMap(OpRun):
    """It ends most of scikit-learn's classifiers, and onnx does not implement it."""

    op_domain = "ai.onnx.ml"

    def _run(self, scores: Any, classlabels_int64s: Any = None, classlabels_strings: Any = None) -> Any:
        labels = classlabels_strings or classlabels_int64s
        return ([dict(zip(labels, row)) for row in np.atleast_2d(scores)],)


class ScatterND(OpRun):
    """onnx's own makes one update at a time in Python, and a race needs a million to show."""

    def _run(self, data: Any, indices: Any, updates: Any, reduction: str | None = None) -> Any:
        output, places = data.copy(), tuple(np.moveaxis(indices, -1, 0))
        if reduction in (None, "none"):
            output[places] = updates
        else:
            _REDUCTIONS[reduction].at(output, places, updates)
        return (output,)


class OverTrailingAxes(OpRun):
    """Softmax and its kin before opset 13, which take all axes from `axis` on for one."""

    def _run(self, x: Any, **_: Any) -> Any:
        axis = next((each.i for each in self.onnx_node.attribute if each.name == "axis"), 1)
        rows = x.reshape(math.prod(x.shape[:axis]), -1)
        node = onnx.helper.make_node(self.op_type, ["x"], ["y"], axis=-1)
        return (load_op("", self.op_type, _OVER_ONE_AXIS_FROM)(node, self.run_params).run(rows)[0].reshape(x.shape),)


def replacement(node: onnx.NodeProto, opset: int) -> Any:
    """The class to run a node with, if not onnx's own choice."""
    if node.domain == "ai.onnx.ml":
        # onnx takes a 0 in a tree's set of categories for the end of the set.
        sets = (onnx.numpy_helper.to_array(each.t) for each in node.attribute if each.name == "membership_values")
        return ZipMap if node.op_type == "ZipMap" else Missing if any(0 in each for each in sets) else None
    if node.domain:
        return None
    if node.op_type == "Optional":  # onnx gives a list, which cannot be told from a sequence
        return Missing
    if opset < _AS_IN_LATER_OPSET.get(node.op_type, 0):
        return load_op("", node.op_type, _AS_IN_LATER_OPSET[node.op_type])
    if node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and opset < _OVER_ONE_AXIS_FROM:
        return OverTrailingAxes
    return ScatterND if node.op_type == "ScatterND" else None
