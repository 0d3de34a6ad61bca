"""Getting recorded events to every target, however many tries it takes."""

from collections.abc import Sequence

from bitwatch.tracking.alerts.log import AlertLog, LoggedEvent
from bitwatch.tracking.alerts.notify import Target


def deliver(log: AlertLog, waiting: Sequence[LoggedEvent], targets: Sequence[Target]) -> list[str]:
    """One message to each target, with all that it has yet to get. Returns a warning for each that failed."""
    sent_to = {logged.entry_id: logged.sent_to for logged in waiting}
    warnings = []
    for target in targets:
        missed = [logged for logged in waiting if target.key not in logged.sent_to]
        if missed and (trouble := target.send([logged.event for logged in missed])):
            warnings.append(f"The alert message to {target.name} was not delivered: {trouble}. It will be sent again.")
        else:
            sent_to |= {logged.entry_id: sent_to[logged.entry_id] | {target.key} for logged in missed}
    for logged in waiting:
        logged.event.undelivered = any(target.key not in sent_to[logged.entry_id] for target in targets)
        log.note_delivery(logged, sent_to[logged.entry_id], logged.event.undelivered)
    return warnings
