"""A folder that shows a fault with nothing but numpy and onnxruntime, and a bug report to go with it."""

import contextlib
import json
import platform
import pprint
import re
import signal
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message

from bitwatch.probes.cases.stored import Stored, StoredTensors
from bitwatch.probes.errors import Failure, listing, markdown_text, one_line
from bitwatch.probes.files.onnx_graphs import subgraphs, with_subgraphs
from bitwatch.probes.numerics.formats import FORMATS, Array
from bitwatch.probes.ort.cause.model_graph import append_data, element_type
from bitwatch.probes.ort.cause.reduction import Place
from bitwatch.probes.ort.cause.runner import Outcome, Runner
from bitwatch.probes.ort.cause.trials import CONTAINERS, Piece
from bitwatch.probes.ort.cause.wording import SYMPTOMS, findings_in_words
from bitwatch.probes.ort.child.serve_session import LEVELS, RAW_TYPES
from bitwatch.probes.ort.records import OrtCause
from bitwatch.probes.ort.session import ONE_THREAD, SAVING, SCRIPT
from bitwatch.probes.ort.side import Side
from bitwatch.probes.runtimes.child import Child, ChildDied
from bitwatch.probes.runtimes.environments import Runtime

SCRIPT_NAME = "reproduce.py"
_NOTHING_CHECKED = 3
START_SECONDS = 5
CALLS_FOR_SURE = 5
MOST_INLINE_BYTES = 64 << 20
MOST_NODES_SHOWN = 60


def write_reproducer(
    folder: Path, place: Place, case: Mapping[str, Stored], runners: Sequence[Runner], versions: Sequence[str]
) -> None:
    """`case` is the whole model's inputs, from which the cut's were computed."""
    trial = place.trial
    folder.mkdir(parents=True, exist_ok=True)
    prefixes = ("" if trial.pieces[0] is trial.pieces[1] else "baseline-", "")
    for prefix, piece in dict(zip(prefixes, trial.pieces, strict=True)).items():
        model, feed = _for_numpy(piece, (trial.baseline, trial.candidate))
        save_standalone(piece, folder / f"{prefix}model.onnx", model)
        _save_arrays(folder / f"{prefix}inputs.npz", feed)
        for number, earlier in enumerate(piece.earlier):
            before = replace(piece, cut=replace(piece.cut, feed=dict(earlier)))
            _save_arrays(folder / f"{prefix}earlier-{number}.npz", _for_numpy(before, ())[1])
    _save_arrays(folder / "case.npz", {key: each for name in case for key, each in _arrays(name, case[name]).items()})
    if runners[0].setup.side.is_reference and not isinstance(trial.baseline, Failure):
        _save_arrays(folder / "expected.npz", _as_expected(trial.pieces[0], trial.baseline))
    sides: dict[str, dict[str, Any]] = {
        runner.setup.role: {
            "version": "reference" if runner.setup.side.is_reference else version,
            "model": f"{prefix}model.onnx",
            "inputs": f"{prefix}inputs.npz",
            "earlier": [f"{prefix}earlier-{number}.npz" for number in range(len(trial.pieces[1].earlier))],
            "calls": runner.calls * CALLS_FOR_SURE if runner.calls > 1 else 1,
            "saving": SAVING.get(runner.setup.side.saved or "", {}),
            "providers": runner.setup.side.providers,
            "level": LEVELS[runner.setup.side.opt],
            "settings": runner.setup.side.session_settings,
        }
        for runner, version, prefix in zip(runners, versions, prefixes, strict=True)
    }
    sides["baseline"]["raises"] = isinstance(trial.baseline, Failure)
    script = SCRIPT.with_name(SCRIPT_NAME).read_text(encoding="utf-8")
    script = script.replace("\nSEED = 0\n", f"\nSEED = {runners[0].setup.seed}\n")
    script = script.replace("\nTOLERANCE = 0.0\n", f"\nTOLERANCE = {_tolerance(place)!r}\n")
    script = script.replace("]] = {}\n", f"]] = {pprint.pformat(sides, width=100, sort_dicts=False)}\n", 1)
    (folder / SCRIPT_NAME).write_text(script, encoding="utf-8")


def run_reproducer(folder: Path, runner: Runner) -> tuple[bool | None, str]:
    """Whether the script passes in a fresh process of that side, and what it says. The baseline saves its outputs.

    None where it checked nothing.
    """
    role, runtime = runner.setup.role, runner.setup.runtime
    if runner.setup.side.is_reference:
        return True, "expected.npz holds the outputs of onnx's reference evaluator."
    assert isinstance(runtime, Runtime)
    command = [*runtime.command, str(folder / SCRIPT_NAME), role, *(["--save"] if role == "baseline" else [])]
    try:
        with Child(command, Path.cwd(), ONE_THREAD) as child:
            status, output = child.finish(START_SECONDS + min(runner.load_timeout, runner.run_timeout))
    except ChildDied as death:
        return False, f"It {death.what}."
    ending = f"\nIt was killed by {signal.Signals(-status).name}." if status < 0 else ""
    return None if status == _NOTHING_CHECKED else status == 0, output.replace(f"{folder}/", "").strip() + ending


