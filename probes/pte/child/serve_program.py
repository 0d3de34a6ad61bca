"""Holds one method of an ExecuTorch program or of an eager model, for `runtimes/child_loop.py`.

An input's entry also has the order in which its dimensions are to lie in memory.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import time
from pathlib import Path
from typing import Any, Sequence

from bitwatch.probes.runtimes.child_loop import BaseServer, Unsupported, load_script

# The public module imports the whole exporter, which takes seconds, only to pass on one of the first two.
BINDINGS = ("_C", "_portable_lib", "portable_lib")
# The wheel has these kernels, but registers them only when they are imported.
KERNEL_LIBRARIES = {
    "quantized_decomposed": "executorch.kernels.quantized",
    "llama": "executorch.extension.llm.custom_ops.custom_ops",
}
PROFILE_SECONDS = 0.5
MOST_PROFILED_CALLS = 30


class Server(BaseServer):
    float_type: Any = None
    """That of an eager model's weights, which may be wider than its export's."""

    def hello(self, executorch: bool) -> dict[str, Any]:
        import torch

        self.torch, self.eager = torch, load_script(Path(__file__).parents[2] / "runtimes" / "child_torch.py")
        torch.set_grad_enabled(False)
        reply = {"torch": torch.__version__, "version": torch.__version__, "location": str(Path(torch.__file__).parent)}
        if executorch:
            from executorch import version

            names = (f"executorch.extension.pybindings.{name}" for name in BINDINGS)
            self.bindings = importlib.import_module(next(name for name in names if importlib.util.find_spec(name)))
            reply.update(version=version.__version__, location=str(Path(version.__file__).parent))
        gc.freeze()
        return reply

    def load_program(
        self, path: str, data: str | None, method: str, backends: list[str], kernels: list[str]
    ) -> dict[str, Any]:
        lacking = set(backends) - set(self.bindings._get_registered_backend_names())
        if lacking:
            raise Unsupported(f"this build of ExecuTorch has no {' or '.join(sorted(lacking))}")
        for namespace, library in KERNEL_LIBRARIES.items():
            if any(kernel.startswith(f"{namespace}::") for kernel in kernels):
                with contextlib.suppress(Exception):  # what is then still missing is named below
                    importlib.import_module(library)
        lacking = set(kernels) - set(self.bindings._get_operator_names())
        if lacking:
            raise Unsupported(f"this build of ExecuTorch has no kernel for {', '.join(sorted(lacking)[:8])}")
        self.path, self.data, self.method = path, data, method
        start = time.perf_counter()
        self.program, self.function = self._open(False, 0)
        return {"load_ms": 1000 * (time.perf_counter() - start)}

    def _open(self, profiled: bool, debug_bytes: int) -> tuple[Any, Any]:
        options = {"enable_etdump": profiled, "debug_buffer_size": debug_bytes}
        if self.data and "data_path" not in self.bindings._load_program.__doc__:  # before release 1.5
            module = self.bindings._load_for_executorch(self.path, data_path=self.data, **options)
            return module, lambda inputs: module.run_method(self.method, inputs)
        checked = self.bindings.Verification.InternalConsistency
        data = {"data_path": self.data} if self.data else {}
        program = self.bindings._load_program(self.path, program_verification=checked, **options, **data)
        return program, program.load_method(self.method)

    def load_eager(
        self, path: str, function: str | None, folders: list[str], method: str, seed: int, examples: str
    ) -> dict[str, Any]:
        torch, start, given = self.torch, time.perf_counter(), None
        torch.manual_seed(seed)
        tree, nesting = torch.utils._pytree, None
        if function is None:
            exported = torch.export.load(path)
            model, nesting = exported.module(), exported.call_spec.in_spec
        elif self.eager.needs_no_arguments(model := self.eager.imported(path, function, folders)):
            model = model()
            if isinstance(model, (tuple, list)) and len(model) == 2:
                model, given = model
                positional = tuple(given) if isinstance(given, (tuple, list)) else (given,)
                given, nesting = tree.tree_flatten(((), given) if isinstance(given, dict) else (positional, {}))
        if not callable(model):
            raise Unsupported(f"{function} gave a {type(model).__name__}. Return a module, or (module, inputs)")
        own = model if method == "forward" else getattr(model, method, None)
        self.float_type = None if given else self.eager.float_type_of(model)

        def call(inputs: list[Any]) -> Any:
            fits = nesting is not None and nesting.num_leaves == len(inputs)
            positional, named = tree.tree_unflatten(inputs, nesting) if fits else (inputs, {})
            return (model if own is None else own)(*positional, **named)

        self.function = call
        return {
            "load_ms": 1000 * (time.perf_counter() - start),
            "has_method": own is not None,
            "training": bool(function) and any(each.training for each in getattr(model, "modules", list)()),
            "examples": given and [self.eager.write(f"example {n}", each, examples) for n, each in enumerate(given)],
        }

    def feed(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self.entries = inputs
        self.inputs = self._inputs()
        return {}

    def call(self) -> Any:
        return self.function(self.inputs)

    def run(self, folder: str, changed_inputs: Sequence[int] = (), **_: Any) -> dict[str, Any]:
        """A program returns the inputs that it changes before its outputs, so an eager model is made to as well."""
        outputs = self.torch.utils._pytree.tree_leaves(self.call())
        outputs[:0] = [self.inputs[number] for number in changed_inputs]
        return {
            "outputs": [self.eager.write(str(at), each, folder) for at, each in enumerate(outputs) if each is not None]
        }

    def profile(self, path: str, most_calls: int = MOST_PROFILED_CALLS, debug_bytes: int = 0) -> dict[str, Any]:
        """On a second copy of the program, so that the first is never slowed by the profiler."""
        (program, function), end = self._open(True, debug_bytes), time.monotonic() + PROFILE_SECONDS
        for done in range(most_calls):
            if done < 2 or time.monotonic() < end:
                function(self._inputs())
        program.write_etdump_result_to_file(path, f"{path}.tensors")
        if not Path(path).exists():
            raise Unsupported("this build of ExecuTorch has no event tracer, which the wheels have from release 1.5")
        return {}

    def intermediates(self, etrecord: str, folder: str, debug_bytes: int) -> dict[str, Any]:
        """Each op's or partition's output, from the exported graph in PyTorch and from the program, in order."""
        from executorch.devtools import Inspector, parse_etrecord

        dump = str(Path(folder, "etdump"))
        self.profile(dump, 1, debug_bytes)
        record = parse_etrecord(etrecord)
        record.update_representative_inputs(tuple(self._inputs()))
        table = Inspector(dump, etrecord=record, debug_buffer_path=f"{dump}.tensors").calculate_numeric_gap("L1")
        steps = []
        for number, row in enumerate(table.to_dict("records")):
            sides = [row[f"{side}_intermediate_output"] for side in ("aot", "runtime")]
            lasts = [self.torch.utils._pytree.tree_leaves(side)[-1] for side in sides]
            tensors = [self.eager.write(f"{number} {side}", last, folder) for side, last in enumerate(lasts)]
            steps.append({"nodes": list(row["aot_ops"]), "calls": list(row["runtime_ops"]), "tensors": tensors})
        return {"steps": steps}

    def release(self) -> dict[str, Any]:
        """A kernel that wrote out of bounds often dies only when its memory is freed."""
        self.program = self.function = None
        gc.collect()
        return {}

    def _inputs(self) -> list[Any]:
        return [entry["literal"] if "literal" in entry else self._read(entry) for entry in self.entries]

    def _read(self, entry: dict[str, Any]) -> Any:
        tensor, order = self.eager.read(entry, self.float_type), entry["order"]
        back = [order.index(axis) for axis in range(len(order))]
        return tensor.permute(order).clone(memory_format=self.torch.contiguous_format).permute(back)
