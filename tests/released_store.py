"""Homes as releases wrote them. Run this file with a release's Python to add its home to tests/data/stores.

It uses only the public API, so that it runs on a release as it does here.
"""

import contextlib
import getpass
import json
import os
import platform
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import numpy as np
import platformdirs

import bitwatch
from bitwatch import accept_alerts, mute_alerts, run_suite

from grid_support import SHAPE, pretend_card
from support import BAD, CASES, GOOD, PTE, RECENT, ROOT, probe_table, save_model, table, write_suite

STORES = ROOT / "tests" / "data" / "stores"
HERE, DUMP = "@HERE@", "mlflow.sql"
QUIET_NIGHTS = 6

# Timings and outputs are set only against those of the same hardware, so every machine says that it is this one.
MACHINE = {"machine": "unnamed", "os": "Linux", "cpu": "a processor", "cores": "2", "gpu": "none", "driver": "none"}

# What follows computes without rounding, or with one rounding, so that its bits are the same on any processor.
EVERY_KIND_OF_INPUT = """g (float[batch, 3] x, float16[2, 2] half, int64[batch, sequence] input_ids,
        int64[batch, sequence] attention_mask, bool[3] flags, uint8[4] pixels)
    => (float[batch, 3] y, float16[2, 2] same, int64[batch, sequence] kept, bool[3] others, float[4] levels) {
    y = Neg(x)
    same = Identity(half)
    kept = Mul(input_ids, attention_mask)
    others = Not(flags)
    levels = Cast <to = 1> (pixels)
}"""
FUNCTIONS = """
def old(x):
    yield "doubled", x * 2
    yield "shifted", x * 2 + 1

def new(x):
    yield "doubled", x + x
    yield "shifted", 1 + (x + x)

def wrong(x):
    yield "doubled", x + x
    yield "shifted", x + x + 1.5
"""


def on_the_same_machine():
    return mock.patch("bitwatch.probes.family.machine_facts", MACHINE.copy)


def copy_capture(name, is_bad):
    shutil.copytree(ROOT / "tests" / "data" / "captures" / "collatz", name, dirs_exist_ok=True)
    if is_bad:
        [after] = Path(name).glob("dump/*-arg008-*")
        data = bytearray(after.read_bytes())
        data[0] ^= 2
        after.write_bytes(data)


def probes_that_break(is_bad):
    """One of each family, with its files in the working folder, as it is before or after the bad night."""
    for name, source in {
        "model.onnx": CASES / "pad_maxpool" / "model.onnx",
        "inputs.npz": CASES / "pad_maxpool" / "inputs.npz",
        "export.pte": PTE / "xnn" / ("erf.pte" if is_bad else "base.pte"),
    }.items():
        shutil.copy(source, name)
    copy_capture("collatz", is_bad)
    for folder in ("old", "new"):
        Path(folder).mkdir(exist_ok=True)
        np.save(f"{folder}/stem.npy", np.arange(8.0))
        np.save(f"{folder}/head.npy", np.arange(8.0) + (is_bad and folder == "new"))
        np.savez(f"{folder}.npz", weight=np.arange(8.0))
    return [
        probe_table("model", [f"{BAD if is_bad else GOOD},name=next"], model="model.onnx", inputs="inputs.npz"),
        table("export", "pte", baseline="accepted", candidate="export.pte"),
        table("checkpoint", "weights", baseline="old.npz", candidate="new.npz"),
        table("kernel", "replay", captures=["collatz"]),
        table("conv", "grid", shape=[1, 14, 14, 256], candidates=["R4x4", "R13x1"], plan="p150"),
        table("network", "stages", baseline="old", candidate="new"),
    ]


