"""A consumer's sign of life: a message, the lock, that it holds on a channel of its own.

The server lets go of the lock when the consumer's connection ends, and not before, however long a
task takes or the process stalls. Whoever gets it then has the right to recover the consumer's
journals, which the lease's records name.
"""

import secrets
import time

from kubemq_celery_common import ConnectionFailed
from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message, ServerInfo, Transaction

from .._model.channels import lock_channel
from .._model.records import Record
from .follower import Follower
from .journal import Journal
from .registry import Registry

#: Nobody takes a lock until it has been free for this long, as its owner lets go of it for a
#: moment to renew it. So a lease that was held a moment ago is good for most of this time.
GRACE = 2.0


class Lease:
    """Any thread may call `journal`. The rest is for one thread at a time."""

    def __init__(self, client: Client, registry: Registry, server: ServerInfo) -> None:
        self.id = secrets.token_hex(8)
        self._client, self._registry, self._server = client, registry, server
        self._records: list[Record] = []
        self._journals: dict[str, Journal] = {}
        self._presence: Follower | None = None
        self._sent_at = time.monotonic()
        self._send_lock()
        # A channel's first reader outlives a server crash as a holder that nobody owns. If that
        # reader is a peek, it lets go by itself.
        client.peek(lock_channel(self.id))
        self._stream = client.downstream()
        try:
            self._lock = self._take()
        except BaseException:
            self._stream.close()
            raise

    def journal(self, queue: str) -> Journal:
        """Return a queue's journal, which others can find before anything is put in it."""
        if queue not in self._journals:
            if not self._presence and (follower := self._registry.follower()).ready:
                retention = float(self._client.settings.server_retention)
                self._publish(Record("presence", self.id, (follower.client_id, retention)))
                self._presence = follower
            self._publish(
                Record("lease", self.id, (queue, self._server.host, self._server.started))
            )
            self._journals[queue] = Journal(self._client, queue, self.id)
        return self._journals[queue]

    def check(self) -> None:
        """Raise if the lease is lost."""
        if self._presence and self._presence.error:
            raise self._presence.error
        if not self._stream.confirm(self._lock):
            self._lock = self._take()  # This server times transactions out.
        if time.monotonic() - self._sent_at > self._client.settings.server_retention / 4:
            self._send_lock()
            self._sent_at = time.monotonic()
            self._stream.ack(self._lock)
            self._lock = self._take()

    def end(self) -> None:
        """Withdraw the lease. Its journals must be known to be empty."""
        self._registry.remove(*self._records)
        self._stream.ack(self._lock)
        self._stream.confirm(self._lock)
        for channel in (*(each.channel for each in self._journals.values()), lock_channel(self.id)):
            self._client.delete_channel(channel)

    def let_go(self) -> None:
        """Leave whatever remains to be recovered."""
        self._stream.close()
        for record in self._records:
            self._registry.release(record)

    def _publish(self, record: Record) -> None:
        self._registry.put(record)
        self._registry.keep(record)
        self._records.append(record)

    def _send_lock(self) -> None:
        self._client.send(Message(lock_channel(self.id), self.id.encode()))

    def _take(self) -> Transaction:
        lock = self._stream.get(lock_channel(self.id))
        if not lock.messages:
            raise ConnectionFailed("Another consumer has taken over this one's messages")
        return lock
