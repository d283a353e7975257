"""Counting what each queue has, from one scan of the server and without making a channel."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kubemq_celery_common.client import Client
from kubemq_celery_common.messages import Message

from .._model.channels import journal_channel, levels, lock_channel, rungs
from .._model.routing import QueueSpec
from .queues import Queues, Survey

#: A peek at a lock that nobody holds returns well within this time.
_GLANCE = 0.3


class Row(NamedTuple):
    """None stands for a count that the server cannot give."""

    queue: str
    waiting: int
    #: With workers. A busy worker's count includes what it settled in the last two seconds.
    held: int | None
    #: Without those in their last seconds, which the server does not report.
    scheduled: int
    dead_lettered: int | None


class Head(NamedTuple):
    oldest: Message | None
    stranded: int


def count(
    server: Queues, queues: list[str], dead: Mapping[str | None, int] | None = None
) -> list[Row]:
    journals = defaultdict(list)
    for lease in server.registry.all("lease"):
        journals[lease.fields[0]].append(journal_channel(lease.fields[0], lease.subject))
    # The others' names are there to show which of the server's trimmed names are ambiguous.
    names = [levels(each)[0] for each in server.known()]
    names += (name for each in queues for name in (*levels(each), *rungs(each), *journals[each]))
    found = _survey(server, list(dict.fromkeys(names)))

    def total(channels: Iterable[str]) -> int | None:
        depths = [found.get(channel, 0) for channel in channels]
        return None if None in depths else sum(filter(None, depths))

    rows = []
    for queue in queues:
        if (waiting := total(levels(queue))) is None:
            waiting = server.size(QueueSpec(queue))
        if (scheduled := total(rungs(queue))) is None:
            scheduled = server.count(server.delay_channels(queue))
        # Reading a journal would disturb its owner, so only the server's own count will do.
        letters = None if dead is None else dead.get(queue, 0)
        rows.append(Row(queue, waiting, total(journals[queue]), scheduled, letters))
    return rows


def heads(client: Client, channels: list[str]) -> dict[str, Head]:
    """Peek at each channel that has messages. What is counted but not shown is stranded.

    For a moment that is so of any page that a worker takes, so it must hold still for a second.
    """
    started = time.monotonic()
    depths = {name: depth for name, depth in client.depths(channels).items() if depth.waiting}
    peeks = {name: client.watch(name, 1) for name in depths}
    oldest = {name: peek.result() for name, peek in peeks.items()}
    hidden = {}
    for name, depth in depths.items():
        shown = depth.last_sequence - head.sequence + 1 if (head := oldest[name]) else 0
        if depth.waiting > shown:
            hidden[name] = depth.waiting - max(shown, 0)
    for wait in (0, 1):
        if hidden:
            time.sleep(max(started + wait - time.monotonic(), 0))
            after = client.depths(list(hidden))
            hidden = {name: hidden[name] for name in after if after[name] == depths[name]}
    return {name: Head(head, hidden.get(name, 0)) for name, head in oldest.items()}


def live_leases(server: Queues) -> set[str]:
    """Return the leases, one for each worker, whose locks are held."""
    started = server.client.ping().started
    leases = {each.subject for each in server.registry.all("lease") if each.fields[2] == started}
    peeks = {lease: server.client.watch(lock_channel(lease), 1) for lease in leases}
    deadline = time.monotonic() + _GLANCE
    for peek in peeks.values():
        if not peek.wait(deadline - time.monotonic()):
            peek.close()
    return {lease for lease, peek in peeks.items() if not peek.result()}


def _survey(server: Queues, names: list[str]) -> Survey:
    found = server.survey(names)
    unknown = [name for name, depth in found.items() if depth is None]
    if len(unknown) == len(names) and (listed := server.client.list_channels()) is not None:
        return {name: listed.get(server.settings.on_server(name), 0) for name in names}
    return found
