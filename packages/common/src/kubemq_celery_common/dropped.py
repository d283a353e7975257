"""How the transport tells the backend's unique tasks that one of them will never run.

Neither distribution imports the other, and a command such as ``celery purge`` loads no task. So the
listener is found through an entry point, and only when a message has the header.
"""

import functools
import logging
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

from .errors import KubeMQError

__all__ = ["UNIQUE_HEADER", "announce_dropped"]

logger = logging.getLogger(__name__)

UNIQUE_HEADER = "kubemq_unique"


def announce_dropped(headers: Mapping[str, Any]) -> None:
    """Anyone can write that header, so a failure here must not stop the caller."""
    for listener in _listeners() if UNIQUE_HEADER in headers else ():
        try:
            listener(headers)
        except KubeMQError as error:
            logger.error("A unique task's key stays taken, as it could not be freed: %s", error)


@functools.cache
def _listeners() -> list[Callable[[Mapping[str, Any]], None]]:
    return [each.load() for each in metadata.entry_points(group="kubemq_celery.dropped")]
