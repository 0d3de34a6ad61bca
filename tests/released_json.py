"""The JSON fields of each command as the release gave them. Run this file with a release's Python to record them.

A field is a path and a JSON type. Later releases may add fields, and must keep each of these.
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from bitwatch.probes.family import family_named
from bitwatch.probes.runtimes.server import free_port, serving

from grid_support import SHAPE, pretend_card
from released_store import probes_that_break, probes_that_hold_still
from support import BAD, COMMAND, GOOD, RECENT, ROOT, probe_table, write_program, write_suite

RECORD = ROOT / "tests" / "released" / "json_fields.json"
TYPES = {dict: "object", list: "array", str: "string", int: "integer", float: "float", bool: "boolean"}
# Whether a timing has these to say depends on the machine's load.
BY_CHANCE = ("results[].details.slower_ops", "results[].findings[]", "results[].cause.", "results[].too_slow")
TIMED = ("ort timed", "pte run timed", "demo")

PAD = f"ort data/ort/pad_maxpool/model.onnx --inputs data/ort/pad_maxpool/inputs.npz --baseline {GOOD}"
GRID = f"grid --shape {SHAPE} --ttnn python=./card"
ALONE = {
    "ort timed": f"ort kinds.onnx --baseline {GOOD} --candidate {RECENT} --max-slowdown 50",
    "ort mismatch": f"{PAD} --candidate {BAD} --no-timing --explain",
    "ort crash": f"{PAD} --candidate python=./dies --no-timing",
    "ort unverified": f"{PAD} --candidate {GOOD},provider=NoSuchExecutionProvider --no-timing",
    "ort parts": f"ort data/ort-manifest --baseline {RECENT} --candidate {RECENT},opt=off --no-timing",
    "ort error": f"ort absent.onnx --baseline {GOOD} --candidate {GOOD}",
    "pte io": "pte io data/pte/port/dyn.pte",
    "pte ops": "pte ops data/pte/vk/base.pte",
    "pte consts": "pte consts data/pte/port/ptd.pte --data data/pte/port/ptd.d",
    "pte identical": "pte diff data/pte/xnn/base.pte data/pte/xnn/again.pte",
    "pte ops changed": "pte diff data/pte/xnn/base.pte data/pte/xnn/erf.pte",
    "pte constant changed": "pte diff vulkan.pte nudged.pte",
    "pte run timed": "pte diff data/pte/port/leaky01.pte data/pte/port/leaky02.pte --run --runtime 1.5.1",
    "weights identical": "weights weights/original.safetensors weights/converted.safetensors",
    "weights swapped": "weights weights/original.safetensors weights/swapped.safetensors",
    "weights changed": "weights before.npz after.npz",
    "replay identical": "replay sound --blocks 1,0 --watch 47:%r16,%r18 --watch-thread 5",
    "replay mismatch": "replay collatz",
    "replay close": "replay data/captures/triton_softmax_sm89",
    "replay inexact": "replay data/captures/triton_softmax_sm89 --exact",
    "replay unverified": "replay sound --max-steps 5",
    "grid identical": f"{GRID} --candidates T3x2,h2",
    "grid faults": f"{GRID} --candidates T4x2,R2x3,T3x3",
    "grid planned": "grid --shape 1,14,14,256 --candidates R4x4,R13x1 --plan p150",
    "stages identical": "stages net.py:old net.py:new --shape 2,5",
    "stages mismatch": "stages net.py:old net.py:wrong --shape 2,5 --isolated",
    "stages crash": "stages net.py:old raises.py:new --shape 2,5",
    "stages dumps": "stages old new --track",
    "diff identical": "diff old.npz new.npz",
    "diff mismatch": "diff before.npz after.npz",
}
IN_TURN = {
    "run good": "run good.toml --night one",
    "run bad": "run bad.toml --night two",
    "alerts list": "alerts list",
    "alerts mute": "alerts mute ALERT --until 3d --reason known",
    "run muted": "run bad.toml --night three",
    "alerts accept": "alerts accept ALERT --reason meant",
    "alerts list all": "alerts list --all",
    "compare": "compare one two",
    "report": "report",
    "doctor": "doctor good.toml",
}
# These need servers, so the tests of the demo and of the fleet check them.
ELSEWHERE = {"demo": "demo", "deploy": "deploy good.toml --now"}


def lay_out():
    Path("data").symlink_to(ROOT / "tests" / "data")
    probes_that_break(is_bad=True)
    probes_that_hold_still()
    pretend_card(T4x2="too big", R2x3="skips a row", T3x3="dies")
    write_program("dies", "kill -SEGV $$")
    Path("raises.py").write_text("def new(x):\n    yield 'doubled', x + x\n    raise ValueError('no')\n")
    values = np.random.default_rng(0).standard_normal((5, 4, 6), "f4")
    np.savez("before.npz", kept=values[0], changed=values[1], lost=values[2], cast=values[3])
    np.savez("after.npz", kept=values[0], changed=values[1] + 1, added=values[4, :2], cast=values[3].astype("f2"))
    for name, release in (("good", GOOD), ("bad", BAD)):
        probe = probe_table(candidates=[f"{release},name=next"], model="model.onnx", inputs="inputs.npz")
        write_suite(probe, path=f"{name}.toml")


def documents(lines, run):
    """Each command's name and JSON, in turn. `run` takes the arguments, and gives the finished process."""
    alert = None
    for name, line in lines.items():
        document = json.loads(run(*(alert if word == "ALERT" else word for word in shlex.split(line)), "--json").stdout)
        if name == "run bad":
            alert = document["alerts"][0]["id"]
        yield name, document


