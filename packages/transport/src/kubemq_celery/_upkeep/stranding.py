"""Warning of messages that the server counts as waiting but gives to nobody."""

import logging
import time

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Depth

logger = logging.getLogger(__name__)


class StrandingCheck:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._checked = 0.0
        self._before: dict[str, Depth] = {}
        self._warned: dict[str, int] = {}

    def run(self, idle_since: dict[str, float]) -> None:
        """Check the channels that count messages, and on which peeks have found nothing."""
        started = time.monotonic()
        depths = self._client.depths(list(idle_since))
        for channel, depth in depths.items():
            stuck = self._before.get(channel) == depth and idle_since[channel] < self._checked
            if stuck and depth.waiting and self._warned.get(channel) != depth.waiting:
                self._warned[channel] = depth.waiting
                logger.warning(
                    "%d message(s) are stranded on %r: KubeMQ counts them but does not deliver "
                    "them. If the server has crashed, `celery kubemq repair` frees them.",
                    depth.waiting,
                    channel,
                )
        self._before, self._checked = depths, started
