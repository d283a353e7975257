"""Maintenance's threads. Whoever starts a `Maintenance` owns them, and must call `stop`.

One worker or upkeep at a time leads, and does the fleet's maintenance. Any other consumer looks
only after the queues that it dispatches: it rescues their dead consumers and salvages them.
"""

import contextlib
import json
import time
from collections.abc import Callable

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.messages import Message
from kubemq_celery_common.timings import timings

from .._model.channels import BULLETIN, queue_channel, replies_channel
from .._registry.claims import Claim, Claims
from .._registry.duty import Duty
from .._store.queues import Queues
from .._store.readers import Visitor
from .renewer import Renewer
from .rescuer import Rescuer
from .salvager import Salvage, salvage_claim
from .scheduler import Scheduler

_LEAD = "kombu.maintenance"
#: However short the retention, there are this many looks for old messages in it.
_FEWEST_ROUNDS = 8


class Maintenance:
    def __init__(self, server: Queues, claims: Claims) -> None:
        self._server, self._claims, self._member = server, claims, claims.member
        self._lead: Claim | None = None
        self._is_candidate = False
        self._next_bulletin = 0.0
        self._forwards: dict[str, str] = {}
        self._salvages: dict[str, tuple[Claim, Salvage, Duty]] = {}
        self._rescuer = Rescuer(server, claims, self._is_ours)
        self._looking = Duty("rescuer", self._look_around)
        self._renewing = Duty("renewer", self._renew)
        self._visitor = Visitor(server, claims, lambda: self._looking.stopping)
        self.scheduler = Scheduler(server, claims, lambda: self._lead is not None)

    def start(self) -> None:
        self._looking.start()

    def stand_for_lead(self) -> None:
        """Do the fleet's maintenance whenever no other process does."""
        if not self._is_candidate:
            self._is_candidate = True
            self._member.on_beat.append(self.scheduler.review)
            self.scheduler.duty.start()
            self._renewing.start()
            self._looking.wake()

    def run_once(self) -> None:
        """Instead of `start`, do all that is due. If some of it fails, raise at the end.

        If another process leads and answers, it is doing all of that, and this does nothing.
        """
        duty, self._is_candidate = self._looking, True

        def rescue() -> bool:
            self._rescuer.look(duty)
            return len(self._member.seats()) == 1

        self._until_silence_shows(self._tend_lead)
        if not self._lead:
            return
        Renewer(self._visitor).run(duty)
        self._until_silence_shows(rescue)
        for _, salvage, _ in self._claim_salvages():
            salvage.copy_what_shows(duty)
        self.scheduler.catch_up()
        if error := duty.error or self.scheduler.duty.error:
            raise error

    def interrupt(self) -> None:
        for duty in (self._looking, self._renewing, self.scheduler.duty):
            duty.interrupt()

    def stop(self) -> None:
        """Return once the page that each thread has in hand is dealt with."""
        self.interrupt()
        self._looking.stop()
        self._renewing.stop()
        with contextlib.suppress(KubeMQError):  # Claims that are left go with the seat.
            self._end_salvages(list(self._salvages))
        with contextlib.suppress(KubeMQError):
            self.scheduler.close()
            self._claims.release([self._lead] if self._lead else [])

    def _until_silence_shows(self, is_done: Callable[[], bool]) -> None:
        enough = self._member.echoes + timings.silence / timings.beat + 4
        while not self._looking.stopping:
            is_last_try = self._member.echoes >= enough
            if is_done() or is_last_try:
                return
            self._member.raise_if_failed()
            self._looking.sleep(timings.beat / 2)

    def _is_ours(self, queue: str) -> bool:
        if self._lead or not queue:
            return self._lead is not None
        own_replies = queue == replies_channel(self._member.seat)
        return own_replies or self._claims.holds(queue_channel(queue))

    def _look_around(self, duty: Duty) -> None:
        if not self._member.error:
            self._tend_lead()
            self._rescuer.look(duty)
            self._tend_salvages()
        duty.wait(timings.beat)

    def _tend_lead(self) -> bool:
        if (lead := self._lead) and lead.is_lost:
            self._lead = None
            self._claims.release([lead])
        if self._is_candidate and not self._lead:
            self._lead = self._claims.take([_LEAD], lambda: None).get(_LEAD)
            self.scheduler.review()
        if self._lead:
            self._publish_bulletin()
        return self._lead is not None

    def _publish_bulletin(self) -> None:
        forwards = {e.subject: e.fields[1] for e in self._server.registry.all("forward")}
        if forwards != self._forwards or time.monotonic() >= self._next_bulletin:
            self._server.client.publish(Message(BULLETIN, json.dumps(forwards).encode()))
            self._forwards, self._next_bulletin = forwards, time.monotonic() + self._round

    @property
    def _round(self) -> float:
        return min(timings.rounds, self._server.settings.server_retention / _FEWEST_ROUNDS)

    def _renew(self, duty: Duty) -> None:
        duty.sleep(self._round)
        if self._lead and not (duty.stopping or self._member.error):
            Renewer(self._visitor).run(duty)

    def _tend_salvages(self) -> None:
        running = self._salvages.items()
        self._end_salvages([c for c, (claim, s, _) in running if s.is_over or claim.is_lost])
        for _, _, duty in self._claim_salvages():
            duty.start()

    def _claim_salvages(self) -> list[tuple[Claim, Salvage, Duty]]:
        registry, new = self._server.registry, []
        for record in registry.all("retired"):
            _, queue, own_name, _ = record.fields
            # With no leader, nobody else would look after a journal.
            is_ours = self._is_ours(queue) or not (own_name or self._claims.holder(_LEAD))
            if record.lasting and is_ours and record.subject not in self._salvages:
                subject = salvage_claim(record.subject)
                for claim in self._claims.take([subject], lambda: None).values():
                    latest = registry.one("retired", record.subject) or record
                    salvage = Salvage(self._visitor, latest, claim)
                    salvage.is_over = not latest.lasting
                    self._salvages[record.subject] = claim, salvage, Duty("salvager", salvage.step)
                    new.append(self._salvages[record.subject])
        return new

    def _end_salvages(self, channels: list[str]) -> None:
        ended = [self._salvages.pop(each) for each in channels]
        for _, _, duty in ended:
            duty.interrupt()
        for _, _, duty in ended:
            duty.stop()
        self._claims.release(claim for claim, _, _ in ended)
