"""Runs a model on the installed ONNX Runtime, and exits 1 unless it gives the baseline's outputs.

    python reproduce.py [baseline | candidate] [--save]

The word picks that side's settings. --save writes expected.npz in place of comparing with it.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import onnxruntime as ort

SIDES: dict[str, dict[str, Any]] = {}
SEED = 0
# Each element must be within TOLERANCE * (|expected| + RMS of expected). With 0, the bits must be the same.
TOLERANCE = 0.0

HERE = Path(__file__).parent


def load(side: dict[str, Any], folder: Path) -> Any:
    ort.disable_telemetry_events()
    ort.set_seed(SEED)
    if "CUDAExecutionProvider" in dict(side["providers"]) and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()

    def session(model: Path, level: str, settings: dict[str, Any]) -> Any:
        options = ort.SessionOptions()
        options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
        for key, value in settings.items():
            options.add_session_config_entry(key, value) if "." in key else setattr(options, key, value)
        return ort.InferenceSession(str(model), options, providers=side["providers"])

    model, level, settings = HERE / side["model"], side["level"], side["settings"]
    if side["calls"] > 1 and not settings.get("intra_op_num_threads"):
        settings = {**settings, "intra_op_num_threads": max(2, os.cpu_count() or 0)}
    if side["saving"]:
        is_ort = "session.save_model_format" in side["saving"]
        saved = folder / ("saved.ort" if is_ort else "saved.onnx")
        session(model, level, {**settings, **side["saving"], "optimized_model_filepath": str(saved)})
        model, level = saved, level if is_ort else "ORT_DISABLE_ALL"
    return session(model, level, settings)


def read_feed(session: Any, name: str) -> dict[str, Any]:
    with np.load(HERE / name) as file:
        feed = {key: array.astype(object) if array.dtype.kind == "U" else array for key, array in file.items()}
    for each in session.get_inputs():  # the file holds a sequence or a map in parts
        if each.type.startswith("seq"):
            names = [f"{each.name}[{at}]" for at in range(len(feed))]
            feed[each.name] = [feed.pop(name) for name in names if name in feed]
        elif each.type.startswith("map"):
            feed[each.name] = dict(zip(*(feed.pop(f"{each.name}.{part}").tolist() for part in ("keys", "values"))))
    return feed


def run(side: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    """The outputs of the first call, and of a later one that is unlike it, if the side asks for more calls."""
    session = load(side, folder)
    if side["providers"][0][0] not in session.get_providers():
        print(f"{side['providers'][0][0]} is not available, so nothing was checked.")
        sys.exit(3)
    for name in side["earlier"]:
        with contextlib.suppress(Exception):  # only the last call is judged
            session.run(None, read_feed(session, name))

    def call() -> dict[str, Any]:
        feed = read_feed(session, side["inputs"])
        values = session.run(None, feed)
        outputs = dict(
            pair for output, value in zip(session.get_outputs(), values) for pair in tensors(output.name, value)
        )
        for value in values if side["calls"] > 1 else ():
            if isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
                value[...] = 77  # a later call may get this buffer back, and must fill all of it
        return outputs

    first = call()
    for _ in range(side["calls"]):  # some crashes too need a warm call
        later = call()
        if side["calls"] > 1 and any(difference(first.get(name), later[name]) for name in later):
            return [first, later]
    return [first]


def tensors(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (list, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors(f"{name}[{key}]", item)
    elif value is not None:
        array = np.array(value)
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
    if SIDES[role]["version"] == "reference":
        print("The baseline is onnx's reference evaluator, whose outputs are in expected.npz.")
        return 0
    print(f"ONNX Runtime {ort.__version__}, with the {role}'s settings", flush=True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            calls = run(SIDES[role], Path(folder))
    except Exception as error:
        print(f"It raised: {error}")
        return 0 if SIDES["baseline"]["raises"] else 1
    if "--save" in sys.argv:
        np.savez(HERE / "expected.npz", **calls[0])
    if SIDES["baseline"]["raises"]:
        return 0
    if not (HERE / "expected.npz").exists():
        print("There is nothing to compare with. First run `reproduce.py baseline --save` on the baseline.")
        return 3
    with np.load(HERE / "expected.npz") as expected:
        differences = {
            f"{name}{when}": difference(expected.get(name), found.get(name))
            for when, found in zip(("", ", in a later call"), calls)
            for name in sorted({*expected, *found})
        }
    for name, text in differences.items():
        print(f"{name}: {text or 'as expected'}")
    return int(any(differences.values()))


if __name__ == "__main__":
    sys.exit(main())
