"""Holds one ONNX Runtime session."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import time
from importlib import metadata
from pathlib import Path
from typing import Any, Iterator

from bitwatch.probes.runtimes.child_loop import BaseServer, Unsupported, read_tensor, write_tensor

PACKAGES = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-openvino", "onnxruntime-webgpu")
LEVELS = {
    "off": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
# Types that numpy lacks, which travel as unsigned integers: ONNX's code for each, and its size in bytes.
RAW_TYPES = {
    "bfloat16": (16, 2),
    "float8_e4m3fn": (17, 1),
    "float8_e4m3fnuz": (18, 1),
    "float8_e5m2": (19, 1),
    "float8_e5m2fnuz": (20, 1),
}
RAW_BY_ORT_NAME = {f"tensor({name.replace('_', '')})": name for name in RAW_TYPES}


class Server(BaseServer):
    def hello(self, cuda: bool) -> dict[str, Any]:
        import numpy
        import onnxruntime

        self.np, self.ort = numpy, onnxruntime
        onnxruntime.disable_telemetry_events()
        if cuda and hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # finds the CUDA and cuDNN that were installed as wheels
        # What is imported stays, so later collections need not walk it.
        gc.freeze()
        wheels = []
        for package in PACKAGES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                wheel = metadata.distribution(package)
                # A build on PYTHONPATH may shadow the wheel, whose version then says nothing.
                if Path(str(wheel.locate_file("onnxruntime/__init__.py"))) == Path(onnxruntime.__file__):
                    wheels.append(wheel.version)
        return {
            "version": wheels[0] if len(wheels) == 1 else onnxruntime.__version__,
            "location": str(Path(onnxruntime.__file__).absolute().parent),
            "build_info": getattr(onnxruntime, "get_build_info", lambda: "unknown")(),
            "available_providers": onnxruntime.get_available_providers(),
        }

    def load(
        self,
        model: str,
        providers: list[Any],
        opt: str,
        settings: dict[str, Any],
        disabled: list[str],
        seed: int,
        profile: str | None,
    ) -> dict[str, Any]:
        self.release()
        options = self.ort.SessionOptions()
        options.graph_optimization_level = getattr(self.ort.GraphOptimizationLevel, LEVELS[opt])
        for key, value in settings.items():
            if "." in key:
                options.add_session_config_entry(key, value)
            else:
                setattr(options, key, value)
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, profile
        self.ort.set_seed(seed)  # so that random ops draw alike on both sides
        pairs = [tuple(pair) for pair in providers]
        start = time.perf_counter()
        # Older releases ignore enable_fallback, so the parent also checks which providers the session got.
        self.session = self.ort.InferenceSession(
            model, options, providers=pairs, enable_fallback=0, disabled_optimizers=disabled
        )
        load_ms = 1000 * (time.perf_counter() - start)
        self.session.disable_fallback()
        return {"load_ms": load_ms, "providers": self.session.get_providers()}

    def outputs(self) -> dict[str, Any]:
        return {"outputs": [[output.name, output.type, output.shape] for output in self.session.get_outputs()]}

    def feed(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        arrays = {entry["name"]: read_tensor(entry) for entry in inputs}
        raw_inputs = {entry["name"]: entry["dtype"] for entry in inputs if entry["dtype"] in RAW_TYPES}
        if raw_inputs or any(output.type in RAW_BY_ORT_NAME for output in self.session.get_outputs()):
            values = {name: self._ort_value(array, raw_inputs.get(name)) for name, array in arrays.items()}
            self.call = lambda: self.session.run_with_ort_values(None, values)
        else:
            self.call = lambda: self.session.run(None, arrays)
        return {}

    def run(self, folder: str, **_: Any) -> dict[str, Any]:
        entries = []
        for output, value in zip(self.session.get_outputs(), self.call()):
            for name, array in self._tensors(output.name, output.type, value):
                entries.append(write_tensor(name, array, folder, RAW_BY_ORT_NAME.get(output.type)))
        return {"outputs": entries}

    def end_profile(self) -> dict[str, Any]:
        return {"path": self.session.end_profiling()}

    def release(self) -> dict[str, Any]:
        """A kernel that wrote out of bounds often dies only when its memory is freed."""
        vars(self).pop("call", None)
        if vars(self).pop("session", None):
            gc.collect()
        return {}

    def _ort_value(self, array: Any, raw_type: str | None) -> Any:
        if array.dtype.hasobject:
            raise Unsupported("strings cannot be fed to a model that also has bfloat16 or float8 inputs or outputs")
        if raw_type is None:
            return self.ort.OrtValue.ortvalue_from_numpy(array)
        if not hasattr(self.ort.OrtValue, "ortvalue_from_numpy_with_onnx_type"):
            raise Unsupported(f"this release's Python interface takes no {raw_type} input")
        return self.ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, RAW_TYPES[raw_type][0])

    def _tensors(self, name: str, kind: str, value: Any) -> Iterator[tuple[str, Any]]:
        """An output as plain tensors. A container also gives its length, so that an empty one is still compared."""
        np = self.np
        if any(packed in kind for packed in ("int4)", "int2)", "float4", "e8m0")):
            raise Unsupported(f'the output "{name}" is a {kind}, which Python cannot read')
        if isinstance(value, self.ort.OrtValue):
            if not value.is_tensor():
                raise Unsupported(f'the output "{name}" cannot be read beside bfloat16 or float8 values')
            if kind in RAW_BY_ORT_NAME:
                bits = np.empty(value.shape(), f"u{RAW_TYPES[RAW_BY_ORT_NAME[kind]][1]}")
                if bits.size:
                    ctypes.memmove(bits.ctypes.data, value.data_ptr(), bits.nbytes)
                yield name, bits
                return
            value = value.numpy()
        if isinstance(value, np.ndarray):
            yield name, value
        elif isinstance(value, dict):
            keys = sorted(value)
            yield from self._tensors(f"{name}.keys", kind, np.array(keys))
            dtype = np.float32 if "tensor(float)" in kind else None
            yield from self._tensors(f"{name}.values", kind, np.array([value[key] for key in keys], dtype))
        elif value is None or isinstance(value, list):
            yield f"{name}[length]", np.array(-1 if value is None else len(value), np.int64)
            for position, item in enumerate(value or []):
                yield from self._tensors(f"{name}[{position}]", kind, item)
        else:
            raise Unsupported(f'the output "{name}" is a {kind}, which cannot be compared')
