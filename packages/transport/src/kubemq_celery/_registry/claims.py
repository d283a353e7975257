"""Claims: the right of one process at a time to read a channel, or to do a job.

A claim is a numbered record, so the registry's log decides who gets it. Its holder keeps it until
it hands it over or falls silent. A holder that may have seemed silent claims again before it acts.

Any thread may use `Claims`. Its lock guards the two tables, and no I/O happens under it.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from kubemq_celery_common import ConnectionFailed, Refused
from kubemq_celery_common.timings import timings

from .._model.channels import seat_channel
from .._model.records import Record
from .member import Member


class ClaimLost(ConnectionFailed):
    """Another process took over while this one was not answering."""


class Claim:
    """Used by one thread at a time, which must release it."""

    def __init__(self, member: Member, record: Record, wake: Callable[[], None]) -> None:
        self._member, self.record, self.wake = member, record, wake
        self._lapses = member.lapses
        #: The address of a process that has asked to borrow it.
        self.wanted_by = ""

    @property
    def is_lost(self) -> bool:
        return self._member.registry.one("claim", self.record.subject) != self.record

    def confirm(self) -> None:
        """Return only if no other process can be acting on this claim."""
        member, registry = self._member, self._member.registry
        member.wait_until_heard()
        if (lapses := member.lapses) != self._lapses and not self.is_lost:
            registry.release(self.record)
            self.record = self.followed_by(member.address)
            if registry.contest(self.record):
                registry.keep(self.record)
            self._lapses = lapses
            return self.confirm()
        if self.is_lost:
            raise ClaimLost(f"Another process has taken over {self.record.subject!r}")

    def followed_by(self, holder: str) -> Record:
        return self.record._replace(fields=(self.record.fields[0] + 1, holder))


class Claims:
    def __init__(self, member: Member) -> None:
        self.member, self._registry = member, member.registry
        self._lock = threading.Lock()
        self._held: dict[str, Claim] = {}
        #: What a thread of this process is waiting to borrow, which no other may take.
        self._awaited: Counter[str] = Counter()
        #: Claims that name this member, and that nothing in it has taken up since then.
        self._unused: dict[Record, float] = {}
        self._changed = threading.Event()
        member.handlers["lend"] = self._on_request
        member.on_beat.append(self._changed.set)
        member.on_beat.append(self._free_unused)

    def holder(self, subject: str) -> str:
        record = self._registry.one("claim", subject)
        return str(record.fields[1]) if record else ""

    def holds(self, subject: str) -> bool:
        return subject in self._held

    def take(self, subjects: Iterable[str], wake: Callable[[], None]) -> dict[str, Claim]:
        """Claim those that are free or whose holders are silent. `wake` tells of a borrower."""
        return self._take([each for each in subjects if not self._awaited[each]], wake)

    def take_from(self, record: Record) -> Claim | None:
        """Claim what this record gives to another, unless it has changed hands since."""
        number = record.fields[0] + 1
        next_record = record._replace(fields=(number, self.member.address))
        return self._contest([next_record], lambda: None).get(record.subject)

    def release(self, claims: Iterable[Claim], to: str = "") -> None:
        """Hand claims to their borrowers, or else to that address, or else to nobody."""
        claims = list(claims)
        try:
            self._registry.release(*(each.record for each in claims))
            if not self.member.error:
                self._registry.contest(*(each.followed_by(each.wanted_by or to) for each in claims))
        finally:
            with self._lock:
                for each in claims:
                    self._held.pop(each.record.subject, None)
            if claims:  # Another of this process's threads may want one, and has found it held.
                self.member.wake()

    @contextlib.contextmanager
    def borrow(self, subject: str, stopping: Callable[[], bool] = bool) -> Iterator[Claim]:
        """Ask a claim's holder for it, and give it back afterwards."""
        member, lender, asked = self.member, "", ("", 0.0)
        deadline = (
            time.monotonic() + timings.silence + 6 * member.client.settings.connection_timeout
        )
        with self._lock:
            self._awaited[subject] += 1
        try:
            while not (claim := self._take([subject], lambda: None).get(subject)):
                member.raise_if_failed()
                if (now := time.monotonic()) > deadline or stopping():
                    raise Refused(f"Another command is going through {subject!r}. Try after it.")
                holder = self.holder(subject)
                if holder and (holder != asked[0] or now > asked[1] + timings.beat):
                    lender, asked = (lender if holder == member.address else holder), (holder, now)
                    member.tell(holder, "lend", subject)
                self._changed.wait(timings.beat)
                self._changed.clear()
        finally:
            with self._lock:
                self._awaited -= Counter([subject])
        try:
            yield claim
        finally:
            self.release([claim], to=lender if lender and member.is_seated(lender) else "")

    def _take(self, subjects: list[str], wake: Callable[[], None]) -> dict[str, Claim]:
        member, records = self.member, []
        for subject in subjects:
            record = self._registry.successor("claim", subject, member.address)
            holder = self.holder(subject)
            if (
                not holder
                or holder == member.address
                or not member.is_seated(holder)
                or member.is_silent(holder)
            ):
                records.append(record)
        return self._contest(records, wake)

    def _contest(self, records: list[Record], wake: Callable[[], None]) -> dict[str, Claim]:
        with self._lock:
            records = [each for each in records if each.subject not in self._held]
            claims = {each.subject: Claim(self.member, each, wake) for each in records}
            self._held.update(claims)
        won: list[Record] = []
        try:
            won = self._registry.contest(*records)
            self._registry.keep(*won)
        finally:
            with self._lock:
                for each in set(records).difference(won):
                    del self._held[each.subject], claims[each.subject]
        return claims

    def _on_request(self, borrower: str, subject: str, _: bytes) -> None:
        if claim := self._held.get(subject):
            claim.wanted_by = claim.wanted_by or borrower
            claim.wake()

    def _free_unused(self) -> None:
        """Others wait for whoever is named, so a claim that was handed to us must not lie idle."""
        member, now = self.member, time.monotonic()
        if member.error:
            return
        named = (e for e in self._registry.all("claim") if e.fields[1] == member.address)
        self._unused = {
            each: self._unused.get(each, now)
            for each in named
            if each.subject not in self._held and each.subject != seat_channel(member.seat)
        }
        idle = [each for each, since in self._unused.items() if now - since > timings.beat]
        self._registry.contest(*(e._replace(fields=(e.fields[0] + 1, "")) for e in idle))
