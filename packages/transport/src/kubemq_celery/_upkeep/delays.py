"""Moving scheduled messages down their ladders, and at last onto their queues.

Any consumer tends every queue's ladder, so that messages keep ahead of the server's retention while
their own workers are scaled to zero. Consumers take turns, so the cost does not grow with their
number. The server makes every move, so a message is always on exactly one rung or on its queue.
"""

import math
import time
from dataclasses import dataclass

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.messages import Depth
from kubemq_celery_common.unary import Pending

from .._model import envelope as env
from .._model.channels import ALL_LADDERS, ALL_RUNGS, LAST_RUNG, rungs
from .._model.ladder import EARLY_ENOUGH
from .._model.records import Record
from .._store.pager import Pager, largest
from .._store.queues import Queues
from .._store.turn import LONGEST_TURN, Turn
from .._store.walk import turn_at
from .duty import Duty


@dataclass
class _Rung:
    queue: str
    number: int
    #: None if the server cannot tell.
    depth: Depth | None
    #: When the oldest message must move, once a peek has shown it.
    leaves: float = math.inf
    left: int = 0
    size: int = 0
    peek: Pending | None = None


class Mover:
    """Used by one duty."""

    def __init__(self, queues: Queues) -> None:
        self._queues, self._client = queues, queues.client
        self._turns: dict[str, Turn] = {}
        self._rungs: dict[str, _Rung] = {}

    def tend(self, duty: Duty) -> float:
        """Wait for the turn, and use it. Return a time before which no move was found due."""
        if not self._queues.registry.all("delays", wait=False):
            duty.sleep(LONGEST_TURN)
            return math.inf
        turn = self._turn(ALL_LADDERS)
        duty.finish([call := turn.ask(duty.wake)])
        if (duty.stopping and not call.done) or not (token := turn.collect(call)):
            return -math.inf
        try:
            return self._use_turn(duty)
        finally:
            turn.pass_on(token)

    def close(self) -> None:
        for rung in self._rungs.values():
            if rung.peek:
                rung.peek.close()

    def _turn(self, name: str) -> Turn:
        return self._turns.get(name) or self._turns.setdefault(name, turn_at(self._client, name))

    def _use_turn(self, duty: Duty) -> float:
        self._survey(duty)
        ends, earliest = time.monotonic() + LONGEST_TURN, math.inf
        with Pager(self._client, shared=True) as pager:
            while not duty.stopping and (left := ends - time.monotonic()) > 0:
                for rung in self._rungs.values():
                    self._read_head(rung)
                soonest = min((rung.leaves for rung in self._rungs.values()), default=math.inf)
                if (wait := soonest - self._client.now()) > 0:
                    duty.wait(min(left, wait))
                    continue
                with self._turn(ALL_RUNGS).held():
                    self._move_due(duty, pager, ends)
                earliest = min(earliest, soonest)
        return earliest

    def _move_due(self, duty: Duty, pager: Pager, ends: float) -> None:
        """Move one page of each rung in rotation, so that a crowd on one holds up no other."""
        for channel, rung in list(self._rungs.items()):
            if rung.leaves <= self._client.now() and not duty.stopping:
                self._rungs[channel] = self._rungs.pop(channel)
                self._move_page(duty, pager, channel, rung)
                if time.monotonic() > ends:
                    return

    def _survey(self, duty: Duty) -> None:
        """Find the rungs that have messages, and start a peek at each whose head is not known."""
        queues = [record.subject for record in self._queues.registry.all("delays")]
        names = {
            name: (each, n) for each in queues for n, name in enumerate(rungs(each), LAST_RUNG)
        }
        depths = self._client.depths(list(names))
        known, self._rungs = self._rungs, {}
        for channel in {**known, **names}:
            if channel not in names or ((depth := depths.get(channel)) and not depth.waiting):
                continue
            rung = known.get(channel)
            # On a slow server, a peek can outlast the turn that began it.
            if not (
                rung and (rung.peek or rung.leaves < math.inf) and _same_head(rung.depth, depth)
            ):
                rung = _Rung(*names[channel], depth)
                rung.peek = self._client.watch(channel, LONGEST_TURN, duty.wake)
            elif depth and rung.depth:
                rung.left += depth.last_sequence - rung.depth.last_sequence
            rung.depth, self._rungs[channel] = depth, rung
            if rung.leaves < math.inf:
                self._queues.registry.offer(Record("delays", rung.queue))

    def _read_head(self, rung: _Rung) -> None:
        if rung.peek and rung.peek.done:
            call, rung.peek = rung.peek, None
            if head := call.result():
                rung.leaves = self._queues.ladders.leaves_at(rung.number, head)
                rung.size, rung.left = len(head.body), 1
                if depth := rung.depth:
                    rung.left = min(depth.waiting, depth.last_sequence - head.sequence + 1)
                    if rung.number == LAST_RUNG and depth.waiting == 1:
                        # With nothing behind it to hold up, it need not go round.
                        due = min(
                            env.number(head, env.DUE),
                            head.timestamp + self._queues.ladders.shape.native,
                        )
                        rung.leaves = due - EARLY_ENOUGH

    def _move_page(self, duty: Duty, pager: Pager, channel: str, rung: _Rung) -> None:
        """Moving a page's messages before their wait is over does no harm."""
        ladders, rung.leaves = self._queues.ladders, math.inf
        try:
            with pager.take(channel, rung.left, rung.size) as page:
                ladders.move_down(rung.queue, page)
        except KubeMQError as error:
            duty.report(error)
            return
        rung.left -= page.asked
        if depth := rung.depth:
            rung.depth = depth._replace(waiting=depth.waiting - len(page.messages))
        # With no count to go by, the next Get waits for a message, but not beyond the turn.
        if len(page.messages) == page.asked and (rung.left > 0 or not depth):
            rung.leaves = ladders.leaves_at(rung.number, page.messages[-1])
            rung.size = largest(page.messages)


def _same_head(before: Depth | None, now: Depth | None) -> bool:
    if not (before and now):
        return False
    if before.waiting == 1:  # A message that was alone may have been left for longer.
        return before == now
    return before.last_sequence - before.waiting == now.last_sequence - now.waiting
