"""How many messages a Get can ask for without waiting a second for one that is not there."""

import time
from collections.abc import Callable

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Depth, Message

#: A message on an idle queue has been seen within this time.
_FRESH = 0.003


class Gauge:
    """Used by one thread. `channels` names all that it may be asked about."""

    def __init__(self, client: Client, channels: Callable[[], list[str]]) -> None:
        self._client, self._channels = client, channels
        self._cost = 0.0
        #: What the last scan told of each channel that has not been asked about since.
        self._unused: dict[str, list[Depth]] = {}

    def behind(self, head: Message) -> int:
        """Return how many messages a channel has at least, given the oldest, which is one.

        The server scans all its channels to tell. That is worth it only if the oldest message has
        waited for longer than the scan takes; until then, one at a time is keeping up.
        """
        count = self._from_last_scan(head)
        if not count and self._client.now() - head.timestamp >= _FRESH + 2 * self._cost:
            started = time.monotonic()
            self._unused = self._client.candidates(self._channels())
            took = time.monotonic() - started
            # One slow answer may be our own thread's wait, not the server's work.
            self._cost = min(took, 2 * self._cost) or took
            count = self._from_last_scan(head)
        return count or 1

    def _from_last_scan(self, head: Message) -> int:
        # The server's count includes stranded messages, which are older than the head.
        depths = self._unused.pop(head.channel, [])
        counts = (min(each.waiting, each.last_sequence - head.sequence + 1) for each in depths)
        return min((count for count in counts if count > 0), default=0)