def probes_that_hold_still(timing=False):
    """Each makes its own inputs or has a fault that is known, so a changed generator, hash or mark shows as news."""
    save_model(EVERY_KIND_OF_INPUT, "kinds.onnx")
    Path("net.py").write_text(FUNCTIONS)
    shutil.copy(PTE / "port" / "sub_ab.pte", "subtracts.pte")
    shutil.copy(PTE / "vk" / "base.pte", "vulkan.pte")
    shutil.copy(PTE / "vk" / "weight_1ulp.pte", "nudged.pte")
    shutil.copytree(ROOT / "tests" / "data" / "weights", "weights", dirs_exist_ok=True)
    copy_capture("sound", is_bad=False)
    pretend_card(T4x2="too big", R2x3="skips a row")
    original, converted, swapped = (f"weights/{name}.safetensors" for name in ("original", "converted", "swapped"))
    return [
        probe_table("generated", [RECENT], model="kinds.onnx", inputs=None, seed=3, timing=timing),
        table(
            "run", "pte", baseline="subtracts.pte", candidate="subtracts.pte", run=True, runtime="1.5.1", timing=False
        ),
        table("nudged", "pte", baseline="vulkan.pte", candidate="nudged.pte"),
        table("converted", "weights", baseline=original, candidate=converted),
        table("swapped", "weights", baseline=original, candidate=swapped),
        table("sound", "replay", captures=["sound"]),
        table("card", "grid", shape=SHAPE, candidates=["T3x2", "T4x2", "R2x3"], ttnn="python=./card"),
        table("functions", "stages", baseline="net.py:old", candidate="net.py:new", shape=[2, 5]),
    ]


def whole_suite(is_bad, timing=False, **settings):
    return write_suite(*probes_that_break(is_bad), *probes_that_hold_still(timing), **settings)


def unpack(archive):
    """Into ./home. MLflow records artifacts by their absolute paths."""
    with tarfile.open(archive) as packed:
        packed.extractall(filter="data")
    _replace(Path("home"), {HERE: str(Path.cwd())})
    with contextlib.closing(sqlite3.connect("home/mlflow.db")) as database:
        database.executescript(f"pragma synchronous = off; {Path('home', DUMP).read_text()}")
    return json.loads(Path("home/expected.json").read_text())


def _replace(folder, words):
    for file in (each for each in folder.rglob("*") if each.suffix in (".json", ".sql", ".html", ".md")):
        text = file.read_text()
        for old, new in words.items():
            text = text.replace(old, new)
        file.write_text(text)


def _run_nights():
    """Gives what the test expects to find."""
    nights = [run_suite(whole_suite(False), only=["card"], night=f"quiet {n}") for n in range(QUIET_NIGHTS)]
    nights.append(run_suite(whole_suite(False, timing=True), night="good"))
    nights.append(run_suite(whole_suite(True, explain="bisect = false"), night="bad"))
    ids = {alert.probe: alert.id for night in nights for alert in night.alerts}
    accept_alerts([ids[probe] for probe in ("export", "kernel", "nudged", "swapped")], "It is meant.", "a user")
    mute_alerts(ids["network"], datetime(2999, 1, 1, tzinfo=UTC), "It is known.", "a user")
    return {"runs": {each.run_id: each.status for night in nights for each in night.results}, "alerts": ids}


def _leave_in_the_outbox():
    """By a night on which the store cannot be opened."""
    program = """from released_store import on_the_same_machine, run_suite
with on_the_same_machine(): print(run_suite("suite.toml", only=["sound"], night="outage").results[0].id)"""
    Path("home/mlflow.db").write_text("This is no database. " * 100)
    variables = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    return subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).strip()


def _write():
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ["BITWATCH_HOME"] = str(home := Path("home").absolute())
    with on_the_same_machine():
        expected = _run_nights()
    with contextlib.closing(sqlite3.connect(home / "mlflow.db")) as database:
        (home / DUMP).write_text("\n".join(database.iterdump()))
    expected["waiting"] = _leave_in_the_outbox()
    (home / "expected.json").write_text(json.dumps(expected))
    for file in (home / "mlflow.db", *home.rglob("*.lock")):
        file.unlink()
    own = {str(Path.cwd()): HERE, str(platformdirs.user_cache_path("bitwatch")): "cache", str(ROOT): "checkout"}
    own |= {str(Path(bitwatch.__file__).parent.parent): "release", tempfile.gettempdir(): "tmp"}
    own |= {platform.release(): "unnamed"}  # a bug report names it
    own |= {
        quote % name: quote % "unnamed" for name in (platform.node(), getpass.getuser()) for quote in ("'%s'", '"%s"')
    }
    _replace(home, own)

    def ownerless(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(STORES / f"release-{version('bitwatch')}.tar.xz", "x:xz") as packed:
        packed.add("home", filter=ownerless)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        _write()
