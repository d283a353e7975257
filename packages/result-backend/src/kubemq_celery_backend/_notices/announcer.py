"""Sending notices. One costs as much as a write, so a busy writer gathers them."""

import atexit
import contextlib
import logging
import os
import threading
import time

from celery.signals import worker_process_shutdown

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.client import Client
from kubemq_celery_common.settings import Settings
from kubemq_celery_common.threads import Background

from .._format.notices import LARGEST_BODY, Notice, events_of

logger = logging.getLogger(__package__)

#: Seconds for which a notice waits for others: if it is urgent, and if not.
_GATHER, _GATHER_LONGER = 0.025, 0.1
#: A caller who waits for each result needs four calls to cause the next. A write that follows
#: sooner than that was waiting already, and this many of those make a writer busy until it rests.
_CALLS_TO_REACT, _BUSY_AFTER = 3, 8
#: A busy writer's urgent notices wait for this share of the time that it has been busy, within the
#: two limits above. If its callers are waiting for those notices, it soon rests and begins anew.
_SHARE_OF_BUSY_TIME = 0.1


class Announcer:
    """A process's notices on one channel, which go out in order. Any thread may use it."""

    def __init__(self, client: Client, channel: str) -> None:
        self._client, self._channel = client, channel
        #: Held by the thread during its calls.
        self._sending = threading.Lock()
        self._lock = threading.Lock()  # guards the fields below
        self._gathered: list[Notice] = []
        self._sender: Background | None = None
        self._last_write, self._rested, self._haste = 0.0, 0.0, 0
        self._patience = _GATHER

    def tell(self, notice: Notice, write_began: float, *, urgent: bool) -> None:
        """Call this right after the write, which began at that time by the monotonic clock."""
        if len(notice.body) > LARGEST_BODY:
            notice = notice._replace(body=b"")
        with self._lock:
            now, idle = time.monotonic(), write_began - self._last_write
            if idle > _GATHER / 2:
                self._rested, self._haste = now, 0
            elif self._haste < _BUSY_AFTER and (notice.final or not notice.body):
                hasty = idle < _CALLS_TO_REACT * (now - write_began)
                self._haste = max(self._haste + (1 if hasty else -1), 0)
            self._last_write = now
            busy = self._haste >= _BUSY_AFTER
            if busy or not urgent or self._gathered:
                earned = max((now - self._rested) * _SHARE_OF_BUSY_TIME, _GATHER)
                self._patience = min(earned, _GATHER_LONGER) if urgent else _GATHER_LONGER
                self._gather(notice, hurry=urgent and not busy)
                return
            behind = self._sender
        # A notice that the thread is sending just now must not be overtaken.
        with self._sending if behind else contextlib.nullcontext():
            self._publish([notice])

    def warn(self, notice: Notice) -> None:
        """Send a notice at once, ahead of its write and of any that have been gathered."""
        self._publish([notice])

    def note_work(self) -> None:
        """Say that the writer has not been resting since its last write."""
        with self._lock:
            self._last_write = time.monotonic()

    def flush(self) -> None:
        """Send what has been gathered, and return when the thread has ended."""
        if sender := self._sender:
            sender.stop()

    def _gather(self, notice: Notice, *, hurry: bool) -> None:
        self._gathered.append(notice)
        if not self._sender:
            self._sender = Background("notices", self._send_gathered, self._lose_sender)
            self._sender.start()
        if hurry:
            self._sender.wake()

    def _send_gathered(self) -> None:
        """Run for as long as there are notices to send."""
        sender = self._sender
        assert sender
        while True:
            sender.wait(self._patience)
            with self._sending:
                with self._lock:
                    notices, self._gathered = self._gathered, []
                    if not notices:
                        self._sender = None
                        return
                self._publish(notices)

    def _lose_sender(self, error: Exception) -> None:
        logger.error("Waiters will hear late of some results: %r", error)
        self._sender = None

    def _publish(self, notices: list[Notice]) -> None:
        try:
            for event in events_of(self._channel, notices):
                self._client.publish(event)
        except KubeMQError as error:
            logger.warning("A state is stored, but its waiters will hear late: %s", error)


_announcers: dict[tuple[int, Settings, str], Announcer] = {}


def announcer_for(client: Client, channel: str) -> Announcer:
    key = (os.getpid(), client.settings, channel)
    return _announcers.get(key) or _announcers.setdefault(key, Announcer(client, channel))


def _own_announcers() -> list[Announcer]:
    return [each for key, each in list(_announcers.items()) if key[0] == os.getpid()]


def _flush_all(**_: object) -> None:
    for announcer in _own_announcers():
        announcer.flush()


atexit.register(_flush_all)
# A pool's child ends without running atexit.
worker_process_shutdown.connect(_flush_all)
