"""Waiting for any number of tasks, on the caller's thread.

While results keep coming, each costs one peek, which returns the moment that it is stored.
At the first that does not, the waiter joins the process's listener, reads the rest once and
then relies on notices. In case one is lost, it reads a few channels again now and then.
"""

import contextlib
import itertools
import logging
import math
import queue
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from celery import states
from celery.exceptions import TimeoutError

from kubemq_celery_common import AuthenticationFailed, ConnectionFailed
from kubemq_celery_common.client import Client

from ._notices import Inbox, Notice, listener_for
from ._records import Record
from ._register import Register
from ._settings import BackendSettings

logger = logging.getLogger(__package__)

Meta = dict[str, Any]
Finished = tuple[str, Meta]

#: How long peeks wait for a quick task. They keep other readers of the channel waiting, and
#: under gevent take one of only ten threads. There are two because the writer's peek can hide
#: the result from the first for 0.1 s, if both are the channel's first.
_QUICK = (0.015, 0.035)
_RECHECKED = 20
_RECONNECT_PAUSE = 0.25
_SHORTEST_INTERVAL = 0.01
_REST_RATIO = 4


class Wait:
    """Yields the channel and the final state of each task, as it ends."""

    def __init__(
        self,
        client: Client,
        settings: BackendSettings,
        decode: Callable[[bytes], Meta],
        channels: Iterable[str],
        *,
        timeout: float | None,
        interval: float,
        on_message: Callable[[Meta], object] | None,
        on_interval: Callable[[], object] | None,
    ) -> None:
        self._client, self._settings, self._decode = client, settings, decode
        self._on_message, self._on_interval = on_message, on_interval
        self._interval = max(interval, _SHORTEST_INTERVAL)
        #: For each unfinished task, the sequence number of the last state that was passed on.
        #: The channel that was read longest ago comes first.
        self._pending = dict.fromkeys(channels, 0)
        self._unread: deque[str] = deque()
        self._inbox = Inbox(self._pending)
        now = time.monotonic()
        self._deadline = math.inf if timeout is None else now + timeout
        self._next_interval = now + self._interval
        self._next_recheck = now + settings.peek_timeout
        self._outage: ConnectionFailed | None = None

    def __iter__(self) -> Iterator[Finished]:
        if not self._on_message:
            # The slower way below deals with an outage.
            with contextlib.suppress(ConnectionFailed):
                yield from self._follow()
        if not self._pending:
            return
        listener = listener_for(self._client, self._settings.notice_channel)
        try:
            while self._pending:
                try:
                    listener.join(self._inbox)
                    yield from self._listen()
                except AuthenticationFailed:
                    raise
                except ConnectionFailed as error:
                    self._sit_out(error)
        finally:
            listener.leave(self._inbox)

    def _follow(self) -> Iterator[Finished]:
        for channel in list(self._pending):
            record = self._glance(channel)
            if not (record and (yield from self._accept_record(channel, record))):
                return
            self._keep_interval()

    def _glance(self, channel: str) -> Record | None:
        for seconds in _QUICK:
            patience = min(seconds, self._deadline - time.monotonic())
            if patience > 0 and (record := Register(self._client, channel).glance(patience)):
                return record
        return None

    def _listen(self) -> Iterator[Finished]:
        """Go on until all have ended, or until the subscription fails."""
        self._unread = deque(self._pending)
        while self._pending:
            try:
                notice = self._inbox.queue.get(timeout=0 if self._unread else self._idle_time())
            except queue.Empty:
                pass
            else:
                if notice is None:
                    return
                yield from self._accept_notice(notice)
                if time.monotonic() < min(self._deadline, self._next_recheck):
                    continue
            if self._pending:
                yield from self._read_next()
                self._keep_interval()

    def _read_next(self) -> Iterator[Finished]:
        now = time.monotonic()
        late = now >= self._deadline
        if not self._unread and (late or now >= self._next_recheck):
            self._unread.extend(itertools.islice(self._pending, _RECHECKED))
        while self._unread and self._unread[0] not in self._pending:
            self._unread.popleft()
        if not self._unread:
            return
        channel = self._unread.popleft()
        record = Register(self._client, channel).read()
        self._outage = None
        self._next_recheck = time.monotonic() + self._settings.peek_timeout
        if (yield from self._accept_record(channel, record)):
            self._next_recheck = 0.0  # Its notice did not come, so others may be missing too.
        elif late:
            raise TimeoutError("The operation timed out.")
        else:
            self._pending[channel] = self._pending.pop(channel)

    def _accept_notice(self, notice: Notice) -> Iterator[Finished]:
        if notice.channel not in self._pending:
            return
        if notice.body:
            yield from self._accept(*notice)
        else:
            record = Register(self._client, notice.channel).read()
            yield from self._accept_record(notice.channel, record)

    def _accept_record(self, channel: str, record: Record) -> Generator[Finished, None, bool]:
        if not record.body or record.expired(time.time()):
            return False
        return (yield from self._accept(channel, record.sequence, record.body))

    def _accept(self, channel: str, sequence: int, body: bytes) -> Generator[Finished, None, bool]:
        """Pass on a state, and tell whether it is the task's last."""
        meta = self._decode(body)
        ended = meta["status"] in states.READY_STATES
        if self._on_message and (ended or sequence > self._pending[channel]):
            self._pending[channel] = sequence
            self._on_message(meta)
        if ended:
            del self._pending[channel]
            yield channel, meta
        return ended

    def _idle_time(self) -> float:
        wake = min(self._deadline, self._next_recheck, self._next_interval)
        return max(0.0, wake - time.monotonic())

    def _keep_interval(self) -> None:
        if (start := time.monotonic()) >= self._next_interval:
            if self._on_interval:
                self._on_interval()
            # For a chord, Celery's callback reads every unfinished member. Done back to back,
            # that would take the server away from the workers.
            end = time.monotonic()
            self._next_interval = end + max(self._interval, (end - start) * _REST_RATIO)

    def _sit_out(self, error: ConnectionFailed) -> None:
        if self._outage is None:
            logger.warning("Still waiting for results, and trying again: %s", error)
        self._outage = error
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError(f"The operation timed out. {error}") from error
        time.sleep(min(_RECONNECT_PAUSE, left))
