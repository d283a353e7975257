"""The thread that keeps a channel's journals: it notes what was settled, and sweeps it away.

Every step here can be repeated, so one that fails is just tried again. Whether the connection is
lost is for the lease to say.
"""

import logging
import time
from collections.abc import Callable, Iterable

from kubemq_celery_common import ConnectionFailed, KubeMQError
from kubemq_celery_common.messages import Message
from kubemq_celery_common.threads import Background

from .._model import envelope as env
from .._model.journal import Account, identity, is_note
from .._store.journal import Journal
from .._store.pager import PAGE_BYTES, PAGE_MESSAGES, Page, Pager
from .._store.queues import Queues
from .deliveries import Deliveries, Delivery

logger = logging.getLogger(__name__)

#: Settlements gather for this long after a note, so that a busy worker writes few.
_GATHER = 0.02
#: How long settled entries stay when too few for a page, how long a cancelled consumer's messages
#: wait for it to resume, and the pause after an error.
_TICK = 1.0
#: A move that went unanswered may be carried out late, so such a journal is swept this often.
_LOOK_FOR_STRAYS = 30.0


class Keeper:
    def __init__(
        self,
        queues: Queues,
        deliveries: Deliveries,
        journal_of: Callable[[str], Journal],
        on_death: Callable[[Exception], None],
    ) -> None:
        self._queues, self._deliveries, self._journal_of = queues, deliveries, journal_of
        self._thread = Background("journal", self._run, on_death)
        self._resting = False
        deliveries.on_chore = self._wake
        self._thread.start()

    def stop(self) -> None:
        self._thread.stop()

    def clear(self) -> bool:
        """After `stop`, hand everything back. Return whether the journals are known to be empty."""
        self.write_notes()
        try:
            self.hand_back(self._deliveries.remaining())
        finally:
            self.write_notes()
        for queue in self._due(lambda account: account.length > 0 or account.unswept):
            self._sweep(queue)
        return not self._due(lambda account: not account.is_clear)

    def write_notes(self) -> None:
        for queue in self._due(lambda account: bool(account.unnoted)):
            with self._deliveries.accounts() as accounts:
                account, keys = accounts[queue], set(accounts[queue].unnoted)
            self._journal_of(queue).note(keys)
            with self._deliveries.accounts():
                account.unnoted -= keys
                account.length += 1

    def hand_back(self, deliveries: Iterable[Delivery]) -> None:
        """Return messages to their queues, through no fault of their own."""
        for each in sorted(deliveries, key=lambda each: not each.delivered):
            if each.key and not each.delivered:
                self._deliveries.disown(each)
                continue
            message = each.message
            again = env.redelivery(message, failed=False) if each.delivered else env.copy(message)
            self._queues.resend(each.queue.name, again)
            self._deliveries.settle(each)

    def _wake(self) -> None:
        if not self._resting:
            self._thread.wake()

    def _run(self) -> None:
        while not self._thread.stopping:
            started = time.monotonic()
            try:
                self.write_notes()
                self.hand_back(self._deliveries.parked_before(started - _TICK))
                for queue in self._due(self._needs_sweep):
                    self._sweep(queue)
                pause = _GATHER
            except KubeMQError as error:
                level = logging.DEBUG if isinstance(error, ConnectionFailed) else logging.WARNING
                logger.log(level, "Could not update a journal, and will try again: %s", error)
                pause = _TICK
            self._resting = True
            self._thread.wait(pause)
            self._resting = False
            if not self._due(lambda account: bool(account.unnoted)):
                self._thread.wait(_TICK)

    def _due(self, test: Callable[[Account], bool]) -> list[str]:
        with self._deliveries.accounts() as accounts:
            return [queue for queue, account in accounts.items() if test(account)]

    def _needs_sweep(self, account: Account) -> bool:
        owed, age = len(account.owed), time.monotonic() - account.swept_at
        spent = account.length - owed
        # A sweep rewrites what is owed. So it waits for as much to be spent, but not for so long
        # that the server forgets.
        return (
            account.unswept
            or (account.in_doubt and age > _LOOK_FOR_STRAYS)
            or spent >= max(PAGE_MESSAGES, owed)
            or account.settled_bytes >= PAGE_BYTES
            or (spent > 0 and age > _TICK and owed < PAGE_MESSAGES)
            or (owed > 0 and age > self._queues.settings.server_retention / 4)
        )

    def _sweep(self, queue: str) -> None:
        journal = self._journal_of(queue)
        with self._deliveries.accounts() as accounts:
            account = accounts[queue]
            length, account.unswept, account.settled_bytes = account.length, False, 0
            account.length += 1  # for the note that ends the walk
        try:
            with Pager(self._queues.client, shared=False) as pager:
                for page, _ in journal.walk(pager, max(length, 0), account.largest):
                    self._sweep_page(journal, account, page)
        except BaseException:
            account.unswept = True
            raise
        account.swept_at = time.monotonic()

    def _sweep_page(self, journal: Journal, account: Account, page: Page) -> None:
        kept: list[Message] = []
        spent: list[Message] = []
        strays: list[Message] = []
        keys = ["" if is_note(entry) else identity(entry) for entry in page.messages]
        with self._deliveries.accounts():
            account.length -= page.asked
            for entry, key in zip(page.messages, keys, strict=True):
                if key in account.owed:
                    kept.append(entry)
                else:
                    (spent if not key or key in account.settled else strays).append(entry)
        for stray in strays:
            page.move([stray], env.ready_channel(journal.queue, stray))
        page.move(kept, journal.channel)
        page.ack(spent)
        page.confirm()
        with self._deliveries.accounts():
            account.length += len(kept)
            account.forget(set(keys).difference(map(identity, kept)))
