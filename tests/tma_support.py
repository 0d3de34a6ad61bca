"""Running PTX that takes tensor maps, or runs in clusters."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitwatch.probes.replay.capture.corpus import entries_in, find_ptx
from bitwatch.probes.replay.capture.reader import list_launches, read_launch
from bitwatch.probes.replay.capture.tensor_maps import TensorMap
from bitwatch.probes.replay.capture.writer import Buffer, write_launch
from bitwatch.probes.replay.executor.simulation import Settings, load_module, simulate_launch

from replay_support import Ran


@dataclass
class Mapped:
    array: np.ndarray
    tensor_map: TensorMap


def run_with_maps(ptx, *arguments, grid=1, block=32, shared=0, cluster=None, facts=None, hazards=(), **settings):
    """As `run_kernel`. The array of a `Mapped` comes back too, and the kernel must have just these kinds of hazard."""
    arrays, given = [], []
    for each in arguments:
        if isinstance(each, Mapped | np.ndarray):
            arrays.append(each.array if isinstance(each, Mapped) else each)
            buffer = Buffer(arrays[-1].tobytes())
            given.append(buffer.mapped(each.tensor_map) if isinstance(each, Mapped) else buffer)
        else:
            given.append(each)
    with tempfile.TemporaryDirectory() as folder:
        name = entries_in(ptx)[0]
        write_launch(Path(folder), name, ptx, grid, block, given, shared, facts=facts, cluster=cluster)
        launch = read_launch(list_launches(Path(folder))[0])
        run = simulate_launch(launch, load_module(find_ptx(launch, None)), Settings(hazards=True, **settings))
    if run.stop:
        raise run.stop
    assert {each.kind for each in run.hazards} == set(hazards), [each.message for each in run.hazards]
    return Ran([run.memory_after(index).view(each.dtype).reshape(each.shape) for index, each in enumerate(arrays)], run)


def tma_kernel(body, parameters="out", tile_bytes=4096):
    """A kernel `k` of a tensor map `map` and some pointers, with a shared `tile` and an mbarrier `bar` for one arrival.

    It has the thread's number in the block as `t` and in the grid as `i`, and `first` is true in thread 0.
    """
    names = parameters.split()
    return f""".version 8.7
.target sm_100a
.address_size 64
.visible .entry k(.param .align 64 .b8 map_p[128]{"".join(f", .param .u64 {name}_p" for name in names)}) {{
.reg .b32 %r<160>, i, t, tile_at; .reg .b64 %rd<20>, map; .reg .pred %p<9>, first;
.shared .align 1024 .b8 tile[{tile_bytes}]; .shared .align 8 .b64 bar;
mov.u32 tile_at, tile; mov.u64 map, map_p; cvta.param.u64 map, map;
{"".join(f".reg .b64 {name}; ld.param.u64 {name}, [{name}_p]; " for name in names)}
mov.u32 t, %tid.x; mov.u32 i, %ctaid.x; mov.u32 %r0, %ntid.x; mad.lo.u32 i, i, %r0, t; setp.eq.u32 first, t, 0;
@first mbarrier.init.shared.b64 [bar], 1;
fence.proxy.async; bar.sync 0;
{body}
ret;
}}
"""


def wait_for(size=None, phase=0):
    """Until so many bytes have come, or with no size until something else has arrived on `bar`."""
    arrival = f"@first mbarrier.arrive.expect_tx.shared.b64 _, [bar], {size};" if size else ""
    return f"{arrival} WAIT{phase}: mbarrier.try_wait.parity.shared.b64 %p0, [bar], {phase % 2}; @!%p0 bra WAIT{phase};"


def tma_load(corner, size, at=0, expected=None, before=""):
    """Loads a box to byte `at` of the tile, and copies so many bytes from there to `out`."""
    return tma_kernel(f"""{before}
@first cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes
    [tile+{at}], [map, {{{", ".join(map(str, corner))}}}], [bar];
{wait_for(expected or size)}
@first cp.async.bulk.global.shared::cta.bulk_group [out], [tile+{at}], {size};
cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;""")