def _tolerance(place: Place) -> float:
    """The default for the tensor that differs. It is 0 where the script's plainer rule would then miss the fault."""
    baseline, candidate, name = place.trial.baseline, place.trial.candidate, place.fault.tensor
    if isinstance(baseline, Failure):
        return 0.0
    defaults = {
        key: FORMATS[each.dtype].default_tolerance or 0.0
        for key, each in baseline.files.items()
        if each.dtype in FORMATS
    }
    if place.fault.symptom != "values" or isinstance(candidate, Failure) or not name or not defaults.get(name):
        return max(defaults.values(), default=0.0)
    left, right = baseline[name].astype(np.float64), candidate[name].astype(np.float64)
    rms = np.sqrt(np.mean(left[np.isfinite(left)] ** 2))
    return 0.0 if np.allclose(right, left, defaults[name], defaults[name] * rms, equal_nan=True) else defaults[name]


def _for_numpy(piece: Piece, outcomes: Sequence[Outcome]) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """With typed outputs, as onnx's checker wants, and with float32 at the edge for types that numpy lacks."""
    model, feed = copy_of(piece), dict[str, Array]()
    graph = model.graph
    for value in graph.input:
        stored = piece.cut.feed.get(value.name)
        if stored and stored.dtype in CONTAINERS:
            feed |= _items(value.name, stored)
        elif stored:
            array = stored.read()
            if stored.dtype in RAW_TYPES:
                inner, value.name = value.name, f"{value.name} (float32)"
                graph.node.insert(
                    0, onnx.helper.make_node("Cast", [value.name], [inner], to=element_type(stored.dtype))
                )
                value.type.tensor_type.elem_type, array = onnx.TensorProto.FLOAT, array.astype(np.float32)
            feed[value.name] = array.astype(str) if stored.dtype == "string" else array
    for value in graph.output:
        name = piece.cut.outputs[value.name]
        seen = [outcome.files[name] for outcome in outcomes if not isinstance(outcome, Failure) and name in outcome]
        if seen and not value.HasField("type") and len({stored.dtype for stored in seen}) == 1:
            shape = [None] * len(seen[0].shape) if len({len(stored.shape) for stored in seen}) == 1 else None
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element_type(seen[0].dtype), shape))
        if value.type.tensor_type.elem_type in {code for code, _ in RAW_TYPES.values()}:
            inner, value.name = value.name, f"{value.name} (float32)"
            graph.node.append(onnx.helper.make_node("Cast", [inner], [value.name], to=onnx.TensorProto.FLOAT))
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    if not all(value.HasField("type") for value in graph.output):  # neither side got as far as giving it
        with contextlib.suppress(onnx.shape_inference.InferenceError):
            for value, inferred in zip(
                graph.output, onnx.shape_inference.infer_shapes(model).graph.output, strict=True
            ):
                value.CopyFrom(inferred)
    return model, feed


def _arrays(name: str, stored: Stored) -> dict[str, Array]:
    """In types that numpy can save."""
    if stored.dtype in CONTAINERS:
        return _items(name, stored)
    array = stored.read()
    return {
        name: array.astype(
            str if stored.dtype == "string" else np.float32 if stored.dtype in RAW_TYPES else array.dtype
        )
    }


def _as_expected(piece: Piece, outputs: StoredTensors) -> dict[str, Array]:
    """Under the names that the script gives them."""
    shown, expected = {name: output for output, name in piece.cut.outputs.items()}, dict[str, Array]()
    for name, stored in outputs.files.items():
        if name.endswith(".keys") and (values := name.removesuffix("keys") + "values") in outputs:
            pairs = zip(outputs[name], outputs[values], strict=True)
            expected |= {f"output {name.removesuffix('.keys')}[{key}]": np.asarray(each) for key, each in pairs}
        elif not name.endswith("[length]") and name.removesuffix("values") + "keys" not in outputs:
            expected |= _arrays(
                f"output {shown.get(name, name)}{' (float32)' if stored.dtype in RAW_TYPES else ''}", stored
            )
    return expected


def _items(name: str, container: Stored) -> dict[str, Array]:
    entries = json.loads(container.file.read_text())
    names = (
        [f"{name}[{at}]" for at in range(len(entries))]
        if container.dtype == "sequence"
        else [f"{name}.keys", f"{name}.values"]
    )
    named = [entry | {"name": own} for entry, own in zip(entries, names, strict=True)]
    items = StoredTensors.listed(named, container.file.parent)
    return {own: array.astype(str) if array.dtype.hasobject else array for own, array in items.items()}


