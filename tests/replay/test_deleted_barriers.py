"""Each barrier of a real kernel is deleted in turn. If some schedule then gives other bits, that must be reported."""

import dataclasses
import functools
import re

import numpy as np
import pytest

from bitwatch.probes.replay.capture.corpus import find_ptx
from bitwatch.probes.replay.capture.reader import list_launches, read_launch
from bitwatch.probes.replay.executor import simulation
from bitwatch.probes.replay.executor.scheduler import Scheduler
from bitwatch.probes.replay.executor.simulation import Settings, load_module, simulate_launch

from replay_support import CAPTURES, compiled_by_nvcc, needs_nvcc, run_kernel
from triton_support import launch_arguments, started_triton

X = np.random.default_rng(0).integers(0, 1 << 32, 512, np.uint32)


class OneAtATime(Scheduler):
    """Each part of a block runs as far as it can before the next starts, as a GPU is free to have them."""

    def __init__(self, *arguments, size, choose):
        super().__init__(*arguments)
        self._part = lambda threads: threads % self.batch.padded_threads // size
        self._choose = choose

    def _run_group(self, key):
        waiting = [(key, threads) for key, parts in self._ready.items() for threads in parts]
        chosen = self._choose(np.concatenate([self._part(threads) for _, threads in waiting]))
        for now in (True, False):
            self._ready = {}
            for key, threads in waiting:
                if len(some := threads[(self._part(threads) == chosen) == now]):
                    self._ready.setdefault(key, []).append(some)
            while now and self._ready:
                super()._run_group(min(self._ready))


def outcome(run):
    return bool(run.stop), [each.data.tobytes() for each in run.state.memory.regions]


def check_barriers(sound, monkeypatch):
    """Gives how many are reported when they are missing."""
    launch, module, blocks = sound.launch, sound.program.layout.module, sound.settings.blocks
    assert (sound.stop, sound.hazards) == (None, [])
    barriers = [
        each.statement
        for each in sound.program.instructions
        if re.fullmatch(r"bar\w*(\.warp)?\.sync", each.statement.instruction)
    ]
    reported = 0
    for barrier in barriers:
        function = next(each for each in module.functions.values() if barrier in (each.statements or ()))
        nothing = dataclasses.replace(barrier, opcode="pmevent", modifiers=(), operands=barrier.operands[:1])
        with monkeypatch.context() as patch:
            patch.setattr(
                function, "statements", [nothing if each is barrier else each for each in function.statements]
            )
            run = simulate_launch(launch, module, Settings(blocks, hazards=True, max_steps=500_000))
            if run.hazards or (run.stop and run.stop.is_crash):
                reported += 1
                continue
            size = 16 if "warp" in barrier.modifiers else 32
            for choose in (np.min, np.max):
                patch.setattr(simulation, "Scheduler", functools.partial(OneAtATime, size=size, choose=choose))
                other = simulate_launch(launch, module, Settings(blocks))
                assert outcome(other) == outcome(sound), f"The barrier at line {barrier.line} is needed."
    return reported


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["reduce_shfl", "triton_softmax_sm89", "triton_attention_sm89", "triton_matmul_sm80", "triton_matmul_sm90"]
)
def test_the_samples(name, monkeypatch):
    launch = read_launch(list_launches(CAPTURES / name)[0])
    sound = simulate_launch(launch, load_module(find_ptx(launch, None)), Settings((0,), hazards=True))
    assert check_barriers(sound, monkeypatch)


@needs_nvcc
@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("language", "last_block"),
        *(("libraries", name) for name in "cub_reduce cub_scan cub_histogram group_copy thread_pipeline".split()),
        *(("hazards", f"{name}_ok") for name in "reused_tile two_buffers queue_of_slots volatile_reduction".split()),
    ],
)
def test_what_nvcc_compiles(source, name, monkeypatch, tmp_path):
    ptx, out = compiled_by_nvcc(source, "-arch=sm_90"), np.zeros(2048, np.uint32)
    assert check_barriers(
        run_kernel(ptx, X, out, kernel=name, grid=4, block=128, hazards=True, folder=tmp_path).run, monkeypatch
    )


@pytest.fixture(scope="module")
def triton():
    with started_triton() as started:
        yield started


def triton_cases():
    random = np.random.default_rng(1)
    tile, (q, k, v) = random.normal(size=(32, 64)).astype(np.float32), random.normal(size=(3, 256, 64)).astype("f2")
    for what in ("transpose", "cumsum_up", "sum", "gather"):
        yield what, "on_tile", (tile, np.zeros_like(tile)), {"R": 32, "C": 64, "WHAT": what}
    yield "welford", "on_rows", (tile, np.zeros_like(tile)), {"N": 512, "WHAT": "welford"}
    sizes = {"BM": 64, "BN": 64, "BK": 32, "TA": False, "TB": True, "ACC": "fp32", "PRECISION": "tf32"}
    yield "matmul", "matmul", (q, k, np.zeros((64, 64), np.float32), *np.int32([64, 64, 256])), sizes
    yield "attention", "attention", (q, k, v, np.zeros_like(q), np.int32(256)), {"BM": 128, "BN": 64, "D": 64}


@pytest.mark.full
@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize("case", list(triton_cases()), ids=lambda case: case[0])
def test_what_triton_compiles(triton, case, architecture, monkeypatch, tmp_path):
    _, name, arguments, constants = case
    kernel = triton.compile(name, arguments, architecture, constants)
    launch = {"block": 32 * kernel["warps"], "shared": kernel["shared"], "hazards": True, "folder": tmp_path}
    assert check_barriers(run_kernel(kernel["ptx"], *launch_arguments(kernel, arguments, 1), **launch).run, monkeypatch)
