"""KubeMQ transport module for Kombu.

Features
========
* Type: Virtual
* Supports Direct: Yes
* Supports Topic: Yes
* Supports Fanout: Yes
* Supports Priority: Yes
* Supports TTL: Yes

Connection String
=================
.. code-block::

    kubemq[+tls]://[:TOKEN@]HOST[:PORT][/NAMESPACE]

Transport Options
=================
* ``dead_letter_queue``: where rejected, expired and unreadable messages go.
* ``dead_letter_retention``: seconds for which they are kept.
* ``max_receive_count``: dead-letter a message after this many failed deliveries.
* ``message_expiration``: seconds after which a waiting message expires.
* ``max_batch_size``: the most messages taken at once.
* ``auth_token``, ``tls_*`` and the other connection options, which the manual lists.
"""

import contextlib
import dataclasses
import functools
import os
import time
from importlib import metadata
from typing import Any
from urllib.parse import quote

from kombu.transport import virtual

from kubemq_celery_common import ConnectionFailed, KubeMQError, Refused
from kubemq_celery_common.threads import when_dropped
from kubemq_celery_common.url import DEFAULT_PORT

from ._channel import Channel
from ._consume.doorbell import Doorbell
from ._consume.listener import Listener
from ._consume.replies import replies_of
from ._model.settings import TransportSettings
from ._publish.exchanges import Exchanges
from ._store.queues import Queues

__all__ = ["Channel", "Transport"]


def _clean_up(
    listeners: dict[str, Listener], exclusive: set[str], server: Queues, doorbell: Doorbell
) -> None:
    while listeners:
        listeners.popitem()[1].close()
    with contextlib.suppress(KubeMQError):  # Their records lapse instead.
        replies_of(server).delete(*exclusive)
    exclusive.clear()
    doorbell.close()


class Transport(virtual.Transport):  # type: ignore[misc]
    """KubeMQ transport. Connections with the same settings share one socket to the server."""

    Channel = Channel

    driver_type = "kubemq"
    driver_name = "grpcio"
    default_port = DEFAULT_PORT
    can_parse_url = True

    implements = virtual.Transport.implements.extend(
        asynchronous=True,
        batch_publish=True,
        exchange_type=frozenset({"direct", "topic", "fanout"}),
    )

    connection_errors = (*virtual.Transport.connection_errors, ConnectionFailed)
    channel_errors = (*virtual.Transport.channel_errors, Refused)
    recoverable_connection_errors = connection_errors
    #: Kombu would repeat a refused call at once, and with some retry policies for ever.
    recoverable_channel_errors = ()

    def __init__(self, client: Any, **kwargs: Any) -> None:
        super().__init__(client, **kwargs)
        self._pid = os.getpid()
        self._listeners: dict[str, Listener] = {}
        self._hub: Any = None
        self._interrupted = self._just_delivered = False
        #: Celery's worker sets these two.
        self._is_worker = self._may_run_ahead = False
        #: The private queues that go when this connection closes.
        self._exclusive: set[str] = set()

    @functools.cached_property
    def _settings(self) -> TransportSettings:
        return TransportSettings.of(self.client)

    @property
    def _forked(self) -> bool:
        """Whether this is a child process, which may publish but owns none of the consumers."""
        return self._pid != os.getpid()

    def driver_version(self) -> str:
        return metadata.version("grpcio")

    def as_uri(self, uri: str, include_password: bool = False, mask: str = "**") -> str:
        # Kombu's version cannot write an IPv6 address, nor the fields left by a failover.
        settings = self._settings
        if not include_password:
            return settings.masked_url(mask)
        # Flower connects with this URL and the app's options, which name the token's file.
        settings = dataclasses.replace(settings, auth_token_file="")
        return settings.masked_url(quote(settings.token(), safe=""))

    def establish_connection(self) -> "Transport":
        self._queues = Queues(self._settings)
        timeout = self._settings.connection_timeout
        self._queues.client.ping(min(timeout, self.client.connect_timeout or timeout))
        self._exchanges = Exchanges(self._queues)
        self._doorbell = Doorbell()
        self._clean_up = functools.partial(
            _clean_up, self._listeners, self._exclusive, self._queues, self._doorbell
        )
        self._cancel_clean_up = when_dropped(self, self._clean_up)
        super().establish_connection()
        return self

    def close_connection(self, connection: Any) -> None:
        try:
            super().close_connection(connection)
        finally:
            self._cancel_clean_up()
            if not self._forked:
                self.unregister_from_event_loop(connection, self._hub)
                self._clean_up()
            self._doorbell.close()

    def register_with_event_loop(self, connection: Any, loop: Any) -> None:
        self._hub = loop
        loop.add_reader(self._doorbell.fileno(), self._on_readable)

    def unregister_from_event_loop(self, connection: Any, loop: Any) -> None:
        if loop is not None and loop is self._hub:
            loop.remove(self._doorbell.fileno())
            self._hub = None

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        """Pass one message to its consumer."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._deliver_one():
            if self._interrupted:
                self._interrupted = False
                return
            remaining = None if deadline is None else deadline - time.monotonic()
            if remaining is not None and remaining <= 0:
                raise TimeoutError
            self._doorbell.clear(remaining)
        if self._hub:
            self._doorbell.ring()  # There may be more, and the event loop has not been told.

    def _interrupt(self) -> None:
        """From any thread, make the loop that drains this connection go round."""
        self._interrupted = self._hub is None
        # A worker that has lost its broker has a new transport, which has not connected yet.
        if doorbell := getattr(self, "_doorbell", None):
            doorbell.ring()

    def _on_readable(self) -> None:
        # One message a turn, with the bell left ringing, so that the loop can send acks and
        # notice a shutdown between the tasks of a solo pool.
        if self._just_delivered:
            self._just_delivered = False  # In this turn, a prefork pool passes it to a child.
        elif self._deliver_one():
            self._just_delivered = True
        else:
            self._doorbell.clear()
            if self._deliver_one():
                self._doorbell.ring()

    def _deliver_one(self) -> bool:
        # Events go first, so that a revocation overtakes its task.
        for take in (Channel._next_event, Channel._next_stored):
            for index, channel in enumerate(self.channels):
                if deliver := take(channel):
                    self.channels.append(self.channels.pop(index))
                    deliver()
                    return True
        return False
