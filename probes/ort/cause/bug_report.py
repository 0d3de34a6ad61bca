"""The reproducer's report, under the headings of ONNX Runtime's own bug template."""

import platform
import re
from collections.abc import Sequence
from pathlib import Path

import onnx

from bitwatch.probes.errors import listing, markdown_text, one_line
from bitwatch.probes.ort.cause.wording import SYMPTOMS, findings_in_words
from bitwatch.probes.ort.records import OrtCause
from bitwatch.probes.ort.side import Side

MOST_NODES_SHOWN = 60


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
        "> **Before you file this:** the model files hold the weights of these nodes, and the .npz files hold values",
        "> computed from your inputs. Attach them only if you may share them, and delete this note.",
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
    settings = "".join(f", {key} = {value}" for key, value in (side.provider_options | side.session).items())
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
