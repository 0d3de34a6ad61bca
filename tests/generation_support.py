"""The zoo's tiny language models, and faults that show at only one step of a generation."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx.numpy_helper import from_array

from support import RECENT, ROOT, one_cell

ZOO = ROOT / "tests" / "data" / "zoo"
SHORT, LONG = [5, 6, 7], list(range(100, 240, 7))


def generate(name, baseline=RECENT, candidate=RECENT, ids=None, **settings):
    """`ids` are the prompts' tokens."""
    if ids:
        settings["inputs"] = [{"input_ids": np.array([each])} for each in ids]
    return one_cell(ZOO / name if (ZOO / name).exists() else name, baseline, candidate, **{"generate": 12} | settings)


def copy_of(name, folder="copy", **config):
    """`config` goes into its generation_config.json."""
    shutil.copytree(ZOO / name, folder)
    file = Path(folder, "generation_config.json")
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | config))
    return Path(folder).absolute()


def tampered(name, output, length, change, folder="tampered"):
    """A side whose model changes an output only in the call that takes the text to `length` tokens.

    `change` is ONNX text from `x` to `y`. `age` counts a cache's positions from its newest, which is 0.
    """
    path = copy_of(name, folder) / "model.onnx"
    model = onnx.load(path)
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["x" if each == output else each for each in names]
    nodes = f"""
        mask_shape = Shape(attention_mask)
        total = Gather(mask_shape, one)
        now = Equal(total, length)
        newest = Sub(total, one)
        ages = Range(newest, minus_one, minus_one)
        age = Reshape(ages, column)
        {change}
        result = Where(now, y, x)"""
    added = onnx.parser.parse_graph(f"g () => () {{ {nodes} }}").node
    added[-1].output[0] = output
    for node in added:
        node.name = f"/tampered/{node.output[0]}"
    constants = {"zero": 0, "one": 1, "minus_one": -1, "length": length, "column": [-1, 1]}
    constants |= {"more": np.float32(1.1), "nothing": np.float32(0), "nan": np.float32("nan")}
    model.graph.initializer.extend(from_array(np.array(value), key) for key, value in constants.items())
    model.graph.node.extend(added)
    onnx.save(model, path)
    return f"{RECENT},model={path},name=tampered"


SCALED = "y = Mul(x, more)"
NEWEST_SCALED = "is_new = Equal(age, zero) z = Mul(x, more) y = Where(is_new, z, x)"
OLDEST_WIPED = "is_old = Equal(age, newest) y = Where(is_old, nothing, x)"
NAN = "y = Mul(x, nan)"
