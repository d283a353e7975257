"""Counting what each queue has."""

from collections import Counter
from typing import Any, NamedTuple

from .._model.channels import journal_channel
from .._model.routing import Binding, QueueSpec
from .._store.queues import Queues
from .letters import Letters


class Row(NamedTuple):
    """None stands for a count that the server cannot give."""

    queue: str
    waiting: int
    #: With workers. A busy worker's count includes what it settled in the last two seconds.
    held: int | None
    #: Without those in their last seconds, which the server does not report.
    scheduled: int
    dead_lettered: int | None


def known_queues(app: Any, server: Queues) -> list[str]:
    """Return the app's queues and those that any process has bound."""
    own = [name for name, queue in app.amqp.queues.items() if not queue.auto_delete]
    records = server.registry.all("binding")
    bound = [Binding(each.subject, *each.fields).queue for each in records if each.lasting]
    return sorted({*own, *bound})


def count(server: Queues, queues: list[str]) -> list[Row]:
    dead = None
    if server.settings.dead_letter_queue:
        dead = Counter(letter.queue for letter in Letters(server).read())
    leases = server.registry.all("lease")
    rows = []
    for queue in queues:
        # Reading a journal would disturb its owner, so only the server's own count will do.
        journals = [
            journal_channel(queue, each.subject) for each in leases if each.fields[0] == queue
        ]
        held = list(server.survey(journals).values()) if journals else []
        rows.append(
            Row(
                queue,
                waiting=server.size(QueueSpec(queue)),
                held=None if None in held else sum(filter(None, held)),
                scheduled=server.count(server.delay_channels(queue)),
                dead_lettered=None if dead is None else dead[queue],
            )
        )
    return rows
