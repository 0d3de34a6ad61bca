"""The tcgen05 family. Its work is done when it is issued, so a commit signals its mbarrier at once."""

from functools import partial

import numpy as np

from bitwatch.probes.replay.instructions.bulk_copies import Delivery
from bitwatch.probes.replay.machine.controls import Control, WholeWarp
from bitwatch.probes.replay.machine.decoder import Builder, Decoder
from bitwatch.probes.replay.machine.lanes import Step
from bitwatch.probes.replay.matrix import tensor_memory
from bitwatch.probes.replay.matrix.forms import claim_convergence
from bitwatch.probes.replay.matrix.tcgen05 import Multiplication


def _commit(decoder: Decoder) -> Step:
    modifiers = decoder.modifiers
    tensor_memory.claim_group(decoder)
    modifiers.required("mbarrier::arrive::one")
    modifiers.required("b64")
    decoder.space("shared")
    barrier, *mask = decoder.operands(1 + modifiers.flag("multicast::cluster"))
    return partial(Delivery(decoder, barrier, mask).signal, arrivals=1, more_bytes=np.zeros(1, int))


def _fence(decoder: Decoder) -> Step:
    decoder.operands(0)
    return lambda _: None


def _wait(decoder: Decoder) -> WholeWarp:
    claim_convergence(decoder.modifiers)
    return WholeWarp(_fence(decoder))


_OPERATIONS: dict[str, Builder] = {
    "alloc": tensor_memory.allocate,
    "dealloc": tensor_memory.free,
    "relinquish_alloc_permit": tensor_memory.relinquish,
    "ld": tensor_memory.load,
    "st": tensor_memory.store,
    "cp": tensor_memory.copy,
    "mma": Multiplication,
    "commit": _commit,
    "wait::ld": _wait,
    "wait::st": _wait,
    "fence::before_thread_sync": _fence,
    "fence::after_thread_sync": _fence,
}


def tcgen05(decoder: Decoder) -> Step | Control:
    return _OPERATIONS[decoder.modifiers.required(*_OPERATIONS)](decoder)
