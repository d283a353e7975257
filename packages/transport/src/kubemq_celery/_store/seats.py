"""Subscribing to the registry's log without using up one of the server's subscriptions.

The server remembers each client ID that has ever subscribed, so processes reuse numbered ones:
seats. It resumes a seat where its last user stopped, which will do if a checkpoint goes that far.
"""

import random
from collections.abc import Callable, Iterator

from kubemq_celery_common.events import store_client_id
from kubemq_celery_common.settings import Settings

#: They reach about a thousand seats. Past that, a process takes a client ID of its own.
_TRIES = 64


def seats(settings: Settings, is_reserved: Callable[[str], bool]) -> Iterator[str]:
    """Yield the seats to try. Low ones come first, and a crowd soon spreads out."""
    dice = random.SystemRandom()
    for attempt in range(_TRIES):
        seat = store_client_id(settings, dice.randint(attempt, attempt + attempt**2 // 4))
        if not is_reserved(seat):
            yield seat
