"""A thread that takes messages from one channel, as the window allows.

It keeps a transaction open for moments only, as the server strands other messages behind one. An
idle reader waits with a peek, not a Get: Gets take turns over 200 clients inside the server, so
one that is left waiting holds up every 200th Get on any queue.
"""

import random
import threading
import time
from collections.abc import Callable

from kubemq_celery_common import KubeMQError, Refused
from kubemq_celery_common.client import Client, Watch
from kubemq_celery_common.downstream import Downstream
from kubemq_celery_common.messages import Depth, Message, Transaction

from ._backlog import Backlog
from ._envelope import FILLER
from ._layout import queue_channel
from ._window import Seat, Window

#: After a message, the next is awaited with a Get for this long, which saves a round trip.
_LINGER = 5.0
#: A peek that is open when the server is killed can hold messages back for this long, plus 1 s.
_WATCH = 5
#: Longer than the server takes to offer a passed-over message again.
_SHORT_AFTER = 0.15
_NOT_ASKING = (0, 0.0)

Accept = Callable[[Seat, Downstream, Transaction, list[Message]], bool]


class Reader:
    """`accept` must settle the messages it is given, and returns True if it left that unconfirmed
    because the consumer was done with them at once. `_lock` guards the fields below it.
    """

    def __init__(
        self,
        client: Client,
        window: Window,
        seat: Seat,
        accept: Accept,
        fail: Callable[[Exception], None],
        may_run_short: threading.Event,
    ) -> None:
        self.seat = seat
        self.channel = queue_channel(seat.queue, seat.level)
        #: Since when its peeks have found nothing.
        self.idle_since: float | None = None
        self._client, self._window = client, window
        self._accept, self._fail = accept, fail
        self._may_run_short = may_run_short
        self._backlog = Backlog()
        self._last_message = 0.0
        #: How many messages a Get on a shared channel is waiting for, and since when.
        self._asking = _NOT_ASKING
        self._lock = threading.Lock()
        self._running = False
        self._stream: Downstream | None = None
        self._watch: Watch | None = None

    @property
    def ended(self) -> bool:
        return not (self.seat.open or self._running)

    def expect(self, depth: Depth) -> None:
        """Before `start`, tell the reader what is waiting."""
        now = time.monotonic()
        self._window.set_open(self.seat, True)
        self._backlog.surveyed(depth, now, now)
        self._window.bid(self.seat, depth.waiting > 0)

    def start(self) -> None:
        """Start, or take back a `pause` that the thread has not acted on."""
        with self._lock:
            if not self.seat.open:
                self._window.set_open(self.seat, True)
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="kubemq-reader", daemon=True).start()

    def pause(self) -> None:
        """Accept nothing more. A call that is waiting is left to end, in case we start again."""
        with self._lock:
            self._window.set_open(self.seat, False)

    def stop(self) -> None:
        self.pause()
        with self._lock:
            for call in (self._stream, self._watch):
                if call:
                    call.close()

    def fill_up(self) -> None:
        """From another thread, end a Get that other readers have left short of messages.

        It would keep those that it has for a second, and only more messages can end it sooner.
        `may_run_short` is set for as long as this needs calling.
        """
        count, since = self._asking
        if count:
            self._may_run_short.set()
        if count and time.monotonic() - since > _SHORT_AFTER and self.seat.open:
            # Each other Get that is waiting takes some too.
            filler = Message(self.channel, b"", metadata=FILLER, expiration=1)
            for _ in range(count + 2):
                self._client.send(filler)

    def _run(self) -> None:
        try:
            while self._carry_on():
                self._step()
        except Exception as error:  # noqa: BLE001 - raised again on the consumer's thread
            with self._lock:
                self._running = False
                self._drop_stream()
            if self.seat.open or not isinstance(error, KubeMQError):
                self._fail(error)

    def _carry_on(self) -> bool:
        with self._lock:
            self._running = self.seat.open
            if not self._running or (self._stream and self._stream.worn):
                self._drop_stream()
            return self._running

    def _step(self) -> None:
        backlog, window, seat = self._backlog, self._window, self.seat
        started = time.monotonic()
        if backlog.wants_survey(started):
            depth = self._client.depths([self.channel]).get(self.channel)
            backlog.surveyed(depth, started, time.monotonic())
            self._bid_again()
        waited = 0.0
        if backlog.left and backlog.spacing:
            time.sleep(random.uniform(0, 2 * backlog.spacing))
        if not (backlog.left or self._lingers()):
            # A peek can keep a message from an idle worker for 100 ms. With no room for one,
            # only a higher priority is worth that.
            if not seat.level:
                window.wait_for_room(seat)
            started = time.monotonic()
            if not self._wait_for_message():
                return
            waited = time.monotonic() - started
            seat.alone = False  # The message may have woken other workers too.
            self.idle_since = None
            backlog.saw_one()
            window.bid(seat, True)
        if count := window.allow(seat, backlog.batch_size):
            self._take(count, waited)

    def _lingers(self) -> bool:
        recent = time.monotonic() - self._last_message < _LINGER
        return recent and self._window.latest is self.seat and not self.seat.level

    def _wait_for_message(self) -> bool:
        with self._lock:
            if not self.seat.open:
                return False
            watch = self._watch = self._client.watch(self.channel, _WATCH)
        self.idle_since = self.idle_since or time.monotonic()
        if watch.result():
            return True
        with self._lock:
            self._drop_stream()
        return False

    def _take(self, count: int, waited: float) -> None:
        with self._lock:
            if not self.seat.open:
                return
            stream = self._stream = self._stream or self._client.downstream()
        started = time.monotonic()
        if count > 1 and self._backlog.is_shared(started):
            self._asking = (count, started)
            self._may_run_short.set()
        try:
            taken = stream.get(self.channel, count)
        except Refused:
            if count == 1:
                raise
            # Large bodies after small ones can make a reply too large, which ends the stream.
            self._backlog.fitting = 1
            with self._lock:
                self._drop_stream()
            return
        finally:
            self._asking = _NOT_ASKING
        now = time.monotonic()
        real = [message for message in taken.messages if message.metadata != FILLER]
        self._backlog.took(real, started - waited, now)
        if len(real) < len(taken.messages) and (count == 1 or now - started < _SHORT_AFTER):
            self._backlog.met_filler(now)
        self.seat.alone = not self._backlog.is_shared(now)
        if taken.messages:
            self._last_message = now
            with self._lock:
                self._pass_on(stream, taken)
        self._bid_again()

    def _bid_again(self) -> None:
        if self._backlog.quiet:
            # Other queues go ahead meanwhile, unless a lower priority would go with them.
            self._window.bid(self.seat, self.seat.level > 0)
            time.sleep(self._backlog.quiet)
        self._window.bid(self.seat, self._backlog.left > 0)

    def _pass_on(self, stream: Downstream, taken: Transaction) -> None:
        seat, rest, unconfirmed = self.seat, taken.messages, False
        while rest and (admitted := self._window.admit(seat, len(rest))):
            seat.brisk = unconfirmed = self._accept(seat, stream, taken, rest[:admitted])
            rest = rest[admitted:]
            if not self._window.may_run_on(seat):
                break
        if rest:
            stream.release(taken)
            self._backlog.gave_back(rest)
        if unconfirmed:
            stream.confirm(taken)

    def _drop_stream(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None
