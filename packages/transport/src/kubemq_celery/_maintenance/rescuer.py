"""Finding processes that have died, and returning their messages to the queues.

A process is dead when the server no longer has its subscription. Silence only says when to ask, so
a process that is blocked or suspended keeps its messages for as long as its connection lasts.
"""

import logging
import random
import time
from collections.abc import Callable

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.reader import Stranding
from kubemq_celery_common.timings import timings

from .._journal.replay import JournalReader, Returner, replay
from .._model.channels import earlier_journal_channel, journal_channel
from .._model.records import Record
from .._registry.claims import Claim, Claims
from .._registry.duty import Duty
from .._registry.member import GONE
from .._store.queues import Queues

logger = logging.getLogger(__name__)


class Rescuer:
    """Used by one duty. `is_ours` says whether to look after a queue, or with "" after all."""

    def __init__(self, server: Queues, claims: Claims, is_ours: Callable[[str], bool]) -> None:
        self._server, self._claims, self._is_ours = server, claims, is_ours
        self._member, self._registry = claims.member, server.registry
        self._not_before: dict[str, float] = {}
        #: The seats whose journals could not be emptied yet. Their claims keep them on record.
        self._unfinished: dict[int, Claim] = {}
        self._reported: set[str] = set()
        # What cut this process off has probably cut off others too, through no fault of a task.
        self._blames_from = time.monotonic() + timings.again * self._member.inherits

    def look(self, duty: Duty) -> None:
        now = time.monotonic()
        self._not_before = {key: at for key, at in self._not_before.items() if at > now}
        for seat, record in self._member.seats().items():
            if seat != self._member.seat and record.subject not in self._not_before:
                self._try(duty, record.subject, self._look_at, seat, record)
        for lease in self._registry.all("lease"):
            if self._is_ours(lease.fields[0]) and repr(lease) not in self._not_before:
                self._try(duty, repr(lease), self._empty_earlier_journal, lease)

    def _try(self, duty: Duty, key: str, step: Callable[..., bool], *arguments: object) -> None:
        try:
            is_fine = duty.stopping or step(*arguments)
        except KubeMQError as error:
            duty.report(error)
            self._not_before[key] = time.monotonic() + timings.pause
        else:
            if not is_fine:  # Two that ask about one process at once would take each other for it.
                self._not_before[key] = time.monotonic() + timings.again * random.uniform(0.5, 1)

    def _look_at(self, seat: int, record: Record) -> bool:
        """Return False if the seat is to be left alone for a while."""
        holder, serves = record.fields[1], self._registry.find("serves", str(seat))
        if seat not in self._unfinished:
            if not (self._is_ours("") or any(self._is_ours(each.fields[0]) for each in serves)):
                return True
            if not self._member.is_silent(holder):
                return True
            if not holder.endswith(GONE) and self._member.is_connected(holder):
                return False
            if not (claim := self._claims.take_from(record)):
                return True
            self._unfinished[seat] = claim
        claim = self._unfinished[seat]
        is_own = holder == self._member.address
        crashed = not (is_own or holder.endswith(GONE)) and time.monotonic() > self._blames_from
        # A process that never had a consumer has no journal, and a look would make one.
        if serves and not claim.is_lost and not self._empty(claim, journal_channel(seat), crashed):
            return False
        if not claim.is_lost:
            self._registry.remove(*serves)
        self._claims.release([self._unfinished.pop(seat)])
        return True

    def _empty_earlier_journal(self, lease: Record) -> bool:
        """Earlier releases had a journal for each lease and queue."""
        channel = earlier_journal_channel(queue := lease.fields[0], lease.subject)
        claims = self._claims.take([channel], lambda: None)
        try:
            if is_empty := bool(claims) and self._empty(claims[channel], channel, False, queue):
                self._registry.remove(lease)
        finally:
            self._claims.release(claims.values())
        return is_empty

    def _empty(self, claim: Claim, channel: str, crashed: bool, queue: str = "") -> bool:
        if self._registry.one("retired", channel):
            return True
        reader = JournalReader(self._server, channel, claim.confirm, queue)
        returner = Returner(self._server, queue)
        try:
            is_empty = replay(self._server, reader, returner, crashed=crashed)
        except Stranding:
            return True  # The salvager takes it from here.
        finally:
            reader.close()
        for name in returner.refusals.keys() - self._reported:
            self._reported.add(name)
            logger.error(
                "A lost consumer's message %r stays on %r, and will be tried again: %s",
                name,
                channel,
                returner.refusals[name],
            )
        return is_empty
