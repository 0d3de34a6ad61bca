"""Runs a model on onnx's reference evaluator, which may be slow or die, and so gets a process of its own."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from bitwatch.probes.runtimes.child_loop import BaseServer, Unsupported, read_tensor


class Server(BaseServer):
    def hello(self) -> dict[str, Any]:
        warnings.simplefilter("ignore")
        return {"version": onnx.__version__}

    def load(self, model: str) -> dict[str, Any]:
        self.evaluator = ReferenceEvaluator(onnx.load_model(model))
        return {}

    def feed(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self.inputs = {each["name"]: read_tensor(each) for each in inputs}
        for each in inputs:
            if "float" in each["dtype"]:  # onnx has taught numpy the narrow ones
                self.inputs[each["name"]] = self.inputs[each["name"]].view(each["dtype"])
        return {}

    def call(self) -> dict[str, Any]:
        values = self.evaluator.run(None, self.inputs)
        if not all(isinstance(value, (np.ndarray, np.generic)) for value in values):
            raise Unsupported("an output is not a tensor")
        return dict(zip(self.evaluator.output_names, values))
