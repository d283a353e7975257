"""Reading channels without creating any, and without waiting for what is not there.

A peek creates the channel that it names, and takes a second if it asks for more than there is.
So a reader first asks the server what its channels hold, and then peeks at exactly that.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from kubemq_celery_common import ConnectionFailed, Refused
from kubemq_celery_common.census import Census, take_census
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message

from ._cache import Cache

T = TypeVar("T")

#: The most messages that the server shows in one peek.
PEEK_LIMIT = 1024
#: The server does not serve the first peeks on an idle channel in turn. If they overlap for
#: 0.1 s, it starts moving messages between them, and can lose one.
FIRST_PATIENCE = 0.08
#: Whole seconds for a peek that must succeed. The server offers hidden messages again within 2.
_LAST_PATIENCE = 3
#: A server that has lost its store uses sequence numbers again. It takes this long to restart.
_RESTART_SECONDS = 1.0
_CACHED_BYTES = 32 * 2**20
#: What Python spends on a message beside its body, roughly.
OVERHEAD_BYTES = 500


class Unsettled(ConnectionFailed):
    """A channel is not as the survey said. A new survey will probably agree with it."""


@dataclass(frozen=True)
class Survey:
    """What the server held, at some time after `began` by the monotonic clock."""

    began: float
    server_started: int
    census: Census
    #: Seconds for a second peek at a channel, if the first came to nothing.
    patience: float = 0.0
    #: Seconds for which the reader has had the same complaint about earlier surveys.
    unsettled_for: float = 0.0

    def version_of(self, channel: str) -> object:
        """Return a value that changes whenever the channel's messages do."""
        return self.server_started, self.census[channel]


class Surveyor:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._views: Cache[tuple[object, Any]] = Cache(_CACHED_BYTES)
        self._server_started, self._pinged = 0, -math.inf
        self.latest: Survey | None = None

    def survey(self, since: float = math.inf) -> Survey | None:
        """Return a survey that began after `since`, or None if the server cannot make one."""
        if (latest := self.latest) and latest.began > since:
            return latest
        began = time.monotonic()
        census = take_census(self._client)
        if census is None:
            return None
        if began > self._pinged + _RESTART_SECONDS:
            self._server_started, self._pinged = self._client.ping().started, began
        self.latest = survey = Survey(began, self._server_started, census)
        return survey

    def works(self) -> bool:
        return self.survey(since=0) is not None

    def require(self, since: float = math.inf) -> Survey:
        if survey := self.survey(since):
            return survey
        raise Refused(
            f"KubeMQ at {self._client.settings.address} does not have the call QueuesInfo, "
            'which result_layout="shared" needs'
        )

    def settle(self, survey: Survey, read: Callable[[Survey], T]) -> T:
        """Call `read` until it finds the channels as its survey says."""
        deadline = time.monotonic() + self._client.settings.connection_timeout
        patience, complaint, since = FIRST_PATIENCE, "", 0.0
        while True:
            try:
                return read(survey)
            except Unsettled as error:
                if time.monotonic() > deadline:
                    raise
                if str(error) != complaint:
                    complaint, since = str(error), time.monotonic()
            time.sleep(min(survey.patience, 1) / 2)
            patience = min(patience * 2, 1)
            unsettled_for = time.monotonic() - since
            survey = replace(self.require(), patience=patience, unsettled_for=unsettled_for)

    def view(self, channel: str, survey: Survey, parse: Callable[[list[Message]], T]) -> T:
        """Return `parse` of the channel's messages, peeking only if it has changed."""
        version = survey.version_of(channel)
        cached = self._views.get(channel)
        if cached and cached[0] == version:
            known: T = cached[1]
            return known
        messages = self.peek(channel, survey)
        weight = sum(len(each.body) + OVERHEAD_BYTES for each in messages)
        parsed = parse(messages)
        if messages:
            self._views.put(channel, (version, parsed), weight)
        return parsed

    def peek(self, channel: str, survey: Survey) -> list[Message]:
        """Return all of the channel's messages, or as many as a peek can show, oldest first."""
        count = min(survey.census[channel].waiting, PEEK_LIMIT)
        if not count:
            return []
        messages = self._client.glance(channel, count, FIRST_PATIENCE)
        if not messages and survey.patience >= 1:
            messages = self._client.peek(channel, count, _LAST_PATIENCE)
        elif not messages and survey.patience:
            messages = self._client.glance(channel, count, survey.patience)
        distinct = {each.sequence: each for each in messages}
        if len(distinct) < count:
            raise Unsettled(
                f"KubeMQ holds {count} messages on {channel!r}, but shows {len(distinct)}. If the "
                "server was killed during a read, `celery kubemq repair` frees the rest."
            )
        return [distinct[sequence] for sequence in sorted(distinct)]
