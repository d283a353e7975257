"""Sending notices. One costs as much as the write that it tells of, so a busy writer gathers them.

Only successes are gathered. Nothing outranks one, so it does no harm if another notice overtakes.
"""

import atexit
import logging
import os
import threading
import time

from celery.signals import worker_process_shutdown

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message
from kubemq_celery_common.settings import Settings
from kubemq_celery_common.threads import Background

from ._notices import LARGEST_BODY, Notice, events_of, lone_event

logger = logging.getLogger(__package__)

#: Seconds for which a notice waits for others: if it is urgent, and if not.
_GATHER, _GATHER_LONGER = 0.025, 0.1
#: A caller who waits for each result needs four calls to cause the next. A write that follows
#: sooner than that was waiting already, and this many of those make a writer busy until it rests.
_CALLS_TO_REACT, _BUSY_AFTER = 3, 8


class Announcer:
    """A process's notices on one subject. Any thread may use it."""

    def __init__(self, client: Client, subject: str) -> None:
        self._client, self._subject = client, subject
        self._lock = threading.Lock()  # guards the fields below
        self._gathered: list[Notice] = []
        self._sender: Background | None = None
        self._last_write, self._haste = 0.0, 0
        self._patience = _GATHER

    def tell(self, notice: Notice) -> None:
        self._publish(lone_event(self._subject, _trimmed(notice)))

    def tell_success(self, notice: Notice, write_began: float, *, urgent: bool) -> None:
        """Call this right after the write, which began at that time by the monotonic clock."""
        with self._lock:
            now, idle = time.monotonic(), write_began - self._last_write
            if idle > _GATHER / 2:
                self._haste = 0
            elif self._haste < _BUSY_AFTER:
                hasty = idle < _CALLS_TO_REACT * (now - write_began)
                self._haste = max(self._haste + (1 if hasty else -1), 0)
            self._last_write = now
            if self._haste >= _BUSY_AFTER or not urgent:
                self._patience = _GATHER if urgent else _GATHER_LONGER
                self._gather(_trimmed(notice))
                return
        self.tell(notice)

    def flush(self) -> None:
        """Send what has been gathered, and return when the thread has ended."""
        if sender := self._sender:
            sender.stop()

    def _gather(self, notice: Notice) -> None:
        self._gathered.append(notice)
        if not self._sender:
            self._sender = Background("notices", self._send_gathered, self._lose_sender)
            self._sender.start()

    def _send_gathered(self) -> None:
        """Run for as long as there are notices to send."""
        sender = self._sender
        assert sender
        while True:
            sender.wait(self._patience)
            with self._lock:
                notices, self._gathered = self._gathered, []
                if not notices:
                    self._sender = None
                    return
            for event in events_of(self._subject, notices):
                self._publish(event)

    def _lose_sender(self, error: Exception) -> None:
        logger.error("Waiters will hear late of some results: %r", error)
        self._sender = None

    def _publish(self, event: Message) -> None:
        try:
            self._client.publish(event)
        except KubeMQError as error:
            logger.warning("A state is stored, but its waiters will hear late: %s", error)


def _trimmed(notice: Notice) -> Notice:
    return notice if len(notice.body) <= LARGEST_BODY else notice._replace(body=b"")


_announcers: dict[tuple[int, Settings, str], Announcer] = {}


def announcer_for(client: Client, subject: str) -> Announcer:
    key = (os.getpid(), client.settings, subject)
    return _announcers.get(key) or _announcers.setdefault(key, Announcer(client, subject))


def _flush_all(**_: object) -> None:
    for announcer in list(_announcers.values()):
        announcer.flush()


atexit.register(_flush_all)
# A pool's child ends without running atexit.
worker_process_shutdown.connect(_flush_all)
# gRPC does not survive a fork that is made during another thread's call.
os.register_at_fork(before=_flush_all)
