"""A program: runs a model on onnx's reference evaluator, which may be slow or die, and so gets a process of its own.

It takes a model and an index of inputs, and prints an index of outputs. It imports no more than it must, to start fast.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator


def main(model: Path, index: Path) -> None:
    warnings.simplefilter("ignore")
    feed = {}
    for entry in json.loads(index.read_text()):
        file = Path(entry["file"])
        strings = entry["dtype"] == "string"
        flat = np.array(json.loads(file.read_text()), object) if strings else np.fromfile(file, entry["dtype"])
        feed[entry["name"]] = flat.reshape(entry["shape"])
    evaluator = ReferenceEvaluator(onnx.load_model(model))
    entries: list[dict[str, object]] = []
    for name, value in zip(evaluator.output_names, evaluator.run(None, feed), strict=True):
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError("an output is not a tensor")
        file, strings = index.with_name(str(len(entries))), value.dtype.kind in "OU"
        file.write_bytes(json.dumps(value.ravel().tolist()).encode() if strings else value.tobytes())
        dtype = "string" if strings else value.dtype.name
        entries.append({"name": name, "dtype": dtype, "shape": value.shape, "file": file.name})
    print(json.dumps(entries))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