def fields(value, path=""):
    found = {f"{path}: {TYPES.get(type(value), 'null')}"}
    if isinstance(value, dict):
        found.update(*(fields(each, f"{path}.{key}".removeprefix(".")) for key, each in value.items()))
    elif isinstance(value, list):
        found.update(*(fields(each, f"{path}[]") for each in value))
    return found


def verdicts(document):
    return [f"{each['probe']} / {each['cell']}: {each['status']}" for each in document.get("results", [])]


def assert_as_released(name, document):
    record = json.loads(RECORD.read_text())
    released = {field for field, names in record["fields"].items() if name in names.split(", ")}
    assert released
    assert sorted(released - fields(document)) == []
    assert verdicts(document) == record["verdicts"][name]
    for result in document.get("results", []):
        assert_types_lose_nothing(result)


def assert_types_lose_nothing(result):
    """What a family's types read of a result's JSON, they write back: no field is dropped, added or converted."""
    if result["family"] == "diff":  # it is a command, and no family of probes
        return
    family = family_named(result["family"])
    for kind, given in ((family.details_type, result["details"]), (family.cause_type, result["cause"])):
        written = kind.read(given).model_dump(mode="json")
        assert (written, fields(written)) == (given, fields(given))


def _record():
    def run(*arguments):
        return subprocess.run([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True)

    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ.update(BITWATCH_HOME=str(Path("home").absolute()), HF_HUB_OFFLINE="1", HF_HUB_CACHE="empty")
    lay_out()
    found = dict(documents(ALONE | IN_TURN | {"demo": ELSEWHERE["demo"]}, run))
    port = free_port()
    os.environ.update(PREFECT_API_URL=f"http://127.0.0.1:{port}/api", PREFECT_HOME=str(Path("home/prefect").absolute()))
    os.environ.update(MLFLOW_TRACKING_URI="sqlite:///home/mlflow.db")
    command = [sys.executable, "-m", "prefect", "server", "start", f"--port={port}", "--no-ui"]
    with serving("Prefect", command, Path.cwd(), {}, port, "/api/health"):
        found.update(documents({"deploy": ELSEWHERE["deploy"]}, run))
    return found


def _write(found):
    names_by_field = {}
    for name, document in found.items():
        for field in fields(document):
            if name not in TIMED or not any(part in field for part in BY_CHANCE):
                names_by_field.setdefault(field, []).append(name)
    record = {
        "verdicts": {name: verdicts(document) for name, document in found.items()},
        "fields": {field: ", ".join(names) for field, names in sorted(names_by_field.items())},
    }
    RECORD.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        _write(_record())
