"""The one thread that takes messages from all of a channel's queues, as the window allows.

Other threads only post to `_mail`. Everything else here belongs to the reader's thread.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from kubemq_celery_common.errors import TimedOut
from kubemq_celery_common.threads import Background

from .._model.channels import queue_channel
from .._model.routing import QueueSpec
from .._store.depth import Gauge
from .._store.pager import Pager, largest
from .._store.queues import Queues
from .._store.turn import Turn
from .deliveries import Deliveries
from .intake import Intake
from .source import Source

#: About what a turn takes. On a backlog, it is worth waiting this long for more room.
_GATHER = 0.005
#: Consumers that settled everything within this time are offered the next page as it is. Moving
#: it and passing the turn on would take about as long.
_QUICK = 0.015
#: The same while no other consumer wants the turn. Tasks that store a result need this much.
_QUICK_ALONE = 0.06
#: How long other queues and lower priorities wait for a turn that was asked for on a backlog.
_AWAIT_TURN = 0.05


class Reader:
    def __init__(
        self,
        queues: Queues,
        deliveries: Deliveries,
        intake: Intake,
        server_started: int,
        on_death: Callable[[Exception], None],
    ) -> None:
        self._queues, self._deliveries, self._intake = queues, deliveries, intake
        self._server_started = server_started
        self._gauge = Gauge(queues.client, lambda: list(self.idle_since()))
        self._pager = Pager(queues.client, shared=True)
        self._mail: deque[Callable[[], None]] = deque()
        self._sources: dict[tuple[str, int], Source] = {}
        #: Those in backlog, which get their turns one at a time and in this order.
        self._line: list[Source] = []
        self._awaited: tuple[Source, float] | None = None
        self._gather_until: float | None = None
        self._caught_up: list[threading.Event] = []
        self._thread = Background("reader", self._run, on_death)
        deliveries.on_room = self._thread.wake
        self._thread.start()

    def read(self, queue: QueueSpec, acks: bool) -> threading.Event:
        """Start on a queue. The event is set when the room or the known messages are used up."""
        self._post(partial(self._open, queue, acks, caught_up := threading.Event()))
        return caught_up

    def widen(self, queue: QueueSpec) -> None:
        """Read more priority levels of a queue, if it is still being read."""
        self._post(partial(self._widen, queue))

    def cancel(self, queue: str) -> None:
        self._post(partial(self._close, queue))

    def idle_since(self) -> dict[str, float | None]:
        return {each.channel: each.idle_since for each in self._sources.copy().values()}

    def stop(self) -> None:
        self._thread.stop()

    def _post(self, job: Callable[[], None]) -> None:
        self._mail.append(job)
        self._thread.wake()

    def _run(self) -> None:
        try:
            while not self._thread.stopping:
                while self._mail and not self._thread.stopping:
                    self._mail.popleft()()
                pause = self._ask_for_next()
                if not self._mail:
                    self._thread.wait(pause)
            self._leave_all()
        finally:
            self._pager.close()
            for source in self._sources.values():
                source.hang_up()

    # Consumers

    def _open(self, queue: QueueSpec, acks: bool, caught_up: threading.Event) -> None:
        self._caught_up.append(caught_up)
        sources = [self._source(queue, level) for level in queue.levels]
        # Learn of every level before any is read, or a lower one could get in first.
        found = self._queues.survey(each.channel for each in sources) if queue.max_priority else {}
        for source in sources:
            source.queue, source.acks = queue, acks
            if not source.waiting and source not in self._line:
                self._line.append(source) if found.get(source.channel) else source.watch()

    def _widen(self, queue: QueueSpec) -> None:
        if (base := self._sources.get((queue.name, 0))) and base.acks is not None:
            self._open(queue, base.acks, threading.Event())

    def _close(self, queue: str) -> None:
        for source in [each for each in self._sources.values() if each.queue.name == queue]:
            source.acks = None
            self._drop(source)

    def _source(self, queue: QueueSpec, level: int) -> Source:
        if (queue.name, level) not in self._sources:
            client = self._queues.client
            turn = Turn(client, queue_channel(queue.name, level), self._server_started)
            self._sources[queue.name, level] = Source(
                client, self._gauge, turn, queue, level, self._on_done
            )
        return self._sources[queue.name, level]

    def _drop(self, source: Source) -> None:
        self._line = [each for each in self._line if each is not source]
        self._stop_awaiting(source)
        source.leave()
        if not source.waiting and self._sources.get((source.queue.name, source.level)) is source:
            del self._sources[source.queue.name, source.level]

    def _leave_all(self) -> None:
        """Pass on every token that we hold, or that is about to reach us."""
        sources, until = list(self._sources.values()), time.monotonic() + _AWAIT_TURN
        for source in sources:
            source.acks = None
            source.leave()
        for source in sources:
            source.wait(until - time.monotonic())
            source.advance()
            source.leave()

    # Turns

    def _on_done(self, source: Source) -> None:
        self._post(partial(self._advance, source))

    def _advance(self, source: Source) -> None:
        if not source.waiting:
            return  # It was hung up.
        source.advance()
        if source.acks is None:
            self._drop(source)
        elif source.token and source.waiting:
            self._pager.prepare()
        elif not source.waiting:
            self._stop_awaiting(source)
            if source.token and not self._is_outranked(source):
                self._take(source)
            if source.token and not source.token.waiting and time.monotonic() < source.keep_until:
                source.linger()
            else:
                source.pass_turn()
                self._line.append(source) if source.backlog else source.ask()

    def _ask_for_next(self) -> float | None:
        """Ask for the turn of the next channel in backlog, or return how long to wait."""
        now = time.monotonic()
        if self._awaited and now < self._awaited[1]:
            return self._awaited[1] - now
        self._awaited = None
        # A consumer that does not ack has room whenever one that acks has.
        for acks in sorted({bool(each.acks) for each in self._line}, reverse=True):
            if not self._deliveries.has_room(acks, worthwhile=False):
                continue
            self._gather_until = self._gather_until or now + _GATHER
            if now < self._gather_until and not self._deliveries.has_room(acks, worthwhile=True):
                return self._gather_until - now
            fits = (each for each in self._line if acks or not each.acks)
            source = next(each for each in fits if not self._is_outranked(each))
            self._line.remove(source)
            self._awaited, self._gather_until = (source, now + _AWAIT_TURN), None
            source.ask()
            return _AWAIT_TURN
        while self._caught_up:
            self._caught_up.pop().set()
        return None

    def _stop_awaiting(self, source: Source) -> None:
        if self._awaited and self._awaited[0] is source:
            self._awaited = None

    def _is_outranked(self, source: Source) -> bool:
        if not source.queue.max_priority:
            return False
        rivals = [*self._line, self._awaited[0]] if self._awaited else self._line
        return any(e.queue.name == source.queue.name and e.level > source.level for e in rivals)

    def _take(self, source: Source) -> None:
        """Use a turn."""
        deliveries, token, acks = self._deliveries, source.token, bool(source.acks)
        if not (token and (room := deliveries.room(acks))):
            return
        journal = self._intake.journal(source.queue) if acks else None
        # Our own other queues would wait for a slow offer, just as other consumers would.
        keep_until = 0.0 if self._line or self._awaited else source.keep_until
        quick = deliveries.slowest() < _patience(keep_until)
        known, token.waiting = token.waiting, 0
        count = min(known, self._queues.settings.max_batch_size if quick else room)
        try:
            with self._pager.take(source.channel, count, token.size) as page:
                if quick:
                    with self._intake.offer(source.queue, page, journal):
                        self._wait_for_offer(keep_until)
                else:
                    self._intake.admit(source.queue, page, journal)
        except TimedOut:
            return  # The server took the page back. The keeper looks for any that were moved.
        if len(page.messages) == page.asked:
            token.waiting, token.size = known - page.asked + page.left, largest(page.messages)

    def _wait_for_offer(self, keep_until: float) -> None:
        """Wait while consumers get through an offer quickly, and nothing else needs the thread."""
        while not (self._mail or self._thread.stopping):
            since = self._deliveries.offer_stuck_since()
            if since is None or (left := since + _patience(keep_until) - time.monotonic()) <= 0:
                return
            self._thread.wait(left)


def _patience(keep_until: float) -> float:
    return _QUICK_ALONE if time.monotonic() < keep_until else _QUICK
