"""Emptying a journal whose owner is gone: what it still owed goes back to the queues.

The caller has the seat's claim. A message is removed only after its copy is stored, and a note only
after the messages that it names, so the next process can take over from any point.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable

from kubemq_celery_common import Refused
from kubemq_celery_common.copies import moved
from kubemq_celery_common.messages import Message
from kubemq_celery_common.reader import PAGE, Reader

from .._model import envelope as env
from .._model import journal
from .._store.bundles import entries_in, rewritten
from .._store.queues import Queues
from .._store.readers import retirement

logger = logging.getLogger(__name__)


class JournalReader(Reader):
    """An earlier release had a journal for each `queue`, whose entries need not name it."""

    def __init__(
        self, server: Queues, channel: str, confirm: Callable[[], None], queue: str = ""
    ) -> None:
        super().__init__(server.client, channel)
        self._registry, self._confirm, self.queue = server.registry, confirm, queue

    def before_take(self) -> None:
        self._confirm()

    def on_stranding(self) -> None:
        """A journal has no stand-in. Its seat is not used again until the salvage is long over."""
        self._registry.put(retirement(self._registry, self, self.queue, ""))


class Returner:
    """Sends journal entries back to their queues, each once, unless they are `settled`."""

    def __init__(self, server: Queues, queue: str = "", settled: Iterable[str] = ()) -> None:
        self._server, self._queue = server, queue
        self.settled = set(settled)
        self.counts: Counter[str] = Counter()
        self.refusals: dict[str, Refused] = {}

    def owed(self, entries: list[Message]) -> list[Message]:
        messages = (each for each in entries if not journal.is_note(each))
        by_key = {journal.identity(each): each for each in messages}
        return [each for key, each in by_key.items() if key not in self.settled]

    def send(self, entries: list[Message], *, blamed: str = "", seen: bool = True) -> list[Message]:
        """Return the entries that were refused. `seen` says that a consumer may have had them."""
        owed = self.owed(entries)
        try:
            self._send(owed, blamed, seen)
        except Refused:
            return [each for each in owed if not self._send_alone(each, blamed, seen)]
        return []

    def _send_alone(self, entry: Message, blamed: str, seen: bool) -> bool:
        try:
            self._send([entry], blamed, seen)
        except Refused as error:
            self.refusals[env.name_of(entry)] = error
            return False
        return True

    def _send(self, entries: list[Message], blamed: str, seen: bool) -> None:
        copies, queues = [], []
        for entry in entries:
            failed = journal.identity(entry) == blamed
            copy = env.redelivery(entry, failed=failed) if seen else env.copy(entry)
            queue = self._queue or entry.tags.get(env.QUEUE) or self._server.settings.dead_letters
            copies.append(self._server.placed(queue, journal.returned(entry, copy)))
            queues.append(queue)
        self._server.send(copies)
        self.settled.update(map(journal.identity, entries))
        self.counts.update(queues)


def replay(server: Queues, reader: JournalReader, returner: Returner, *, crashed: bool) -> bool:
    """Return whether the journal is now empty."""
    # Notes come after their messages, so read them all first. If one peek does not show the whole
    # journal, that means moving it to its own tail.
    order: dict[str, None] = {}
    reader.expect(PAGE)
    first = reader.peek()
    is_short = not first or reader.shows_end
    for page in [first] if is_short else reader.pages():
        returner.settled |= journal.noted(page)
        owed, notes = returner.owed(entries_in(page)), filter(journal.is_note, page)
        order.update(dict.fromkeys(map(journal.identity, owed)))
        if order and not is_short:
            server.send([*rewritten(reader.channel, owed), *(moved(e, e.channel) for e in notes)])
    # Tasks start in order, so the oldest was running. Only it is blamed for a crash.
    blamed = next((key for key in order if key not in returner.settled), "") if crashed else ""
    reader.expect(PAGE)
    for page in reader.pages() if first else ():
        # The blamed one goes last, so that the others get past a task that kills its worker.
        in_order = sorted(entries_in(page), key=lambda each: journal.identity(each) == blamed)
        try:
            server.send(rewritten(reader.channel, returner.send(in_order, blamed=blamed)))
        except Refused:  # The page must stay, so say which of its messages need not.
            server.send([journal.note(reader.channel, returner.settled & order.keys())])
            break
    for queue, count in returner.counts.items():
        logger.warning("Returned %d message(s) of a lost consumer to %r", count, queue)
    return not returner.refusals
