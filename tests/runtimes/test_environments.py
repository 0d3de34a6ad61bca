import subprocess
import sys
import zipfile

import pytest
from packaging.version import Version

from bitwatch import Unavailable, UserError
from bitwatch.probes.runtimes.environments import Environment, find_python
from bitwatch.probes.runtimes.packages import latest_release


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """A package index of our own, named the way pip users name a mirror."""
    project = tmp_path / "index" / "toy"
    project.mkdir(parents=True)
    for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_INDEX_URL", project.parent.as_uri())
    monkeypatch.setenv("BITWATCH_CACHE", str(tmp_path / "cache é"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")

    def publish(version, tag="py3-none-any"):
        with zipfile.ZipFile(project / f"toy-{version}-{tag}.whl", "w") as wheel:
            wheel.writestr("toy.py", f"print('{version}')")
            wheel.writestr(
                f"toy-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: toy\nVersion: {version}\n"
            )
            wheel.writestr(f"toy-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
            wheel.writestr(f"toy-{version}.dist-info/RECORD", "")
        (project / "index.html").write_text("".join(f'<a href="{f.name}">{f.name}</a>' for f in project.glob("*.whl")))
        return Environment("toy", Version(version))

    return publish


def imported(environment):
    return subprocess.check_output([environment.python, "-c", "import toy"], text=True).strip()


@pytest.mark.slow
def test_of_several_runs_one_builds(publish):
    environment = publish("1.0")
    code = """
import logging
from packaging.version import Version
from bitwatch.probes.runtimes.environments import Environment
logging.basicConfig(level='INFO')
Environment('toy', Version('1.0')).ensure()"""
    runs = [subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) for _ in range(4)]
    logs = "".join(run.communicate()[1] for run in runs)
    assert [run.returncode for run in runs] == [0] * 4, logs
    assert logs.count("installing toy") == 1
    assert imported(environment) == "1.0"


def test_a_half_built_environment_or_one_whose_python_is_gone_is_rebuilt(publish):
    environment = publish("1.0")
    environment.python.parent.mkdir(parents=True)
    environment.python.symlink_to(sys.executable)
    environment.ensure()
    assert imported(environment) == "1.0"
    environment.python.unlink()
    environment.ensure()
    assert imported(environment) == "1.0"


@pytest.mark.slow
def test_latest_is_asked_anew_and_looks_past_this_python(publish):
    publish("1.9")
    assert str(latest_release("toy")) == "1.9"
    publish("1.10")
    assert str(latest_release("toy")) == "1.10"
    publish("1.11", f"cp3{sys.version_info.minor + 2}-none-any")
    assert str(latest_release("toy")) == "1.11"


def test_a_release_that_does_not_exist_names_its_neighbours(publish):
    for version in ("1.0", "1.1", "1.3", "1.4"):
        publish(version)
    with pytest.raises(UserError, match=r"toy 1\.2 does not exist.*1\.1 or 1\.3"):
        Environment("toy", Version("1.2")).ensure()


@pytest.mark.slow
def test_a_release_with_no_wheel_for_this_python_gets_another(publish):
    environment = publish("1.0", "cp39-none-any")
    if find_python("3.9"):
        environment.ensure()
        assert "3.9" in subprocess.check_output([environment.python, "-V"], text=True)
    else:
        with pytest.raises(Unavailable, match=r"needs Python 3\.9"):
            environment.ensure()


def test_with_the_index_down_a_built_release_works_and_latest_does_not(publish, monkeypatch):
    environment = publish("1.0")
    environment.ensure()
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("PIP_INDEX_URL", "http://127.0.0.1:9/simple")  # never contacted: uv is offline
    environment.ensure()
    with pytest.raises(Unavailable, match="Check the network"):
        latest_release("toy")
    with pytest.raises(Unavailable, match="Check the network"):
        Environment("toy", Version("2.0")).ensure()
