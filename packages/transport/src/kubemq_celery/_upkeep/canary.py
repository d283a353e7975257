"""Finding out whether the server keeps an idle channel for as long as `server_retention` says.

No call tells STORE_MAX_RETENTION or STORE_MAX_PURGE_INACTIVE. So one message is left on a channel
that nobody reads, and the registry says since when.
"""

from typing import NamedTuple

from kubemq_celery_common.messages import Message

from .._model.channels import CANARY
from .._model.records import Record
from .._store.queues import Queues

REMEDY = (
    "Raise both STORE_MAX_RETENTION and STORE_MAX_PURGE_INACTIVE on the server, "
    "or set server_retention to the smaller of them, in seconds."
)
#: It is expected to go about when the retention ends, and we are not that exact.
_EARLY = 0.9


class Canary(NamedTuple):
    age: float
    gone_early: bool = False


def look_at_canary(queues: Queues) -> Canary:
    """For a server that reports depths. One that has gone in good time is replaced."""
    client, registry = queues.client, queues.registry
    records, started = registry.find("canary", CANARY), client.ping().started
    left_at, during = max((each.fields for each in records), default=(client.now(), None))
    age = client.now() - left_at
    if queues.survey([CANARY]):
        return Canary(age)
    # After a restart, the settings may be new ones.
    if during == started and age < queues.settings.server_retention * _EARLY:
        return Canary(age, gone_early=True)
    client.send(Message(CANARY, b"canary"))
    registry.remove(*records)
    registry.put(Record("canary", CANARY, (client.now(), started), lasting=True))
    return Canary(0.0)
