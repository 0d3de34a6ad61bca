import subprocess
from pathlib import Path

import pytest

from support import python_with_executorch


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A folder of checkpoints that real torch wrote."""
    folder = tmp_path_factory.mktemp("torch")
    script = Path(__file__).with_name("save_with_torch.py")
    subprocess.run([python_with_executorch(), "-I", "-W", "ignore", script, folder], check=True)
    return folder


def pytest_itemcollected(item):
    """Whatever needs those files starts torch."""
    if "saved" in item.fixturenames:
        item.add_marker(pytest.mark.slow)
