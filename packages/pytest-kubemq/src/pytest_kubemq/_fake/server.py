"""The fake broker as a test sees it: its life cycle, its faults and its contents."""

import contextlib
import shutil
import socket
import tempfile
import weakref
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

import grpc
from kubemq.grpc import kubemq_pb2 as pb

from .._broker import Broker, BrokerError, Series
from .._settings import LOOPBACK, Settings, checked, flag, text, whole_number
from .._settings import seconds as read_seconds
from .._wire import BOOKKEEPING, PAD
from . import scheduled
from .clock import SECOND, Clock
from .queue import Queue
from .records import Message, Task, summary, to_message, to_tasks
from .selection import selected
from .service import Service
from .threads import CallThreads

_SHOWN_MESSAGES = 3
_FILES_PER_CHANNEL = 3  # On a real server: the messages, their index and the subscriptions.


class FakeKubeMQ(Broker):
    """An in-memory KubeMQ server, on threads of this process. Port 0 picks a free port.

    The port and the data outlast `stop`. In the inspection methods, no `channel` means all.
    """

    def __init__(self, port: int = 0, *, host: str = LOOPBACK, **settings: object) -> None:
        super().__init__(Settings.read(settings))
        self._port = checked("port", port, whole_number(0, 65535))
        host = checked("host", host, text).strip("[]")
        self._host = f"[{host}]" if ":" in host else host
        self._clock = Clock()
        self._service = Service(self._clock, self._settings, self._retime)
        self._store: Path | None = None
        self._running: tuple[grpc.Server, CallThreads] | None = None

    @property
    def address(self) -> str:
        if not self._port:
            raise BrokerError("the fake broker has no port until it is started")
        return f"{self._host}:{self._port}"

    def start(self) -> None:
        if self._running is None:
            threads = CallThreads()
            server = self._bind(threads)
            self._service.start()
            self._clock.start()
            server.start()
            self._running = server, threads

    def stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            server, threads = running
            server.stop(grace=None).wait()
            self._service.stop()
            threads.shutdown()
            self._clock.stop()

    def restart(self, keep_data: bool = True, kill: bool = False) -> None:
        """Stop, and start again on the same port. Held messages go back to their queues.

        With `kill`, each open read is left as a dead holder instead, as a real crash can leave it.
        A dead Get strands messages until its client is evicted. A dead peek offers each to the
        other readers after its wait plus a second, and a dead take after `dead_take_seconds`.
        """
        keep_data = checked("keep_data", keep_data, flag)
        with contextlib.ExitStack() as stack:
            if checked("kill", kill, flag):
                stack.enter_context(self.stall())
                with self._clock.lock:
                    self._service.queues.crash()
            self.stop()
        if not keep_data:
            self._service = Service(self._clock, self._settings, self._retime)
            self._show_clients()
        self.start()

    @property
    def store(self) -> Path:
        """A folder like a real server's ``store``, with only the list of clients in it."""
        if self._store is None:
            self._store = Path(tempfile.mkdtemp(prefix="kubemq-store-"))
            weakref.finalize(self, shutil.rmtree, self._store, ignore_errors=True)
            self._show_clients()
        return self._store

    def drop_connections(self) -> None:
        """Cut every client off and carry on, as after a network fault."""
        if self._running is None:
            raise BrokerError("the fake broker is not running")
        old, threads = self._running
        old.stop(grace=None).wait()
        server = self._bind(threads)
        server.start()
        self._running = server, threads

    def stall(self) -> contextlib.AbstractContextManager[None]:
        """Within the ``with`` block, accept calls but answer nothing. Afterwards, catch up."""
        return self._service.stalled()

    def refuse_sends(self, count: int = 1, *, channel: str | None = None) -> None:
        """Refuse the next `count` queue messages, or the next that are sent to `channel`."""
        count = checked("count", count, whole_number(0))
        with self._clock.lock:
            self._service.sends_to_refuse = count
            self._service.channel_to_refuse = channel and channel.strip()

    def refuse_listings(self, count: int = 1) -> None:
        """In the "current" profile, answer the next `count` channel listings with "not ready"."""
        if self._service.cluster is None:
            raise BrokerError('only a broker with profile="current" can refuse listings')
        self._service.cluster.listings_to_refuse = checked("count", count, whole_number(0))

    def advance(self, seconds: float | timedelta) -> None:
        """Move the clock of delays, expiry, retention and the transaction timeout forward.

        With the Celery fixtures, each task that falls due is released, and run, at its own time.
        """
        (self._timeline or self._clock).advance(checked("seconds", seconds, read_seconds))

    def channels(self) -> list[str]:
        """The sorted names of the queue channels."""
        with self._clock.lock:
            return sorted(self._service.queues.channels)

    def stored_channels(self) -> set[tuple[str, str]]:
        """Each channel in the store, as ``("queues", name)`` or ``("events_store", name)``."""
        with self._clock.lock:
            queues = {("queues", name) for name in self._service.queues.channels}
            return queues | {("events_store", name) for name in self._service.events.logs}

    def open_files(self) -> int:
        """How many files a real server has open once each of these channels has been used."""
        return _FILES_PER_CHANNEL * len(self.stored_channels())

    def metric_series(self) -> set[Series]:
        """What a real server would keep metrics for, from its start until its next restart."""
        with self._clock.lock:
            return set(self._service.queues.metrics.series)

    def waiting(self, channel: str | None = None) -> list[Message]:
        """The messages that no client holds, oldest first: stranded ones too, expired ones not."""
        found = []
        with self._clock.lock:
            for queue in self._select(channel):
                held = {sequence for reader in queue.readers for sequence in reader.held}
                found += [
                    to_message(message)
                    for sequence, message in queue.messages.items()
                    if sequence not in held and not self._service.queues.is_expired(message)
                    if message.Metadata != PAD
                ]
        return found

    def held(self, channel: str | None = None) -> list[Message]:
        """The messages that a client has received and not settled, oldest first."""
        with self._clock.lock:
            return [
                to_message(message, held=True)
                for queue in self._select(channel)
                for sequence, message in queue.messages.items()
                if any(sequence in reader.held for reader in queue.readers)
                if message.Metadata != PAD
            ]

    def delayed(self, channel: str | None = None) -> list[Message]:
        """The messages whose delay has not ended, soonest first."""
        channel = channel and channel.strip()
        with self._clock.lock:
            messages = self._service.queues.delays.messages()
            return [to_message(each) for each in messages if channel in (None, each.Channel)]

    def dead_lettered(self, channel: str | None = None) -> list[Message]:
        """Every message that the broker's dead-letter policy has moved from or to `channel`."""
        channel = channel and channel.strip()
        with self._clock.lock:
            return [
                to_message(message)
                for message in self._service.queues.dead_letters
                if channel in (None, message.Channel, message.Attributes.ReRoutedFromQueue)
            ]

    def tasks(self, name: object = None, **filters: object) -> list[Task]:
        """Every Celery task that was sent, in order, whether or not it has been consumed.

        `name` is a task or its name. Each filter gives the value of a field of `Task`.
        """
        return selected(to_tasks(self._envelopes(), dead=False), name=name, **filters)

    def dead_tasks(self, name: object = None, **filters: object) -> list[Task]:
        """Every task that the transport has sent to its dead-letter queue, filtered as `tasks`."""
        return selected(to_tasks(self._envelopes(), dead=True), name=name, **filters)

    def _envelopes(self) -> list[pb.QueueMessage]:
        with self._clock.lock:
            return list(self._service.envelopes.values())

    def _retime(self, message: pb.QueueMessage) -> None:
        if timeline := self._timeline:
            scheduled.retime(message, timeline.translate, self._clock.now() / SECOND)

    def _end_due_delays(self, now: float) -> scheduled.Due:
        with self._clock.lock:
            return scheduled.end_due_delays(self._service.queues, now)

    def _skip(self, seconds: float, since: float) -> None:
        with self._clock.lock:
            scheduled.keep_young(self._service.queues, self._service.events, seconds, since)
            self._clock.advance(seconds)

    def _show_clients(self) -> None:
        if self._store:
            with self._clock.lock:
                path = self._store / socket.gethostname() / "clients.dat"
                self._service.queues.clients.write_to(path)

    def _select(self, channel: str | None) -> list[Queue]:
        queues = self._service.queues.channels
        names = sorted(queues) if channel is None else [channel.strip()]
        return [queues[name] for name in names if name in queues]

    def _contents(self) -> list[str]:
        groups: defaultdict[tuple[str, str], list[Message]] = defaultdict(list)
        with self._clock.lock:
            for listing in (self.waiting, self.held, self.delayed):
                for message in listing():
                    if not BOOKKEEPING.match(message.channel):
                        groups[message.channel, listing.__name__].append(message)
        return [
            f"{channel}: {len(messages)} {state}: "
            + ", ".join(map(summary, messages[:_SHOWN_MESSAGES]))
            for (channel, state), messages in sorted(groups.items())
        ]

    def _bind(self, threads: CallThreads) -> grpc.Server:
        settings = self._settings
        options = [
            ("grpc.so_reuseport", 0),  # Or two brokers could share a port without a word.
            ("grpc.max_receive_message_length", settings.max_message_bytes),
            ("grpc.max_send_message_length", settings.max_message_bytes),
        ]
        server = grpc.server(threads, [self._service.handler()], options=options)  # type: ignore[arg-type]
        address = f"{self._host}:{self._port}"
        try:
            if settings.tls_key_file and settings.tls_cert_file:
                key = Path(settings.tls_key_file).read_bytes()
                credentials = grpc.ssl_server_credentials(
                    [(key, Path(settings.tls_cert_file).read_bytes())],
                    Path(settings.tls_ca_file).read_bytes() if settings.tls_ca_file else None,
                    require_client_auth=settings.mutual_tls,
                )
                self._port = server.add_secure_port(address, credentials)
            else:
                self._port = server.add_insecure_port(address)
        except RuntimeError:
            causes = "the port is taken or the host is not this machine"
            if settings.tls_cert_file:
                causes += ", or the TLS files are not a matching PEM certificate and key"
            raise BrokerError(f"the fake broker cannot listen on {address}: {causes}") from None
        return server
