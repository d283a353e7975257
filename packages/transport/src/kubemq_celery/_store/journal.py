"""Where a consumer's unsettled messages of one queue are kept, so that they outlive it.

Only the holder of its lease reads a journal. `_model.journal` has the format.
"""

from collections.abc import Iterable, Iterator

from kubemq_celery_common import ConnectionFailed
from kubemq_celery_common.client import Client

from .._model.channels import journal_channel
from .._model.journal import note
from .pager import Page, Pager, largest

#: A walk is given up after this many Gets in a row that bring nothing.
_SILENCES = 3


class Journal:
    def __init__(self, client: Client, queue: str, lease: str) -> None:
        self._client = client
        self.queue = queue
        self.channel = journal_channel(queue, lease)

    def note(self, settled: Iterable[str]) -> None:
        self._client.send(note(self.channel, settled))

    def walk(self, pager: Pager, at_least: int, size: int = 0) -> Iterator[tuple[Page, bool]]:
        """Yield the entries that are there now, and with each page whether it is the last.

        The caller settles all of each page. Silence proves nothing on a busy server, so the end
        is an empty note that is written first.
        """
        end = note(self.channel)
        self._client.send(end)
        left, silences, met_end, last = at_least + 1, 0, False, False
        while not last:
            with pager.take(self.channel, left, size) as page:
                left, silences = left - page.asked, 0 if page.messages else silences + 1
                met_end = met_end or any(entry.id == end.id for entry in page.messages)
                last = met_end and (left <= 0 or len(page.messages) < page.asked)
                if silences >= _SILENCES and not last:
                    raise ConnectionFailed(f"KubeMQ does not deliver what is on {self.channel!r}")
                yield page, last
            size = largest(page.messages)
