"""Progress goes to the `bitwatch` logger, which the command line shows on standard error."""

import logging

LOGGER = logging.getLogger("bitwatch")


def progress(message: str) -> None:
    LOGGER.info("%s", message)


def silence_loggers(*names: str) -> None:
    """By a filter, since Prefect, as it sets up its own logging, turns every disabled logger on again."""
    for name in names:
        logging.getLogger(name).addFilter(lambda _: False)
