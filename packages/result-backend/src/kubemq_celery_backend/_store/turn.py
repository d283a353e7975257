"""The turn to change a shard's index and to remove from its inbox, which one process has at a time.

Claims in the log cannot decide this, because an inbox that needs packing may be too long to show
them. So each process appends a bid to a channel of its own, and the oldest bid has the turn.
Bids expire, so a process that dies holds up the others for a few seconds only.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

from kubemq_celery_common import ConnectionFailed
from kubemq_celery_common.client import Client
from kubemq_celery_common.reading import pad

from .._format.entries import new_id
from .channel import Channel

#: Seconds after which a bid expires.
BID_SECONDS = 6
#: A dead reader hands back what it was just given after 0.1 s, so slow peeks are suspect.
_SUSPECT, _SLOW_PEEKS = 0.09, 4


@contextlib.contextmanager
def turn(client: Client, channel: str) -> Iterator[Callable[[], bool]]:
    """Wait for the turn. Yield a function that asks the server whether it is still ours."""
    deadline = time.monotonic() + BID_SECONDS + client.settings.connection_timeout
    while time.monotonic() < deadline:
        bid = _Bid(client, channel)
        if bid.reaches_front():
            try:
                # A bid that has waited for long would expire in the middle of the work.
                if bid.seconds_left > BID_SECONDS / 2:
                    yield bid.is_still_first
                    return
            except ConnectionFailed as error:
                # A second call to a server that does not answer would only double the wait.
                bid.abandoned = type(error) is not ConnectionFailed
                raise
            finally:
                bid.hand_in()
    raise ConnectionFailed(f"Other processes keep the turn on {channel!r}")


class _Bid:
    def __init__(self, client: Client, channel: str) -> None:
        self._client, self._channel, self._id = client, channel, new_id()
        self._expires = time.monotonic() + BID_SECONDS
        self.abandoned = False
        client.send(pad(channel, self._id, BID_SECONDS))

    @property
    def seconds_left(self) -> float:
        return self._expires - time.monotonic()

    def reaches_front(self) -> bool:
        pause = 0.002
        while self.seconds_left > 0:
            if self._is_first():
                return True
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
        Channel(self._client, self._channel, expiring=True).steady_head()
        return False

    def is_still_first(self) -> bool:
        suspect = max(_SUSPECT, 2 * self._client.round_trip())
        for _ in range(_SLOW_PEEKS):
            began = time.monotonic()
            if (first := self._is_first()) and time.monotonic() < began + suspect:
                break
        else:
            Channel(self._client, self._channel, expiring=True).steady_head()
        return first and self.seconds_left > BID_SECONDS / 10

    def hand_in(self) -> None:
        if self.seconds_left > BID_SECONDS / 20 and not self.abandoned:
            self._client.take(self._channel)

    def _is_first(self) -> bool:
        return [each.id for each in self._client.peek(self._channel)] == [self._id]
