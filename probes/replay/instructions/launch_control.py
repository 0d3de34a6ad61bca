"""clusterlaunchcontrol, with which a cluster takes over the work of one that has not started.

Every request fails here, as on a GPU that has room for the whole grid, so each cluster does only its own work.
"""

import numpy as np

from bitwatch.probes.replay.instructions.bulk_copies import Delivery
from bitwatch.probes.replay.machine.decoder import Decoder
from bitwatch.probes.replay.machine.inexact import EXACT
from bitwatch.probes.replay.machine.lanes import Lanes, Step
from bitwatch.probes.replay.ptx.types import TYPES

_RESPONSE_BYTES = 16


def _try_cancel(decoder: Decoder) -> Step:
    modifiers, statement = decoder.modifiers, decoder.statement
    modifiers.required("async")
    modifiers.required("mbarrier::complete_tx::bytes")
    decoder.space("shared")
    place, barrier = decoder.operands(2)
    address = decoder.address(place, "shared")
    delivery = Delivery(decoder, barrier, (), to_all=modifiers.flag("multicast::cluster::all"))

    def run(lanes: Lanes) -> None:
        lanes.batch.state.notes["launch_control"] = (
            f"At PTX line {statement.line}, a cluster asks for another's work. That always fails here, so what the "
            "kernel does when it succeeds has not run."
        )
        failure = np.zeros((lanes.count, _RESPONSE_BYTES // 4), np.uint32)
        delivery.store(lanes, np.arange(lanes.count), lanes.each(address(lanes)), failure, EXACT, statement)
        delivery.signal(lanes, 0, np.full(1, -_RESPONSE_BYTES))

    return run


def _query(decoder: Decoder) -> Step:
    """The place of a cluster that was not cancelled is undefined, but kernels ask for it before they look."""
    modifiers = decoder.modifiers
    modifiers.required("is_canceled", "get_first_ctaid", *(f"get_first_ctaid::{axis}" for axis in "xyz"))
    kind, count, (target, response) = modifiers.type("pred", "b32"), modifiers.vector("v4"), decoder.operands(2)
    decoder.reader(response, TYPES["b128"])
    writers, nothing = [decoder.writer(each, kind) for each in decoder.elements(target, count)], np.zeros(1, kind.dtype)

    def run(lanes: Lanes) -> None:
        for write in writers:
            write(lanes, nothing)

    return run


def clusterlaunchcontrol(decoder: Decoder) -> Step:
    decoder.modifiers.required("b128")
    is_query = decoder.modifiers.required("try_cancel", "query_cancel") == "query_cancel"
    return _query(decoder) if is_query else _try_cancel(decoder)
