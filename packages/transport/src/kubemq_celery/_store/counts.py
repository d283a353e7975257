"""Counting what each queue has, from the server's own figures and from what the fleet reports."""

import queue as queues
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kubemq_celery_common.messages import Depth, Message
from kubemq_celery_common.reading import is_pad
from kubemq_celery_common.timings import timings

from .._model import envelope as env
from .._model.channels import queue_channel, seat_of
from .._model.routing import QueueSpec
from .._model.salvage import Progress
from .._registry.member import Member
from .queues import Queues
from .readers import Visitor, current_channel, visit


class Row(NamedTuple):
    """None stands for a count that the server cannot give."""

    queue: str
    waiting: int | None
    held: int
    #: Without those in their last seconds, which the server does not report.
    scheduled: int | None
    dead_lettered: int | None
    consumers: int
    oldest_seconds: float | None


class Report(NamedTuple):
    """What a process says of itself. Queues are named by their channels."""

    acks: bool
    consumes: list[str]
    held: dict[str, int]
    #: For each queue that it dispatches, since when the oldest message has waited, or 0.
    oldest: dict[str, float]
    retention: float


def reports(member: Member) -> list[Report]:
    """Ask every process that has a seat. One that does not answer within a moment is left out."""
    answers: queues.SimpleQueue[Any] = queues.SimpleQueue()
    member.handlers["report"] = lambda sender, fields, body: answers.put(fields)
    member.registry.catch_up()
    seats = member.seats().items()
    others = [each.fields[1] for seat, each in seats if seat_of(each.fields[1]) == seat]
    for address in others:
        member.tell(address, "status")
    found, deadline = [], time.monotonic() + timings.lease / 2
    for _ in others:
        try:
            found.append(answers.get(timeout=max(deadline - time.monotonic(), 0)))
        except queues.Empty:
            break
    return [Report(*each) for each in found if each]


def count(
    visitor: Visitor,
    names: list[str],
    fleet: list[Report],
    dead: Mapping[str | None, int] | None = None,
) -> list[Row]:
    server = visitor.server
    levels = {name: server.levels(QueueSpec(name)) for name in names}
    rungs = {name: list(server.rungs(name)) for name in names}
    found = depths(server, {c: name for name in names for c in levels[name] + rungs[name]}, visitor)
    held = sum((Counter(each.held) for each in fleet), Counter())
    consumers = Counter(channel for each in fleet for channel in each.consumes)
    oldest = {channel: since for each in fleet for channel, since in each.oldest.items()}
    unserved = [name for name in names if not visitor.claims.holder(queue_channel(name))]
    oldest |= _oldest(server, {c: name for name in unserved for c in levels[name] if found[c]})
    rows, now = [], server.client.now()
    for name in names:
        own, waiting = queue_channel(name), _total(found[each] for each in levels[name])
        age = round(max(now - oldest[own], 0), 3) if waiting and oldest.get(own) else None
        letters = None if dead is None else dead.get(name, 0)
        scheduled = _total(found[each] for each in rungs[name])
        rows.append(Row(name, waiting, held[own], scheduled, letters, consumers[own], age))
    return rows


def size(server: Queues, queue: QueueSpec) -> int:
    """Count the messages that wait for a consumer, on all priority levels."""
    server.registry.catch_up()
    found = depths(server, dict.fromkeys(server.levels(queue), queue.name))
    return sum(filter(None, found.values()))


def depths(
    server: Queues, channels: Mapping[str, str], visitor: Visitor | None = None
) -> dict[str, int | None]:
    """Count the messages on channels, each given with its queue. Pads are left out."""
    current = {channel: current_channel(server.registry, channel) for channel in channels}
    # The other queues' names are there to show which of the server's trimmed names are ambiguous.
    reported = server.client.depths([*current.values(), *map(queue_channel, server.known())])
    found: dict[str, int | None] = {}
    for channel, name in current.items():
        if depth := reported.get(name):
            position = server.registry.one("position", name)
            found[channel] = max(depth.waiting - (position.fields[2] if position else 0), 0)
        elif visitor:
            found[channel] = _look(visitor, channels[channel], channel)
        else:
            with visit(server) as own:
                found[channel] = _look(own, channels[channel], channel)
    return found


def stranded(server: Queues, names: Iterable[str]) -> Counter[str]:
    """Count, for each queue, the messages that the server has but does not deliver."""
    found: Counter[str] = Counter()
    channels = {c: name for name in names for c in server.levels(QueueSpec(name))}
    depths = {
        c: depth for c, depth in server.client.depths(list(channels)).items() if depth.waiting
    }
    for record in filter(lambda each: each.lasting, server.registry.all("retired")):
        _, queue, _, saved = record.fields
        depth, progress = depths.pop(record.subject, Depth(0)), Progress.load(saved)
        found[queue] += max(progress.missing, depth.waiting - progress.spent)
    # A dispatcher would have retired the channel, and its pages would look stranded.
    claims = {c: server.registry.one("claim", queue_channel(channels[c])) for c in depths}
    unread = [c for c, claim in claims.items() if not (claim and claim.fields[1])]
    for channel, head in _heads(server, unread).items():
        depth = depths[channel]
        behind = depth.last_sequence - head.sequence + 1 if head else 0
        if depth.last_sequence or not head:
            found[channels[channel]] += max(depth.waiting - behind, 0)
    return +found


def origins(visitor: Visitor) -> Counter[str | None]:
    """Count dead letters by their queues. Those past the first page are counted under None."""
    name = visitor.server.settings.dead_letters
    total = depths(visitor.server, {(channel := queue_channel(name)): name}, visitor)[channel]
    if not total:
        return Counter()
    with visitor.channel(name, channel) as reader:
        reader.expect(total)
        page = reader.peek(total)
    return Counter(e.tags.get(env.DEAD_FROM) for e in page) + Counter({None: total - len(page)})


def _total(counts: Iterable[int | None]) -> int | None:
    known = list(counts)
    return None if None in known else sum(filter(None, known))


def _heads(server: Queues, channels: Iterable[str]) -> dict[str, Message | None]:
    """Peek at channels that nobody is reading, which needs no claim."""
    peeks = {e: server.client.watch(current_channel(server.registry, e), 1) for e in channels}
    return {channel: peek.result() for channel, peek in peeks.items()}


def _oldest(server: Queues, channels: Mapping[str, str]) -> dict[str, float]:
    found: dict[str, float] = {}
    for channel, head in _heads(server, channels).items():
        if head and not is_pad(head):
            own, since = queue_channel(channels[channel]), env.waiting_since(head)
            found[own] = min(found.get(own, since), since)
    return found


def _look(visitor: Visitor, queue: str, channel: str) -> int | None:
    """Count a channel that the server reports under the same name as another, or not at all."""
    with visitor.channel(queue, channel) as reader:
        if not (page := reader.peek(1)):
            return 0
        reader.await_pads()

        def fitting() -> list[Depth]:
            candidates = reader.client.candidates([reader.channel]).get(reader.channel, [])
            return [e for e in candidates if e.last_sequence - e.waiting + 1 == page[0].sequence]

        if len(set(fits := fitting())) > 1:
            reader.add_pad()  # The one that grows is ours.
            fits = list(Counter(fitting()) - Counter(fits))
        return max(fits[0].waiting - reader.pads, 1) if fits else None
