"""A process's place in the fleet: its seat, its signals to others, and whether they answer.

Seats are numbered and reused, and all that a process keeps on the server is named for its seat. Its
address, ``SEAT.PROCESS.CONNECTION``, is also the group of its subscription. The server keeps that
for exactly as long as the connection, so a suspended process can be told from a dead one.

Each beat, a member sends itself an echo. Signals keep their order, so once the echo is back it has
heard, and answered, all that was sent to it before. The subscription's thread handles signals, and
the beat's thread runs `on_beat`. Neither may wait for long.
"""

import itertools
import json
import random
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from kubemq_celery_common import ConnectionFailed
from kubemq_celery_common.client import Client
from kubemq_celery_common.errors import as_connection_error
from kubemq_celery_common.events import Subscription
from kubemq_celery_common.messages import Message
from kubemq_celery_common.timings import timings

from .._model.channels import journal_channel, seat_channel, seat_of
from .._model.credit import Share, Want
from .._model.records import Record
from .duty import Duty
from .registry import Registry

#: Takes the sender's address, the signal's fields and its body.
Handler = Callable[[str, Any, bytes], object]

#: Ends the address of a process that left its seat with no time to clear it.
GONE = "gone"


class Member:
    """Any thread may use it. `process` is the same for each member that replaces a failed one."""

    def __init__(self, client: Client, registry: Registry, process: str = "", seat: int = 0):
        self.client, self.registry = client, registry
        self.process = process or secrets.token_hex(4)
        self.error: ConnectionFailed | None = None
        self.handlers: dict[str, Handler] = {"echo": self._on_echo, "ping": self._on_ping}
        self.handlers["status"] = lambda sender, *_: self.tell(sender, "report")
        self.handlers["want"] = self._decline
        #: These are called each beat, and after each change of the registry or of `error`.
        self.on_beat: list[Callable[[], object]] = []
        #: When the last echo that came back was sent, and how often one has come too late.
        self.heard_until, self.lapses = time.monotonic(), 0
        self._echo_sent, self._echo_is_out, self._next_beat = 0.0, False, 0.0
        self._beats_unheard = 0
        #: Silence is measured in these, so that it takes longer on a slow link or a busy machine.
        self.echoes = 0
        self._echoed = threading.Event()
        #: For each watched address, the echoes since it was heard, and when it was asked about.
        self._misses: dict[str, int] = {}
        self._watched: dict[str, float] = {}
        self._beat = Duty("beat", self._run)
        self._publisher = client.publisher(self.fail)
        try:
            self._subscription = self._take_seat(seat)
        except BaseException:
            self._publisher.close()
            raise
        registry.keep(self._seat_record)
        registry.watchers.append(self._beat.wake)
        self._beat.start()

    # Signals

    def tell(self, address: str, kind: str, fields: Any = None, body: bytes = b"") -> None:
        """Send a signal. It may be lost."""
        if address == self.address and kind != "echo":
            self._handle(address, kind, fields, body)
        else:
            head = json.dumps([address, self.address, kind, fields])
            self._publisher.publish(Message(seat_channel(seat_of(address)), body, metadata=head))

    def is_silent(self, address: str) -> bool:
        """Whether another member has not answered for a while. Asking starts the count."""
        self._watched[address] = time.monotonic()
        return self._misses.setdefault(address, 0) * timings.beat > timings.silence

    def is_connected(self, address: str) -> bool:
        return self.client.has_subscriber(seat_channel(seat_of(address)), address)

    def is_seated(self, address: str) -> bool:
        record = self.registry.one("claim", seat_channel(seat_of(address)))
        return bool(record and record.fields[1] == address and not address.endswith(GONE))

    def seats(self) -> dict[int, Record]:
        """Return the claims on seats. A rescuer's address is on the seat that it is clearing."""
        prefix = seat_channel(0)[:-1]
        return {
            seat_of(each.subject.removeprefix(prefix)): each
            for each in self.registry.all("claim")
            if each.subject.startswith(prefix) and each.fields[1]
        }

    # Its own link

    @property
    def is_heard(self) -> bool:
        """Whether nobody can yet have found this member silent."""
        return time.monotonic() < self.heard_until + timings.lease

    def wait_until_heard(self) -> None:
        deadline = time.monotonic() + self.client.settings.connection_timeout
        while not (self.is_heard or self.error):
            if time.monotonic() > deadline:
                raise ConnectionFailed(f"KubeMQ at {self.client.settings.address} echoes nothing")
            self._echoed.clear()
            self._echoed.wait(timings.beat / 4)
        self.raise_if_failed()

    def wake(self) -> None:
        """Have `on_beat` run now."""
        self._beat.wake()

    def fail(self, error: Exception) -> None:
        """A worker outlives a connection error, and a refusal may pass."""
        self.error = self.error or as_connection_error(error)
        self._beat.wake()

    def raise_if_failed(self) -> None:
        if self.error:
            raise self.error

    def leave(self, *, clear: bool) -> None:
        """Give up the seat. Unless its journal is known to be `clear`, it is left to a rescuer."""
        self._beat.stop()
        self.registry.watchers.remove(self._beat.wake)
        self.registry.release(self._seat_record)
        self._publisher.close(0 if self.error else timings.lease)
        self._subscription.close()
        self.error = self.error or ConnectionFailed("The connection is closed")
        number, holder = self._seat_record.fields[0] + 1, f"{self.address}.{GONE}"
        self.registry.contest(self._seat_record._replace(fields=(number, "" if clear else holder)))

    def _take_seat(self, seat: int) -> Subscription:
        """Prefer a seat that this process never gave up, then the one it had, then a low one."""
        registry = self.registry
        registry.catch_up()
        for attempt in itertools.count():
            seats = self.seats()
            own = [n for n, each in seats.items() if f".{self.process}." in each.fields[1]]
            others = itertools.count(random.SystemRandom().randint(0, attempt**2))
            self.seat: int = next(
                number
                for number in itertools.chain(own, [] if attempt else [seat], others)
                if (number in own or number not in seats)
                and not registry.one("retired", journal_channel(number))
            )
            #: Whether the seat's journal may have messages.
            self.inherits = self.seat in own
            self.address: str = f"{self.seat}.{self.process}.{secrets.token_hex(4)}"
            record = registry.successor("claim", channel := seat_channel(self.seat), self.address)
            if self.seats().get(self.seat) != seats.get(self.seat):
                continue
            subscription = self.client.subscribe(
                channel, self._receive, self.fail, group=self.address
            )
            try:
                if registry.contest(record):
                    self._seat_record, self.heard_until = record, time.monotonic()
                    return subscription
            except BaseException:
                subscription.close()
                raise
            subscription.close()
        raise AssertionError("there is always another seat")

    def _receive(self, event: Message) -> None:
        # It may be for the seat's last holder, or be someone's test of the subscription.
        if event.metadata.startswith(f'["{self.address}"'):
            _, sender, kind, fields = json.loads(event.metadata)
            if sender in self._misses:
                self._misses[sender] = 0
            self._handle(sender, kind, fields, event.body)

    def _handle(self, sender: str, kind: str, fields: Any, body: bytes) -> None:
        if handler := self.handlers.get(kind):
            handler(sender, fields, body)

    def _on_ping(self, sender: str, *_: object) -> None:
        self.tell(sender, "pong")

    def _decline(self, sender: str, fields: Any, _: bytes) -> None:
        """A member with no dispatcher is lent credit too, while it has borrowed a queue's claim.

        Standing credit waits until its line is given up, as it would be lent again at once.
        """
        want = Want(*fields)
        if want.mode != "standing" or want.queues == []:
            share = Share(want.line, want.limit, want.messages, busy=False, serving=False)
            self.tell(sender, "share", share)

    def _on_echo(self, _: str, sent: float, __: bytes) -> None:
        self.lapses += not self.is_heard
        self.heard_until = max(self.heard_until, sent)
        self._beats_unheard = 0
        self._echoed.set()
        # After a stall several come at once, before anyone has had time to answer.
        if sent == self._echo_sent:
            self._echo_is_out = False
            self.echoes += 1
            for address in list(self._misses):
                self._misses[address] = self._misses.get(address, 0) + 1

    def _run(self, duty: Duty) -> None:
        if (now := time.monotonic()) >= self._next_beat:
            self._next_beat = now + timings.beat
            self._ask_around(now)
        try:
            if not self.error and not self.is_seated(self.address):
                self.fail(ConnectionFailed("Another process has taken over this one's messages"))
        finally:
            for callback in self.on_beat.copy():
                callback()
        duty.wait(self._next_beat - time.monotonic())

    def _ask_around(self, now: float) -> None:
        for address, asked in list(self._watched.items()):
            if now - asked > timings.again:
                del self._watched[address]
                self._misses.pop(address, None)
            elif self._misses.get(address):
                self.tell(address, "ping")
        # Beats are counted, not seconds, so that a suspension is not blamed on the server.
        self._beats_unheard += 1
        if self._beats_unheard * timings.beat > self.client.deadline(
            self.client.settings.max_send_size
        ):
            self.fail(
                ConnectionFailed(f"KubeMQ at {self.client.settings.address} delivers no events")
            )
        if not self._echo_is_out or now - self._echo_sent > timings.lease:
            self._echo_sent, self._echo_is_out = now, True
            self.tell(self.address, "echo", now)
