import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory, warm_python):
    """A folder of checkpoints that real torch wrote."""
    folder = tmp_path_factory.mktemp("torch")
    subprocess.run([warm_python, Path(__file__).with_name("save_with_torch.py"), folder], check=True)
    return folder


def pytest_itemcollected(item):
    """Whatever needs those files starts torch."""
    if "saved" in item.fixturenames:
        item.add_marker(pytest.mark.slow)
