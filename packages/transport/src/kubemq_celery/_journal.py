"""Where a consumer's unsettled messages are kept, so that they outlive it.

The server moves each claimed message to a channel that only this consumer reads, and settling
one appends a note there. `_book` has the format.

Readers call `claim`, any thread calls `settle`, and the journal's own thread writes notes, trims
and keeps the lease. `_lock` guards the books, and no I/O happens under it.
"""

import itertools
import json
import threading
import time
from collections.abc import Callable

from kubemq_celery_common import KubeMQError
from kubemq_celery_common.client import Client
from kubemq_celery_common.downstream import Downstream
from kubemq_celery_common.messages import Message, Transaction

from ._backlog import BATCH_BYTES
from ._book import NOTE, Book, noted
from ._envelope import FAILURES
from ._layout import journal_channel
from ._lease import Lease
from ._paging import identity
from ._registry import Registry

#: Settlements gather for this long after a note, so that a busy worker writes few.
_GATHER = 0.02
_CHECK_LEASE_EVERY = 1.0


class Journal:
    def __init__(
        self, client: Client, registry: Registry, fail: Callable[[Exception], None]
    ) -> None:
        self._client, self._fail = client, fail
        self.lease = Lease(client, registry)
        self._books: dict[str, Book] = {}
        self._lock = threading.Condition()
        self._work = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="kubemq-journal", daemon=True)
        self._thread.start()

    def open(self, queue: str) -> None:
        if queue not in self._books:
            self.lease.cover(queue)
            self._books = {**self._books, queue: Book(journal_channel(queue, self.lease.id))}

    def claim(
        self,
        queue: str,
        stream: Downstream,
        taken: Transaction,
        messages: list[Message],
        pass_on: Callable[[], object],
        may_hold: bool,
    ) -> bool:
        """Call `pass_on`, and see to it that the messages are either settled or kept here.

        They need not wait for the move, as their queue has them until then. And if `may_hold`,
        those that are settled within a moment are never moved, which saves most of the work.
        Return whether all were, in which case the caller has yet to confirm that.
        """
        book, keys = self._books[queue], [identity(message) for message in messages]
        # A crash is only counted against a message that was here. One that kills its worker
        # at once comes to the next worker first of all, or else as a redelivery.
        suspect = not book.used or any(FAILURES in message.tags for message in messages)
        settled: set[str] = set()
        with self._lock:
            book.arriving.update(keys)
            if hold := may_hold and not suspect and book.time_to_hold(messages):
                pass_on()
                book.held(not self._lock.wait_for(lambda: book.to_note >= set(keys), hold))
                settled = book.to_note.intersection(keys)
                book.to_note -= settled
        kept = [each for each, key in zip(messages, keys, strict=True) if key not in settled]
        done = [each for each, key in zip(messages, keys, strict=True) if key in settled]
        stream.ack(taken, done)
        stream.move(taken, kept, book.channel)
        if not (hold or suspect):
            # Only now, or the consumer's thread would keep the request from going out.
            pass_on()
        if not (brisk := bool(done and not kept)):
            stream.confirm(taken)
        with self._lock:
            if not book.sizes:
                book.trimmed_at = time.monotonic()
            book.sizes.extend(len(message.body) for message in kept)
            book.unsettled += len(messages)
            book.arriving.difference_update(keys)
            book.used = book.used or bool(messages)
            if book.to_note:
                self._work.set()
        if suspect:
            pass_on()
        return brisk

    def settle(self, queue: str, message: Message) -> None:
        book, key = self._books[queue], identity(message)
        with self._lock:
            book.to_note.add(key)
            book.unsettled -= 1
            book.spent_bytes += len(message.body)
            if key not in book.arriving:
                self._work.set()
            elif book.arriving <= book.to_note:
                self._lock.notify_all()

    def close(self, *, complete: bool) -> None:
        """Write the last notes. Unless `complete`, leave the rest for recovery."""
        self._closing = True
        self._work.set()
        try:
            self._thread.join()
            for book in self._books.values():
                self._write_note(book)
            if complete:
                for book in self._books.values():
                    self._trim(book)
                self.lease.end()
        finally:
            self.lease.let_go()

    def _run(self) -> None:
        checked = time.monotonic()
        retention = self._client.settings.server_retention
        try:
            while not self._closing:
                busy = self._work.wait(checked + _CHECK_LEASE_EVERY - time.monotonic())
                self._work.clear()
                for book in self._books.values():
                    self._write_note(book)
                    if book.needs_trim(retention):
                        self._trim(book)
                if time.monotonic() - checked >= _CHECK_LEASE_EVERY:
                    self.lease.check()
                    checked = time.monotonic()
                if busy:
                    time.sleep(_GATHER)
        except Exception as error:  # noqa: BLE001 - raised again on the consumer's thread
            self._fail(error)

    def _write_note(self, book: Book) -> None:
        with self._lock:
            # No trim follows a move that failed, so at the end the order does not matter.
            keys = book.to_note - (set() if self._closing else book.arriving)
            book.to_note -= keys
        if not keys:
            return
        body = json.dumps(list(keys)).encode()
        try:
            self._client.send(Message(book.channel, body, metadata=NOTE))
        except KubeMQError:
            with self._lock:
                book.to_note |= keys
            raise
        with self._lock:
            book.sizes.append(len(body))
        book.noted.update(keys)

    def _trim(self, book: Book) -> None:
        with self._lock:
            left, book.spent_bytes, book.trimmed_at = len(book.sizes), 0, time.monotonic()
        while left:
            with self._lock:
                totals = itertools.accumulate(itertools.islice(book.sizes, left))
                count = max(sum(total <= BATCH_BYTES for total in totals), 1)
            with self._client.downstream() as stream:
                page = stream.get(book.channel, count)
                spent = [
                    e for e in page.messages if e.metadata == NOTE or identity(e) in book.noted
                ]
                gone = {entry.sequence for entry in spent}
                kept = [entry for entry in page.messages if entry.sequence not in gone]
                stream.move(page, kept, book.channel)
                stream.ack(page, spent)
                stream.confirm(page)
            book.noted -= noted(spent)
            left -= count
            with self._lock:
                for _ in range(count):
                    book.sizes.popleft()
                book.sizes.extend(len(entry.body) for entry in kept)
