"""Stores as releases wrote them. Run this file once for each new format, to add one to tests/data/stores."""

import contextlib
import getpass
import json
import os
import platform
import shutil
import sqlite3
import tarfile
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from bitwatch import accept_alerts, mute_alerts, run_suite
from bitwatch.probes.result import FORMAT
from bitwatch.probes.runtimes.settings import cache_folder
from bitwatch.tracking.store.recorder import recording
from bitwatch.tracking.store.records import Night

from page_support import cell, table
from replay_support import after_image, flip
from support import BAD, CASES, GOOD, PTE, ROOT, probe_table, write_suite

STORES = ROOT / "tests" / "data" / "stores"
HERE, DUMP = "@HERE@", "mlflow.sql"


def lay_out(is_bad):
    """The suite and its files, in the working folder, as they are on the first night or from the second on."""
    for name, source in {
        "model.onnx": CASES / "pad_maxpool" / "model.onnx",
        "inputs.npz": CASES / "pad_maxpool" / "inputs.npz",
        "export.pte": PTE / "xnn" / ("erf.pte" if is_bad else "base.pte"),
    }.items():
        shutil.copy(source, name)
    shutil.copytree(ROOT / "tests" / "data" / "captures" / "collatz", "collatz", dirs_exist_ok=True)
    if is_bad:
        flip(after_image(Path("collatz"), 8), 0, 1)
    for folder in ("old", "new"):
        Path(folder).mkdir(exist_ok=True)
        np.save(f"{folder}/stem.npy", np.arange(8.0))
        np.save(f"{folder}/head.npy", np.arange(8.0) + (is_bad and folder == "new"))
        np.savez(f"{folder}.npz", weight=np.arange(8.0))
    return write_suite(
        probe_table("model", [f"{BAD if is_bad else GOOD},name=next"], model="model.onnx", inputs="inputs.npz"),
        table("export", "pte", baseline="accepted", candidate="export.pte"),
        table("checkpoint", "weights", baseline="old.npz", candidate="new.npz"),
        table("kernel", "replay", captures=["collatz"]),
        table("conv", "grid", shape=[1, 14, 14, 256], candidates=["R4x4", "R13x1"], plan="p150"),
        table("network", "stages", baseline="old", candidate="new"),
    )


def unpack(archive):
    """Into ./home. MLflow records artifacts by their absolute paths."""
    with tarfile.open(archive) as packed:
        packed.extractall(filter="data")
    _replace(Path("home"), {HERE: str(Path.cwd())})
    with contextlib.closing(sqlite3.connect("home/mlflow.db")) as database:
        database.executescript(f"pragma synchronous = off; {Path('home', DUMP).read_text()}")
    return json.loads(Path("home/expected.json").read_text())


def _replace(folder, words):
    for file in (each for each in folder.rglob("*") if each.suffix in (".json", ".sql", ".html")):
        text = file.read_text()
        for old, new in words.items():
            text = text.replace(old, new)
        file.write_text(text)


def _write():
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ["BITWATCH_HOME"] = str(home := Path("home").absolute())
    nights = [run_suite(lay_out(is_bad), night=night) for night, is_bad in (("one", False), ("two", True))]
    ids = {alert.probe: alert.id for alert in nights[1].alerts}
    accept_alerts([ids["export"], ids["kernel"]], "It is meant.", "a user")
    mute_alerts(ids["network"], datetime(2999, 1, 1, tzinfo=UTC), "It is known.", "a user")
    with recording(Night(suite="nightly", label="never uploaded", in_series=False)) as recorder:
        recorder.keep(waiting := cell(status="mismatch"))
    stored = {each.run_id: each.status for night in nights for each in night.results}
    (home / "expected.json").write_text(json.dumps({"runs": stored, "alerts": ids, "waiting": waiting.id}))
    with contextlib.closing(sqlite3.connect(home / "mlflow.db")) as database:
        (home / DUMP).write_text("\n".join(database.iterdump()))
    for file in (home / "mlflow.db", *home.rglob("*.lock")):
        file.unlink()
    own = {str(Path.cwd()): HERE, str(cache_folder()): "cache", str(ROOT): "checkout", tempfile.gettempdir(): "tmp"}
    own |= {
        quote % name: quote % "unnamed" for name in (platform.node(), getpass.getuser()) for quote in ("'%s'", '"%s"')
    }
    _replace(home, own)

    def ownerless(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(STORES / f"format-{FORMAT}.tar.xz", "x:xz") as packed:
        packed.add("home", filter=ownerless)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        _write()
