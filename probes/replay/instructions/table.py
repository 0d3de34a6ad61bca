"""Every instruction that the simulator runs, by opcode."""

from bitwatch.probes.replay.arithmetic.table import FORMULAS
from bitwatch.probes.replay.instructions.async_copies import ASYNC_COPIES
from bitwatch.probes.replay.instructions.atomics import ATOMICS
from bitwatch.probes.replay.instructions.clusters import CLUSTERS
from bitwatch.probes.replay.instructions.control import CONTROL
from bitwatch.probes.replay.instructions.formulas import builder_for
from bitwatch.probes.replay.instructions.images import IMAGES
from bitwatch.probes.replay.instructions.launch_control import clusterlaunchcontrol
from bitwatch.probes.replay.instructions.mbarriers import MBARRIERS
from bitwatch.probes.replay.instructions.memory import MEMORY
from bitwatch.probes.replay.instructions.tcgen05 import tcgen05
from bitwatch.probes.replay.instructions.tensor_maps import tensormap
from bitwatch.probes.replay.instructions.warp import WARP
from bitwatch.probes.replay.machine.decoder import Builder
from bitwatch.probes.replay.matrix.mma import mma, wmma
from bitwatch.probes.replay.matrix.moves import ldmatrix, movmatrix, stmatrix
from bitwatch.probes.replay.matrix.wgmma import wgmma

INSTRUCTIONS: dict[str, Builder] = {
    **{opcode: builder_for(make) for opcode, make in FORMULAS.items()},
    **ASYNC_COPIES,
    **ATOMICS,
    **CONTROL,
    **IMAGES,
    **MEMORY,
    **MBARRIERS,
    **CLUSTERS,
    **WARP,
    "mma": mma,
    "wmma": wmma,
    "wgmma": wgmma,
    "clusterlaunchcontrol": clusterlaunchcontrol,
    "tcgen05": tcgen05,
    "tensormap": tensormap,
    "ldmatrix": ldmatrix,
    "stmatrix": stmatrix,
    "movmatrix": movmatrix,
}
