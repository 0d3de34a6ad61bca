"""Classic bugs beside their cures, and sound idioms, as nvcc compiles them."""

import re

import numpy as np
import pytest

from bitwatch.probes.replay.machine.faults import Stop

from replay_support import CUDA_SOURCES, compiled_by_nvcc, needs_nvcc, run_kernel

pytestmark = needs_nvcc
SOURCE = (CUDA_SOURCES / "hazards.cu").read_text()
X = np.random.default_rng(0).integers(0, 1 << 32, 512, np.uint32)
KINDS = {
    "Races in shared memory": "race",
    "Races in global memory": "race",
    "Asynchronous work": "race",
    "Clusters": "race",
    "Uninitialised memory": "uninitialised",
    "Indexes that leave their array": "out_of_bounds",
    "Divergent barriers": "barrier",
    "Shuffles": "shuffle",
}
_, *SECTIONS = re.split(f"^// ({'|'.join(KINDS)})$", SOURCE, flags=re.MULTILINE)
BUGS = {
    name: KINDS[title]
    for title, text in zip(SECTIONS[::2], SECTIONS[1::2], strict=True)
    for name in re.findall(r"^TWINS\((\w+)", text, re.MULTILINE)
}
OPTIONS = [
    pytest.param("-arch=sm_90", marks=pytest.mark.slow),
    pytest.param("-arch=sm_90 -G", marks=pytest.mark.full),
    pytest.param("-arch=sm_120 -lineinfo", marks=pytest.mark.full),
]


def hazards_of(name, options):
    ptx, out = compiled_by_nvcc("hazards", options), np.zeros(2048, np.uint32)
    return run_kernel(ptx, X, out, kernel=name, grid=4, block=128, shared=512, hazards=True).run.hazards


@pytest.mark.parametrize("name", [*BUGS, *re.findall(r"^SOUND\((\w+)", SOURCE, re.MULTILINE)])
@pytest.mark.parametrize("options", OPTIONS)
def test_a_sound_kernel_has_no_hazard(name, options):
    assert [each.message for each in hazards_of(f"{name}_ok", options)] == []


@pytest.mark.parametrize("name", BUGS)
@pytest.mark.parametrize("options", OPTIONS)
def test_a_bug_is_reported_as_its_kind(name, options):
    try:
        kinds = [each.kind for each in hazards_of(f"{name}_bad", options)]
    except Stop as stop:  # an index may leave shared memory altogether
        kinds = [stop.kind]
    assert kinds[:1] == [BUGS[name]]
