"""Holds one conv2d on ttnn's device, for `runtimes/child_loop.py`. Tensors cross as .npy files."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import re
import runpy
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable

import numpy as np

REPLAYS = 3


class Unsupported(Exception):
    pass


def _load(path: Path) -> Any:
    return SimpleNamespace(**runpy.run_path(str(path)))


def _refusing(request: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """ttnn raises the same errors for a layout that does not fit and for a fault, so the parent reads the reason."""

    @functools.wraps(request)
    def answer(server: Server, **arguments: Any) -> dict[str, Any]:
        try:
            return request(server, **arguments)
        except OSError:
            raise
        except Exception as error:
            place = re.match(r"TT_FATAL @ (\S+)", str(error))
            return {"refused": server.helpers.reason_of(error), "check": place[1] if place else ""}

    return answer


class Server:
    shards: Any

    def hello(self) -> dict[str, Any]:
        import ttnn

        here, self.ttnn = Path(__file__), ttnn
        self.helpers, self.graphs = (
            _load(here.parents[2] / "runtimes/tenstorrent/child/device.py"),
            _load(here.with_name("graph.py")),
        )
        # The first lasts as long as the device, the second as one candidate.
        self.held, self.trial = contextlib.ExitStack(), contextlib.ExitStack()
        self.held.push(self.trial)
        return {"version": self.helpers.version()}

    @_refusing
    def open(self, **settings: int) -> dict[str, Any]:
        self.device = self.helpers.open_device(**settings)
        atexit.register(self._close)
        return {**self.helpers.describe(self.device), "keeps_data": self.helpers.keeps_data(self.device)}

    def _close(self) -> None:
        try:
            self.held.close()
        finally:
            self.ttnn.close_device(self.device)

    @_refusing
    def load(
        self, files: dict[str, str], dtype: str, weights_dtype: str, output_shape: list[int], arguments: dict[str, Any]
    ) -> dict[str, Any]:
        ttnn, self.output_shape = self.ttnn, output_shape
        self.arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()}
        values = np.load(files["input"]).reshape(1, 1, -1, arguments["in_channels"])
        self.input, self.blank = (self._upload(each, dtype) for each in (values, np.zeros_like(values)))
        # conv2d itself converts them to a block type.
        kind = ttnn.float32 if weights_dtype == "float32" else ttnn.bfloat16
        bias = ttnn.Tensor(np.load(files["bias"]).reshape(1, 1, 1, -1), kind) if "bias" in files else None
        self.host_weights = ttnn.Tensor(np.load(files["weight"]), kind), bias
        return {}

    def _upload(self, values: Any, dtype: str) -> Any:
        """In tiles, as the layer before would leave it."""
        ttnn = self.ttnn
        host = ttnn.Tensor(values, ttnn.float32 if dtype == "float32" else ttnn.bfloat16)
        host = ttnn.to_layout(host, ttnn.TILE_LAYOUT)
        if dtype == "bfloat8_b":
            host = ttnn.to_dtype(host, ttnn.bfloat8_b)
        return self._keep(self.held, ttnn.to_device(host, self.device, memory_config=ttnn.DRAM_MEMORY_CONFIG))

    def _keep(self, stack: contextlib.ExitStack, tensor: Any) -> Any:
        if tensor is not None:
            stack.callback(self.ttnn.deallocate, tensor)
        return tensor

    def _conv(self, source: Any, weights: tuple[Any, Any], memory_config: Any = None) -> Any:
        return self.ttnn.conv2d(
            input_tensor=source,
            weight_tensor=weights[0],
            bias_tensor=weights[1],
            device=self.device,
            memory_config=memory_config,
            return_weights_and_bias=True,
            **self.arguments,
            **self.configs,
        )

    @_refusing
    def compute(self, config: str, chained: bool, file: str | None) -> dict[str, Any]:
        """Starts a trial. A chained one takes its input in the shards that the trial before gave its output."""
        ttnn, scope = self.ttnn, {"ttnn": self.ttnn, "device": self.device}
        exec(config, scope)
        self.configs = {name: scope[name] for name in ("conv_config", "compute_config", "slice_config")}
        self.chained, self.source = chained, self.input
        if chained:
            self.source = self._keep(self.trial, ttnn.to_memory_config(self.input, self.shards))
        with contextlib.ExitStack() as stack:
            output, weights = self._conv(self.source, self.host_weights)
            self._keep(stack, output)
            self.weights = tuple(self._keep(self.trial, each) for each in weights)
            self.shards, placement = output.memory_config(), self.helpers.placement(output)
            if file:
                if placement["memory"] != "DRAM":
                    output = self._keep(stack, ttnn.to_memory_config(output, ttnn.DRAM_MEMORY_CONFIG))
                values = self.helpers.to_numpy(output)
                rows = values.reshape(-1, values.shape[-1])[:, : self.output_shape[3]]
                np.save(file, rows.reshape(self.output_shape))
        return {"placement": placement}

    def _call(self) -> None:
        destination = None if self.chained else self.ttnn.DRAM_MEMORY_CONFIG
        self.ttnn.deallocate(self._conv(self.source, self.weights, destination)[0])

    @_refusing
    def trace(self, calls: int) -> dict[str, Any]:
        ttnn, device, times = self.ttnn, self.device, []
        self._call()  # a trace can hold only programs that are already built
        ttnn.synchronize_device(device)
        trace = ttnn.begin_trace_capture(device, cq_id=0)
        try:
            try:
                for _ in range(calls):
                    self._call()
            finally:
                ttnn.end_trace_capture(device, trace, cq_id=0)  # or the device stays capturing
            for _ in range(REPLAYS):
                start = time.perf_counter()
                ttnn.execute_trace(device, trace, cq_id=0, blocking=True)
                times.append(1000 * (time.perf_counter() - start) / calls)
        finally:
            ttnn.release_trace(device, trace)
        return {"ms": times}

    @_refusing
    def scrub(self) -> dict[str, Any]:
        """Overwrites the right answer, or a later candidate that skips part of its output could find it there."""
        ttnn = self.ttnn
        with contextlib.ExitStack() as stack:
            blank = self.blank
            if self.chained:
                shards = self.source.memory_config()
                ttnn.deallocate(self.source)  # there may be no room for two
                blank = self._keep(stack, ttnn.to_memory_config(blank, shards))
            self._keep(stack, self._conv(blank, self.weights, ttnn.DRAM_MEMORY_CONFIG)[0])
            ttnn.synchronize_device(self.device)
        return {}

    @_refusing
    def memory_use(self) -> dict[str, Any]:
        graph = self.ttnn.graph
        self.device.clear_program_cache()  # a cached program's small buffers would not be counted
        graph.begin_graph_capture(graph.RunMode.NO_DISPATCH)
        try:
            getattr(graph, "disable_python_io_recording", lambda: None)()  # which imports torch
            self._call()
        finally:
            captured = graph.end_graph_capture()
            self.device.clear_program_cache()
        return {
            "peak": graph.extract_resource_usage_per_core(captured).peak_total,
            "convs": self.graphs.convs_in(captured),
        }

    @_refusing
    def release(self) -> dict[str, Any]:
        """Ends a trial."""
        self.trial.close()
        self.device.clear_program_cache()
        gc.collect()  # an error's traceback may still hold a tensor
        return {}
