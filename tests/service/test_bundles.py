"""What a worker gets, and how it sets itself up."""

import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import uv

from bitwatch import Status, UserError, compare_ort
from bitwatch.flows.fleet.bundle import open_suite, pack
from bitwatch.flows.jobs import run_here
from bitwatch.flows.suite import load_suite
from bitwatch.probes.family import Family, Job
from bitwatch.probes.runtimes import machine
from bitwatch.probes.runtimes.settings import cache_folder
from bitwatch.probes.runtimes.user_code import CodeSpec, code_files, code_folder, interpreter_of
from bitwatch.tracking.store.client import Store, StoreError

from support import BAD, CASES, probe_table, write_program, write_suite

pytestmark = pytest.mark.slow


class ScriptFamily(Family):
    """As a third party would write one: it runs the user's main.py."""

    spec = CodeSpec

    def jobs(self, spec, folder):
        return [Job(spec, "cpu", ("main",), folder)]

    def files(self, spec, folder):
        return code_files(spec, folder)

    def run(self, job, context):
        said = subprocess.check_output([interpreter_of(job), "-B", "main.py"], cwd=code_folder(job), text=True)
        yield job.result("main", Status.IDENTICAL, said.strip())


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "environments").symlink_to(cache_folder() / "environments")
    monkeypatch.setenv("BITWATCH_CACHE", str(tmp_path / "cache"))


def test_a_probes_code_travels_and_runs_with_its_own_requirements(tmp_path, monkeypatch, own_cache):
    (info := tmp_path / "plugin" / "script-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: script\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[bitwatch.probes]\nscript = script_family:FAMILY\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setitem(sys.modules, "script_family", types.SimpleNamespace(FAMILY=ScriptFamily()))
    Path("code/tools").mkdir(parents=True)
    Path("code/.env").write_text("a secret")
    write_program("code/tools/greet", "echo hello")
    Path("code/main.py").write_text(
        "import os, six\nprint(six.__version__, sorted(os.listdir()), os.popen('tools/greet').read())"
    )
    table = '[[probe]]\nname = "mine"\nfamily = "script"\nsend = "code"\nrequirements = ["six==1.16.0"]\n'
    source = pack(load_suite(write_suite(table)), Store())
    shutil.rmtree("code")
    [job] = open_suite(source, ("mine", tmp_path / "worker")).jobs()
    assert [result.reason for result in run_here(job, lambda _: None).results] == ["1.16.0 ['main.py', 'tools'] hello"]
    with pytest.raises(UserError, match="is not a requirement"):
        load_suite(write_suite(table.replace("six==1.16.0", "--index-url=elsewhere")))


def test_a_file_that_is_missing_is_refused_at_deploy_and_one_that_is_damaged_is_never_used(tmp_path, home, own_cache):
    with pytest.raises(UserError, match=r'probe "pad".*no such file.*VARIABLE'):
        pack(load_suite(write_suite(probe_table(model="absent.onnx"))), Store())
    shutil.copytree(CASES / "pad_maxpool", "pad")
    source = pack(load_suite(write_suite(probe_table(model="pad/model.onnx", inputs=None))), Store())
    [stored] = [file for file in home.rglob("content") if file.read_bytes() == Path("pad/model.onnx").read_bytes()]
    stored.write_bytes(stored.read_bytes()[:-1])
    with pytest.raises(StoreError, match="missing or damaged"):
        open_suite(source, ("pad", tmp_path / "worker"))


def test_an_install_that_fails_once_is_tried_again_and_a_mismatch_is_not(monkeypatch, caplog):
    flaky = write_program(
        "uv",
        f'[ -e "{Path.cwd()}/failed" ] || {{ touch "{Path.cwd()}/failed"; exit 2; }}\nexec "{uv.find_uv_bin()}" "$@"',
    )
    monkeypatch.setattr(uv, "find_uv_bin", lambda: str(flaky))
    monkeypatch.setenv("BITWATCH_SETUP_TRIES", "3")
    caplog.set_level("INFO", "bitwatch")
    [result] = compare_ort(CASES / "pad_maxpool" / "model.onnx", "latest", [BAD], timing=False).results
    assert (result.status, caplog.text.count("trying again"), caplog.text.count("comparing outputs")) == (
        "mismatch",
        1,
        1,
    )


@pytest.mark.parametrize(
    ("tegra", "driver", "pools"),
    [("", False, ["cpu"]), ("", True, ["cpu", "cuda"]), ("# R36", True, ["cpu", "jetson"])],
)
def test_a_worker_joins_the_pools_of_its_hardware(tegra, driver, pools, monkeypatch):
    write_program("nvidia-smi", "echo 'A GPU, 550.1, 9.0'")
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    monkeypatch.setattr(machine, "has_cuda_driver", lambda: driver)
    monkeypatch.setattr(machine, "_first_line", lambda _: tegra)
    assert [pool for pool in machine.hardware_pools() if pool != "tenstorrent"] == pools
