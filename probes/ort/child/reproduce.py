"""Runs a model on the installed ONNX Runtime, and exits 1 unless it gives the baseline's outputs.

    python reproduce.py [baseline | candidate] [--save]

The word picks that side's settings. --save writes expected.npz in place of comparing with it.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import onnxruntime as ort

SIDES: dict[str, dict[str, Any]] = {}
SEED = 0
# Each element must be within TOLERANCE * (|expected| + RMS of expected). With 0, the bits must be the same.
TOLERANCE = 0.0

HERE = Path(__file__).parent


def run(side: dict[str, Any]) -> dict[str, Any]:
    ort.disable_telemetry_events()
    ort.set_seed(SEED)
    if "CUDAExecutionProvider" in dict(side["providers"]) and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, side["level"])
    for key, value in side["settings"].items():
        options.add_session_config_entry(key, value) if "." in key else setattr(options, key, value)
    session = ort.InferenceSession(str(HERE / side["model"]), options, providers=side["providers"])
    if side["providers"][0][0] not in session.get_providers():
        print(f"{side['providers'][0][0]} is not available, so nothing was checked.")
        sys.exit(3)
    with np.load(HERE / side["inputs"]) as file:
        feed = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in file.items()}
    for each in session.get_inputs():  # the file holds a sequence or a map in parts
        if each.type.startswith("seq"):
            names = [f"{each.name}[{at}]" for at in range(len(feed))]
            feed[each.name] = [feed.pop(name) for name in names if name in feed]
        elif each.type.startswith("map"):
            feed[each.name] = dict(zip(*(feed.pop(f"{each.name}.{part}").tolist() for part in ("keys", "values"))))
    values = session.run(None, feed)
    session.run(None, feed)  # some crashes need a warm call
    return dict(pair for output, value in zip(session.get_outputs(), values) for pair in tensors(output.name, value))


def tensors(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (list, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors(f"{name}[{key}]", item)
    elif value is not None:
        array = np.asarray(value)
        yield f"output {name}", array.astype(str) if array.dtype.hasobject else array


def difference(expected: Any, found: Any) -> str | None:
    if expected is None or found is None or expected.shape != found.shape:
        return f"expected the shape {getattr(expected, 'shape', None)}, found {getattr(found, 'shape', None)}"
    if expected.dtype.kind != "f":
        wrong = expected != found
    elif not TOLERANCE and expected.dtype == found.dtype:
        wrong = expected.view(f"u{expected.itemsize}") != found.view(f"u{found.itemsize}")
    else:
        left, right = expected.astype("f8"), found.astype("f8")
        finite = left[np.isfinite(left)]
        rms = np.sqrt(np.mean(finite**2)) if finite.size else 0
        wrong = ~np.isclose(right, left, TOLERANCE, TOLERANCE * rms, equal_nan=True)
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum()} of {wrong.size} elements differ; at {list(at)}, expected {expected[at]}, found {found[at]}"


def main() -> int:
    only_baseline = SIDES["baseline"]["version"] == ort.__version__ != SIDES["candidate"]["version"]
    role = next((word for word in sys.argv if word in SIDES), "baseline" if only_baseline else "candidate")
    print(f"ONNX Runtime {ort.__version__}, with the {role}'s settings", flush=True)
    try:
        found = run(SIDES[role])
    except Exception as error:
        print(f"It raised: {error}")
        return 0 if SIDES["baseline"]["raises"] else 1
    if "--save" in sys.argv:
        np.savez(HERE / "expected.npz", **found)
    if SIDES["baseline"]["raises"]:
        return 0
    if not (HERE / "expected.npz").exists():
        print("There is nothing to compare with. First run `reproduce.py baseline --save` on the baseline.")
        return 3
    with np.load(HERE / "expected.npz") as expected:
        differences = {name: difference(expected.get(name), found.get(name)) for name in sorted({*expected, *found})}
    for name, text in differences.items():
        print(f"{name}: {text or 'as expected'}")
    return int(any(differences.values()))


if __name__ == "__main__":
    sys.exit(main())
