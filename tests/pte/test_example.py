"""examples/resnet18, with the real weights."""

import shutil
import subprocess
from pathlib import Path

import pytest

from bitwatch import compare_pte, read_pte, run_suite
from bitwatch.probes.pte.spec import EXECUTORCH

from support import ROOT


@pytest.mark.full
def test_resnet18_agrees_with_pytorch_and_both_silent_faults_are_caught():
    shutil.copytree(ROOT / "examples" / "resnet18", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("exports"))
    python = EXECUTORCH.runtime(EXECUTORCH.side("1.5.1"), Path(), ["huggingface_hub", "safetensors"]).command[0]
    subprocess.run([python, "export.py"], check=True)
    for name, backend in (("vulkan", "VulkanBackend"), ("xnnpack", "XnnpackBackend")):
        [method] = read_pte(f"exports/{name}.pte").methods
        assert ([each.backend for each in method.delegates], method.undelegated_kernels) == ([backend], {})

    xnnpack, vulkan = run_suite("nightly.toml").results
    assert (xnnpack.status, vulkan.status) == ("close", "unverified")
    assert xnnpack.comparisons[0].max_abs_error < 5e-5 and xnnpack.timings["baseline_latency_ms"] > 1
    assert run_suite("nightly.toml", only="vulkan").results[0].status == "identical"

    layout, gelu = run_suite("faults.toml").results
    assert (layout.status, "channels-last" in layout.cause["summary"][0]) == ("mismatch", True)
    assert (gelu.status, gelu.cause["nodes"]) == ("mismatch", ["gelu"])

    # Each backend lays its filters out in its own way, and they are still known to be the same.
    [across] = compare_pte("exports/xnnpack.pte", "exports/vulkan.pte").results
    assert {change["kind"] for change in across.details["changes"]} == {"delegation", "op", "memory"}
