"""Moving scheduled messages down their ladders, and at last onto their queues.

One process tends every queue's ladder, so that messages keep ahead of the server's retention while
their own workers are scaled to zero. Each rung is in the order of leaving, so only its head
matters.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reader import PAGE
from kubemq_celery_common.timings import timings

from .._model import envelope as env
from .._model.records import Record
from .._model.settings import TransportSettings
from .._registry.claims import Claim, Claims
from .._registry.duty import Duty
from .._store.queues import Queues
from .._store.readers import QueueReader, close_all, visit


@dataclass
class _Rung:
    number: int
    claim: Claim
    reader: QueueReader


class Scheduler:
    """One thread at a time works on the rungs, under `_lock`."""

    def __init__(self, server: Queues, claims: Claims, is_on: Callable[[], bool]) -> None:
        self._server, self._claims, self._is_on = server, claims, is_on
        self._rungs: dict[str, _Rung] = {}
        self._lock = threading.Lock()
        self._claims_are_due = True
        self.duty = Duty("scheduler", self._step)

    def review(self) -> None:
        """From any thread, have it look at which rungs it should be tending."""
        self._claims_are_due = True
        self.duty.wake()

    def catch_up(self) -> float:
        """From any thread, move all that is due by now. Return when the next move is."""
        while True:
            self._server.registry.catch_up()
            with self._lock:
                self._claims_are_due = True
                moved, soonest = self._move(sure=True)
            if not moved:
                return soonest

    def stand_in(self) -> None:
        """Instead of running, borrow every rung from whoever tends it, and move all that is due.

        It has all of them before it moves any message, so that no other move is half done.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(self._rungs.clear)
            moved = True
            while moved:
                self._server.registry.catch_up()
                for channel, (queue, number) in self._wanted().items():
                    if channel not in self._rungs:
                        claim = stack.enter_context(self._claims.borrow(channel))
                        reader = QueueReader(self._server, queue, channel, claim.confirm)
                        stack.callback(close_all, [reader])
                        self._rungs[channel] = _Rung(number, claim, reader)
                moved = sum(self._move_page(rung, True) for rung in self._rungs.values()) > 0

    def close(self) -> None:
        self.duty.stop()
        with self._lock:
            self._give_up(list(self._rungs))

    def _step(self, duty: Duty) -> None:
        with self._lock:
            moved, soonest = self._move(sure=False)
        if not moved:
            duty.wait(
                min(soonest - self._server.client.now(), timings.beat) if self._rungs else None
            )

    def _move(self, *, sure: bool) -> tuple[bool, float]:
        """Move one page of each rung that is due, so that a crowd on one holds up no other."""
        if self._claims_are_due:
            self._claims_are_due = False
            self._tend_claims()
        moved, soonest = False, math.inf
        for rung in self._rungs.values():
            try:
                moved |= not self.duty.stopping and self._move_page(rung, sure)
            except KubeMQError as error:
                self.duty.report(error)
                soonest = min(soonest, self._server.client.now() + timings.beat)
            else:
                if head := rung.reader.head:
                    soonest = min(soonest, self._leaves_at(rung, head))
        return moved, soonest

    def _move_page(self, rung: _Rung, sure: bool) -> bool:
        reader, now = rung.reader, self._server.client.now()
        if reader.head and self._leaves_at(rung, reader.head) > now:
            return False
        page = reader.peek() if sure else reader.poll(PAGE, self.duty.wake)
        due = list(itertools.takewhile(lambda each: self._leaves_at(rung, each) <= now, page))
        if page:
            self._server.registry.offer(Record("uses", reader.queue, (reader.own_name,)))
        if due:
            rung.claim.confirm()
            self._server.send(self._server.ladders.moved_down(reader.queue, due))
            reader.remove(due)
            reader.finish()
        reader.record_pads()
        return bool(due)

    def _leaves_at(self, rung: _Rung, message: Message) -> float:
        due = env.number(message, env.DUE)
        return self._server.ladders.shape.leaves_at(rung.number, message.timestamp, due)

    def _wanted(self) -> dict[str, tuple[str, int]]:
        """Return the channel of each rung that it should tend, with its queue and its number."""
        server = self._server
        queues = server.with_ladders() if self._is_on() else set()
        return {c: (queue, n) for queue in queues for c, n in server.rungs(queue).items()}

    def _tend_claims(self) -> None:
        server, wanted = self._server, self._wanted()
        self._give_up(
            [
                channel
                for channel, rung in self._rungs.items()
                if channel not in wanted
                or rung.claim.wanted_by
                or rung.claim.is_lost
                or rung.reader.is_outdated
            ]
        )
        claims = self._claims.take(wanted.keys() - self._rungs.keys(), self.review)
        try:
            for channel, claim in claims.items():
                queue, number = wanted[channel]
                reader = QueueReader(server, queue, channel, claim.confirm)
                self._rungs[channel] = _Rung(number, claim, reader)
        finally:
            self._claims.release(claims[each] for each in claims.keys() - self._rungs.keys())

    def _give_up(self, channels: list[str]) -> None:
        rungs = [self._rungs.pop(each) for each in channels]
        close_all(each.reader for each in rungs)
        self._claims.release(each.claim for each in rungs)


def move_what_is_due(settings: TransportSettings) -> None:
    """Move all that is due now, whichever process leads. pytest-kubemq calls this to skip time."""
    with visit(server := Queues(settings)) as visitor:
        Scheduler(server, visitor.claims, lambda: True).stand_in()
