"""One holder at a time. Waiters queue in the log, and each renews its place on a thread."""

import contextlib
import functools
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from kubemq_celery_common import ConnectionFailed, KubeMQError, values
from kubemq_celery_common.threads import Background
from kubemq_celery_common.timings import timings

from .._format import tickets
from .._format.entries import new_id
from .._format.notices import Notice
from .store import Store, may_pass, store_of

logger = logging.getLogger(__package__)

T = TypeVar("T")

#: A lease is renewed this many times before it would end.
_RENEWALS = 5

# The monotonic clock stands still while a Linux machine sleeps, but the server's does not.
_clock: Callable[[], float] = (
    functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
    if hasattr(time, "CLOCK_BOOTTIME")
    else time.monotonic
)


class LockLost(KubeMQError):
    """The lock lapsed inside its block, so another process may have held it meanwhile."""


class Grant:
    """A ticket in a lock's queue. `lock` gives it out once it has reached the front."""

    def __init__(self, store: Store, key: str) -> None:
        #: The fencing number. Each grant of a key has a higher one than the grant before.
        self.fence = 0
        self._store, self._key, self._claimant = store, key, new_id()
        self._pid, self._lease = os.getpid(), timings.lock
        # Once it has started, only the thread moves the end, and only while that lies ahead.
        self._ends, self._lapsed = _clock() + self._lease, False
        self._ends_on_server = math.inf
        self._thread = Background(
            "lock", self._keep_up, lambda error: logger.error("A lock lapses: %r", error)
        )

    @property
    def held(self) -> bool:
        """Whether this process still has the lock. Once false, it stays so."""
        if _clock() >= self._ends:
            self._lapsed = True
        return not self._lapsed and self._pid == os.getpid()

    def _read_ahead(self) -> dict[str, tickets.Ticket]:
        """Join the queue if need be, and return the tickets that come first."""
        store = self._store
        if not self.fence:
            store.write(tickets.claim(self._key, self._claimant, self._lease))
        others = _queue(store, self._key)
        mine = others.pop(self._claimant, None)
        # Equal numbers mean that the server's clock was set back. Neither can be trusted.
        if not mine or any(each.number == mine.number for each in others.values()):
            self._lapsed = True
        elif not self.fence:
            self.fence, self._ends_on_server = mine.number, mine.ends
            self._thread.start()
        return {who: each for who, each in others.items() if each.number < self.fence}

    def _keep_up(self) -> None:
        self._thread.wait(self._ends - _clock() - self._lease * (1 - 1 / _RENEWALS))
        while self.held and not self._thread.stopping:
            began = _clock()
            try:
                now = self._store.now()
                self._store.log.append(
                    tickets.claim(self._key, self._claimant, self._lease, self.fence)
                )
                # Our own clock may have stood still, as in a virtual machine that was paused.
                if self._store.now() >= self._ends_on_server:
                    self._lapsed = True
            except KubeMQError as error:
                logger.warning("Could not renew a lock, and will try again: %s", error)
                self._thread.wait(self._lease / _RENEWALS / 4)
                continue
            if self.held:
                self._ends, self._ends_on_server = began + self._lease, now + self._lease
            self._store.log.tidy(self._key)
            self._thread.wait(self._lease / _RENEWALS)

    def _withdraw(self, *, insist: bool) -> None:
        self._lapsed = True
        self._thread.interrupt()  # A renewal that is under way cannot undo the withdrawal.
        entry = tickets.withdrawal(self._key, self._claimant)
        if insist:
            self._store.insist(entry, "A lock could not be released, and will lapse instead")
        with contextlib.suppress(KubeMQError):  # The ticket then lapses.
            if not insist:
                self._store.write(entry)
            self._store.tell(Notice(self._key, self._claimant, False, b""))


