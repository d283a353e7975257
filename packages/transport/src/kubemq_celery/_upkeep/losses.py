"""Warning of messages that the server's store deleted before anyone had read them.

The evidence is in the channel's counts, and only until its next read. So the first look is taken
before the consumer starts, and later ones see only some of what a busy consumer misses.
"""

import logging
from collections.abc import Iterable

from kubemq_celery_common.census import take_census
from kubemq_celery_common.client import Client

logger = logging.getLogger(__name__)

CAUSES = "STORE_MAX_MESSAGES, STORE_MAX_QUEUE_SIZE or STORE_MAX_RETENTION"


class LossCheck:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._census = take_census(client)
        self._warned: dict[str, int] = {}

    def run(self, channels: Iterable[str]) -> None:
        """Report on the last look, and take the next."""
        if (census := self._census) is None:
            return
        for channel in channels:
            holding = census[channel]
            if holding.dropped and self._warned.get(channel) != holding.first_sequence:
                self._warned[channel] = holding.first_sequence
                logger.warning(
                    "KubeMQ deleted at least %d unread message(s) of %r. Raise its %s.",
                    holding.dropped,
                    channel,
                    CAUSES,
                )
        self._census = take_census(self._client)
