"""A stand-in for a CUDA GPU, which the test machines lack: `python pretend_cuda.py SCRIPT`.

The real ONNX Runtime computes on the CPU. It then claims to have run on CUDA the op types in ON_CUDA, and its float
outputs are off by a thousandth, as TF32's are.
"""

import json
import os
import runpy
import sys
from pathlib import Path

import onnxruntime

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


class Session(onnxruntime.InferenceSession):
    def __init__(self, model, options, providers, **keywords):
        super().__init__(model, options, [CPU], **keywords)

    def get_providers(self):
        return [CUDA, CPU] if "ON_CUDA" in os.environ else [CPU]

    def run(self, *arguments):
        return [output * output.dtype.type(1.001) for output in super().run(*arguments)]

    def end_profiling(self):
        path = Path(super().end_profiling())
        events = json.loads(path.read_text())
        for event in events:
            if event["args"].get("op_name") in os.environ["ON_CUDA"].split():
                event["args"]["provider"] = CUDA
        path.write_text(json.dumps(events))
        return str(path)


onnxruntime.InferenceSession = Session
onnxruntime.get_available_providers = lambda: [CUDA, CPU]
runpy.run_path(sys.argv[1], run_name="__main__")