class Contender:
    """Waits for a lock, one look at a time. One thread may use it.

    Many readers slow a shard down, so a waiter reads the queue once and then hears who leaves it.
    It reads again only when a ticket may have lapsed, or a notice may have been lost.
    """

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key
        self._grant: Grant | None = None
        self._ahead: dict[str, tickets.Ticket] = {}
        self._heard: queue.Queue[Notice | None] = queue.Queue()
        self._news = threading.Event()
        self._read_at = -math.inf

    @property
    def pause(self) -> float:
        """Seconds until the queue has to be read again."""
        if not self._ahead:
            return 0.0
        # Only the first in line is in a hurry.
        silence = self._read_at + len(self._ahead) * timings.lock / _RENEWALS - time.monotonic()
        lapse = max(each.ends for each in self._ahead.values()) - self._store.now()
        return max(min(silence, lapse), 0.0)

    def look(self) -> Grant | None:
        """Return the lock if it is ours now. After an error, the next look may start afresh."""
        if not (grant := self._grant):
            grant = self._grant = Grant(self._store, self._key)
            self._store.listener.join(self._hear, [self._key])
        try:
            if not grant.fence:
                self._read(grant)
            self._strike_out()
            while self._ahead and grant.held and not self.pause:
                self._store.listener.connect()
                self._read(grant)
                self._strike_out()
        except KubeMQError:
            if not (grant.fence and grant.held):
                self.close()
            raise
        if not grant.held:
            self.close()
            raise ConnectionFailed(
                "A place in a lock's queue lapsed, as it was not renewed in time"
            )
        return None if self._ahead else grant

    def close(self, *, insist: bool = False) -> None:
        """Leave the queue, or release the lock. A later look joins the queue again."""
        grant, self._grant = self._grant, None
        if grant and grant._pid == os.getpid():
            self._store.listener.leave(self._hear)
            grant._withdraw(insist=insist)

    def wait(self, attempt: Callable[[], T | None], timeout: float) -> T | None:
        """Repeat an attempt until it gives something. Raise if the server failed the last one."""
        deadline, failing = time.monotonic() + timeout, False
        while True:
            self._news.clear()
            try:
                if (outcome := attempt()) is not None or time.monotonic() >= deadline:
                    return outcome
                failing, pause = False, self.pause
            except KubeMQError as error:
                if not may_pass(error) or time.monotonic() >= deadline:
                    raise
                if not failing:
                    logger.warning("Waiting for KubeMQ in order to take a lock: %s", error)
                failing, pause = True, timings.lock / 10
            self._news.wait(max(min(pause, deadline - time.monotonic()), 0))

    def _read(self, grant: Grant) -> None:
        hearing = self._store.listener.active
        self._ahead = grant._read_ahead()
        self._read_at = time.monotonic() if hearing else -math.inf

    def _hear(self, notice: Notice | None) -> None:
        self._heard.put(notice)
        self._news.set()

    def _strike_out(self) -> None:
        """No ticket can get ahead of ours, so those that leave are all that we need to know."""
        for _ in range(self._heard.qsize()):
            if notice := self._heard.get():
                self._ahead.pop(notice.version, None)
            else:
                self._read_at = -math.inf


@contextlib.contextmanager
def lock(app: Any, key: str, timeout: float | None = None) -> Iterator[Grant]:
    """Hold `key` for the length of the block, against all processes that use the app's server.

    It waits up to `timeout` seconds and then raises `TimeoutError`. 0 tries once, and None waits
    for ever. Leaving the block raises `LockLost` if the lock lapsed inside it.
    """
    if not isinstance(key, str):
        raise TypeError(f"A lock's key must be a string, not {key!r}")
    try:
        seconds = math.inf if timeout in (None, math.inf) else values.seconds(timeout)
    except ValueError as expected:
        raise ValueError(f"A lock's timeout must be None or {expected}, not {timeout!r}") from None
    store, pid = store_of(app), os.getpid()
    contender, grant = Contender(store, name := store.key("lock", key)), None
    try:
        # Tickets that were never going to wait would only stand in each other's way.
        if seconds or not _queue(store, name):
            grant = contender.wait(contender.look, seconds)
        if not grant:
            raise TimeoutError(f"The lock {key!r} was not free within {seconds:g} s")
        yield grant
        if not grant.held and pid == os.getpid():
            raise LockLost(
                f"The lock {key!r} lapsed while it was held, as this process was stalled or could "
                "not reach KubeMQ. Another process may have held it meanwhile."
            )
    finally:
        contender.close(insist=bool(grant and grant.held))


def _queue(store: Store, key: str) -> dict[str, tickets.Ticket]:
    now = store.now()  # Taken first, so that any renewal that came in time is in the read.
    return tickets.standing(store.read(key, now - tickets.LONGEST_LEASE), now)
