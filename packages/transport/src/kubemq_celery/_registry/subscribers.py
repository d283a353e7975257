"""Subscribing to the registry's log without using up one of the server's subscriptions.

The server remembers each client ID that has ever subscribed, so processes reuse numbered ones. It
resumes an ID where its last user stopped, which will do if a checkpoint goes that far.
"""

import random
from collections.abc import Iterator

from kubemq_celery_common.events import store_client_id
from kubemq_celery_common.settings import Settings

#: They reach about a thousand IDs. Past that, a process takes one of its own.
_TRIES = 64


def client_ids(settings: Settings) -> Iterator[str]:
    """Yield the IDs to try. The first seven come in order, and then a crowd spreads out."""
    dice = random.SystemRandom()
    for attempt in range(_TRIES):
        yield store_client_id(settings, dice.randint(attempt, attempt + attempt**3 // 256))