def _save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """np.savez would take an input named `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def save_standalone(piece: Piece, path: Path, model: onnx.ModelProto | None = None) -> None:
    """`model` is a changed copy of the piece's. Beyond MOST_INLINE_BYTES, its weights go into a file beside it."""
    model = model or copy_of(piece)
    _drop_unused_functions(model)
    _clear_notes(model)
    external = [tensor for tensor in _tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]
    inline, data_file = MOST_INLINE_BYTES, path.with_suffix(".data")
    for tensor in external:
        place = {entry.key: entry.value for entry in tensor.external_data}
        with (piece.path.parent / place["location"]).open("rb") as source:
            source.seek(int(place.get("offset", 0)))
            data = source.read(int(place.get("length", 0)) or -1)
        if len(data) <= inline:
            inline -= len(data)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = data
        else:
            with data_file.open("ab") as file:
                append_data(tensor, data, file, data_file.name)
    path.write_bytes(model.SerializeToString())


def copy_of(piece: Piece) -> onnx.ModelProto:
    return onnx.load_model(piece.path, load_external_data=False)


def _clear_notes(message: Message) -> None:
    """Exporters keep stack traces there, with the paths of the user's source."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type is None:
            continue
        elif not isinstance(value := getattr(message, field.name), Message):
            for item in value:
                _clear_notes(item)
        elif message.HasField(field.name):
            _clear_notes(value)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for body in (model.graph.node, *(function.node for function in model.functions)):
        for node in with_subgraphs(body):
            yield from (tensor for attribute in node.attribute for tensor in (attribute.t, *attribute.tensors))
            yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)


def _drop_unused_functions(model: onnx.ModelProto) -> None:
    used: set[tuple[str, str]] = set()
    bodies = [model.graph.node]
    while bodies:
        called = {(node.domain, node.op_type) for node in with_subgraphs(bodies.pop())} - used
        used |= called
        bodies += [function.node for function in model.functions if (function.domain, function.name) in called]
    for function in [function for function in model.functions if (function.domain, function.name) not in used]:
        model.functions.remove(function)


def write_bug_report(
    folder: Path, cause: OrtCause, sides: Sequence[Side], versions: Sequence[str], outputs: Sequence[str]
) -> None:
    """`outputs` is what the script printed on each side. Nothing here names a path of the user's."""
    blamed = int(cause.looks_wrong != "baseline")
    side, version = sides[blamed], versions[blamed]
    subject = listing(dict.fromkeys(cause.optimizers or cause.ops), 4) if cause.optimizers or cause.ops else "A model"
    public = cause.model_copy(update={"workaround": None, "reproducer": None})
    lines = [
        f"# {markdown_text(subject)}: {SYMPTOMS[cause.symptom or 'values']} in ONNX Runtime {markdown_text(version)}",
        "",
        "> **Before you file this:** the model files hold the weights of these nodes, and the .npz files hold your",
        "> inputs and values computed from them. Attach them only if you may share them, and delete this note.",
        "",
        "### Describe the issue",
        "",
        f"- **Baseline**: {_described(sides[0], versions[0])}",
        f"- **Candidate**: {_described(sides[1], versions[1])}",
        "",
        *(f"{markdown_text(sentence)}\n" for sentence in findings_in_words(public)),
        *_fenced(_graph_text(folder / "model.onnx")),
        "### To reproduce",
        "",
    ]
    for role, each, release, output in zip(
        ("baseline", "candidate"), sides, versions, [*outputs, "", ""], strict=False
    ):
        if each.is_reference:
            lines += [f"{output}\n"]
            continue
        numpy = '"numpy<2"' if re.match(r"1\.1[5-8]\.", release) else "numpy"
        install = f"pip install {numpy} {each.execution_provider.package}=={release}"
        first = f"# with our own build of {release}" if each.python else install
        lines += _fenced(f"$ {first}\n$ python reproduce.py {role}\n{output}")
    facts = {
        "Platform": platform.system(),
        "OS Version": platform.release(),
        "ONNX Runtime Installation": "Built from Source" if side.python else "Released Package",
        "ONNX Runtime Version or Commit ID": version,
        "ONNX Runtime API": "Python",
        "Architecture": platform.machine(),
        "Execution Provider": side.execution_provider.name,
    }
    lines += [f"### {heading}\n\n{markdown_text(text)}\n" for heading, text in facts.items()]
    (folder / "report.md").write_text("\n".join(lines), encoding="utf-8")


def _described(side: Side, version: str) -> str:
    if side.is_reference:
        return "onnx's reference evaluator"
    saved = {"saved": side.saved} if side.saved else {}
    settings = "".join(f", {key} = {value}" for key, value in (side.provider_options | side.session | saved).items())
    return markdown_text(f"{version} on {side.execution_provider.name}, optimisation {side.opt}{settings}")


def _graph_text(path: Path) -> str:
    graph = onnx.load_model(path, load_external_data=False).graph
    lines = [f"input {onnx.helper.printable_value_info(value)}" for value in graph.input]
    lines += [f"weight {onnx.helper.printable_tensor_proto(tensor)}" for tensor in graph.initializer]
    lines += [str(onnx.helper.printable_node(node)) for node in graph.node]
    hidden = [f"and {len(lines) - MOST_NODES_SHOWN} more lines"] if len(lines) > MOST_NODES_SHOWN else []
    return "\n".join([*(one_line(line, 300) for line in lines[:MOST_NODES_SHOWN]), *hidden])


def _fenced(text: str) -> list[str]:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [fence, text, fence, ""]
