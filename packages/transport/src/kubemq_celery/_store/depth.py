"""How many messages a Get can ask for without waiting a second for one that is not there."""

import time

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message


class Gauge:
    """Used by one thread."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._cost = 0.0

    def behind(self, head: Message) -> int:
        """Return how many messages a channel has at least, given the oldest, which is one.

        The server scans all its channels to tell. That is worth it only if the oldest message has
        waited for longer than the scan takes; until then, one at a time is keeping up.
        """
        if self._client.now() - head.timestamp < 2 * self._cost:
            return 1
        started = time.monotonic()
        candidates = self._client.candidates([head.channel]).get(head.channel, [])
        took = time.monotonic() - started
        # One slow answer may be our own thread's wait, not the server's work.
        self._cost = min(took, 2 * self._cost) or took
        # The count includes stranded messages, which are older than the head.
        counts = (min(each.waiting, each.last_sequence - head.sequence + 1) for each in candidates)
        return min((count for count in counts if count > 0), default=1)
